"""The messages, and timing work on them with a check that each one arrived."""

import time

from bench.processes import wait_until

SMALL, LARGE = 256, 16 * 2**10
BODY = b"x" * SMALL
BATCH = 500


def numbered(count, size=SMALL):
    return [(b"%012d" % number).ljust(size, b"x") for number in range(count)]


def in_batches(bodies, batch=BATCH):
    return [bodies[start : start + batch] for start in range(0, len(bodies), batch)]


def publish_rate(contestant, bodies):
    batches, began = in_batches(bodies), time.perf_counter()
    contestant.publish(batches)
    rate = len(bodies) / (time.perf_counter() - began)
    wait_until(lambda: contestant.left() == len(bodies), 30)
    return rate


def consume_rate(contestant, consume, bodies, at_a_time):
    began = time.perf_counter()
    received = consume(len(bodies), at_a_time)
    rate = len(bodies) / (time.perf_counter() - began)
    assert sorted(received) == bodies
    wait_until(lambda: contestant.left() == 0, 30)
    return rate
