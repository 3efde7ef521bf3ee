"""Single messages beside Redis Streams, and many queues beside one."""

import time
from functools import partial

from bench.contestants import headrace, redis
from bench.processes import redis_benchmark
from bench.report import Target, compare, heading
from bench.workload import BODY, consume_rate, in_batches, numbered, publish_rate

SINGLES = 4000
QUEUES = 1000


def plain_publish(kind, connections, depth, count):
    command = ["PUBLISH", "q"] if kind is headrace else ["XADD", "q", "*", "body"]
    with kind.start() as contestant:
        rate = redis_benchmark(contestant.port, connections, depth, count, *command, BODY.decode())
        assert contestant.left() >= count
    return rate


def one_at_a_time(kind, **config):
    with kind.start(**config) as contestant:
        publish_rate(contestant, bodies := numbered(SINGLES))
        return consume_rate(contestant, contestant.drain, bodies, 1)


def spread_over(queues):
    batches = in_batches(numbered(4 * QUEUES * 50), 50)
    with headrace.start() as contestant:
        client, began = contestant.client, time.perf_counter()
        for number, bodies in enumerate(batches):
            client.publish_many(f"q{number % queues}", bodies)
        rate = 50 * len(batches) / (time.perf_counter() - began)
        assert [each.ready for each in client.queues()] == [50 * len(batches) // queues] * queues
    return rate


def run(rounds):
    heading("256-byte messages, every confirm synced", "Redis")
    for work, measure, arguments, target in [
        ("redis-benchmark, 50 connections", plain_publish, (50, 1, 100_000), Target(0.8, 1.1)),
        (
            "redis-benchmark, 8 connections 100 deep",
            plain_publish,
            (8, 100, 600_000),
            Target(1.5, 2.2),
        ),
        ("Receive and ack one at a time", one_at_a_time, (), Target(0.8, 1.5)),
    ]:
        ours, theirs = (partial(measure, kind, *arguments) for kind in (headrace, redis))
        compare(work, ours, theirs, target, rounds, "Redis")
    asleep, theirs = partial(one_at_a_time, headrace, busy_poll=0), partial(one_at_a_time, redis)
    compare("The same, without busy_poll", asleep, theirs, Target(), rounds, "Redis")

    heading("", "one queue")
    many, one = partial(spread_over, QUEUES), partial(spread_over, 1)
    compare(
        f"Batches of 50 over {QUEUES:,} queues", many, one, Target(0.6, 0.9), rounds, "one queue"
    )
