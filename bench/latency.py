"""From the start of a publish in one process to its delivery in another, at a steady rate."""

import multiprocessing
import struct
import time
from collections import deque
from functools import partial
from itertools import takewhile
from statistics import quantiles

from bench.contestants import headrace, redis
from bench.report import Target, alternate, heading, show
from bench.workload import SMALL

RATE = 1000
COUNT = 5000
WARM_UP = 500
ACKED_TOGETHER = 100
STAMP = struct.Struct("<Id")


def publish_steadily(contestant):
    """Those that a stall has made late go together, and are timed from when they were due."""
    first_due = time.monotonic() + 0.2
    waiting = deque((number, first_due + number / RATE) for number in range(WARM_UP + COUNT))
    while waiting:
        if (early := waiting[0][1] - time.monotonic()) > 0:
            time.sleep(early)
            contestant.send(STAMP.pack(waiting.popleft()[0], time.monotonic()).ljust(SMALL))
        else:
            now = time.monotonic()
            late = list(takewhile(lambda each, now=now: each[1] <= now, waiting))
            contestant.publish([[STAMP.pack(*waiting.popleft()).ljust(SMALL) for _ in late]])


def measure(kind):
    """The median and the 99th percentile, in microseconds."""
    latencies = {}
    with kind.start() as contestant:
        fork = multiprocessing.get_context("fork")
        (publisher := fork.Process(target=publish_steadily, args=[contestant])).start()
        for bodies in contestant.listen(ACKED_TOGETHER):
            now = time.monotonic()
            for number, began in map(STAMP.unpack_from, bodies):
                latencies[number] = 1e6 * (now - began)
            if len(latencies) == WARM_UP + COUNT:
                break
        publisher.join()
    cuts = quantiles([latencies[number] for number in range(WARM_UP, WARM_UP + COUNT)], n=100)
    return cuts[49], cuts[98]


def run(rounds):
    heading(f"From publish to delivery, at {RATE:,} a second", "Redis")
    results = alternate({kind: partial(measure, kind) for kind in (headrace, redis)}, rounds)
    for place, (work, floor) in enumerate([("Latency, p50", 1.5), ("Latency, p99", 3)]):
        ours, theirs = ([each[place] for each in results[kind]] for kind in (headrace, redis))
        show(work, ours, {"Redis": theirs}, Target(floor, 1, lower_is_better=True), " µs")
