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
from tests.capped import cpu_seconds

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


def measure(kind, **config):
    """The median, the 99th percentile, and the server's CPU time for each, in microseconds."""
    latencies = {}
    with kind.start(**config) as contestant:
        idle_seconds = cpu_seconds(contestant.pid)
        fork = multiprocessing.get_context("fork")
        (publisher := fork.Process(target=publish_steadily, args=[contestant])).start()
        for bodies in contestant.listen(ACKED_TOGETHER):
            now = time.monotonic()
            for number, began in map(STAMP.unpack_from, bodies):
                latencies[number] = 1e6 * (now - began)
            if len(latencies) == WARM_UP + COUNT:
                break
        publisher.join()
        busy_seconds = cpu_seconds(contestant.pid) - idle_seconds
    cuts = quantiles([latencies[number] for number in range(WARM_UP, WARM_UP + COUNT)], n=100)
    return cuts[49], cuts[98], 1e6 * busy_seconds / len(latencies)


def run(rounds):
    heading(f"From publish to delivery, at {RATE:,} a second", "Redis")
    contestants = {kind: partial(measure, kind) for kind in (headrace, redis)}
    results = alternate(
        contestants | {"polling": partial(measure, headrace, busy_poll="1ms")}, rounds
    )
    for work, kind, place, target in [
        ("Latency, p50", headrace, 0, Target(1.4, 1, lower_is_better=True)),
        ("Latency, p99", headrace, 1, Target(3, 1, lower_is_better=True)),
        ("The server's CPU for each", headrace, 2, Target()),
        ("With busy_poll: latency, p50", "polling", 0, Target()),
        ("With busy_poll: the server's CPU", "polling", 2, Target()),
    ]:
        ours, theirs = ([each[place] for each in results[name]] for name in (kind, redis))
        show(work, ours, {"Redis": theirs}, target, " µs")
