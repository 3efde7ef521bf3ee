"""From the start of a publish in one process to its delivery in another, at a steady rate."""

import multiprocessing
import struct
import time
from functools import partial
from statistics import quantiles

from bench.contestants import headrace, redis
from bench.report import Target, alternate, heading, show
from bench.workload import SMALL

RATE = 1000
COUNT = 5000
WARM_UP = 500
STAMP = struct.Struct("<Id")


def publish_steadily(contestant):
    """A late publish is timed from when it was due, so a stall counts against all behind it."""
    first_due = time.monotonic() + 0.2
    for number in range(WARM_UP + COUNT):
        began = first_due + number / RATE
        if (early := began - time.monotonic()) > 0:
            time.sleep(early)
            began = time.monotonic()
        contestant.send(STAMP.pack(number, began).ljust(SMALL))


def measure(kind):
    """The median and the 99th percentile, in microseconds."""
    latencies = {}
    with kind.start() as contestant:
        fork = multiprocessing.get_context("fork")
        (publisher := fork.Process(target=publish_steadily, args=[contestant])).start()
        for bodies in contestant.listen():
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
