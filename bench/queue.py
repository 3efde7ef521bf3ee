"""Single messages beside Redis Streams, and many queues beside one."""

import time
from contextlib import ExitStack
from functools import partial

from bench.contestants import headrace, redis
from bench.processes import redis_benchmark
from bench.report import Target, alternate, compare, heading, show
from bench.workload import BODY, consume_rate, in_batches, numbered, publish_rate

SINGLES = 4000
TURN = 200
QUEUES = 1000


def plain_publish(kind, connections, depth, count):
    command = ["PUBLISH", "q"] if kind is headrace else ["XADD", "q", "*", "body"]
    with kind.start() as contestant:
        rate = redis_benchmark(contestant.port, connections, depth, count, *command, BODY.decode())
        assert contestant.left() >= count
    return rate


def one_at_a_time(kind):
    with kind.start() as contestant:
        publish_rate(contestant, bodies := numbered(SINGLES))
        return consume_rate(contestant, contestant.drain, bodies, 1)


def one_at_a_time_in_turns(starts, drain):
    """Each one's rate. The disk's speed drifts within seconds, so they take short turns at it."""
    bodies, received = numbered(SINGLES), {name: [] for name in starts}
    with ExitStack() as stack:
        contestants = {name: stack.enter_context(start()) for name, start in starts.items()}
        for contestant in contestants.values():
            publish_rate(contestant, bodies)

        def take_turn(name):
            began = time.perf_counter()
            received[name] += getattr(contestants[name], drain)(TURN, 1)
            return time.perf_counter() - began

        seconds = alternate({name: partial(take_turn, name) for name in starts}, SINGLES // TURN)
        for name, contestant in contestants.items():
            assert (received[name], contestant.left()) == (bodies, 0)
    return {name: SINGLES / sum(each) for name, each in seconds.items()}


def rates_in_turns(starts, drain, rounds):
    results = [one_at_a_time_in_turns(starts, drain) for _ in range(rounds)]
    return {name: [each[name] for each in results] for name in starts}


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
    for work, load, target in [
        ("redis-benchmark, 50 connections", (50, 1, 100_000), Target(0.9, 1.3)),
        ("redis-benchmark, 8 connections 100 deep", (8, 100, 600_000), Target(1.6, 3)),
    ]:
        ours, theirs = (partial(plain_publish, kind, *load) for kind in (headrace, redis))
        compare(work, ours, theirs, target, rounds, "Redis")
    starts = {"Headrace": headrace.start, "Redis": redis.start}
    polling = {"polling": partial(headrace.start, busy_poll="1ms")}
    rates = rates_in_turns(starts | polling, "drain", rounds)
    peer = {"Redis": rates["Redis"]}
    show("Receive and ack one at a time", rates["Headrace"], peer, Target(0.9, 1.5))
    show("The same, with busy_poll", rates["polling"], peer)
    rates = rates_in_turns(starts, "drain_pipelined", rounds)
    show("One at a time, each ack with the next receive", rates.pop("Headrace"), rates)

    heading("", "one queue")
    many, one = partial(spread_over, QUEUES), partial(spread_over, 1)
    compare(
        f"Batches of 50 over {QUEUES:,} queues", many, one, Target(0.6, 0.9), rounds, "one queue"
    )
