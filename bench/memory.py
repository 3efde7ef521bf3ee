"""A backlog of 10 million: resident memory, and the restart after `kill -9`, beside Redis."""

import time
from contextlib import contextmanager
from functools import partial

from bench.contestants import redis
from bench.processes import redis_benchmark, resident_mb, scratch_folder, wait_until
from bench.report import Target, alternate, heading, show
from bench.workload import BATCH, BODY
from headrace.testing import Broker

BACKLOG = 10_000_000


def fill_headrace(folder):
    with Broker(folder) as broker, broker.connect() as client:
        for _ in range(BACKLOG // BATCH):
            client.publish_many("q", [BODY] * BATCH)
        return resident_mb(broker.pid)


def fill_redis(folder):
    """Its log is then rewritten as a snapshot, which is the quickest for it to load."""
    with redis.start_in(folder) as server:
        redis_benchmark(server.port, 4, BATCH, BACKLOG, "XADD", "q", "*", "body", BODY.decode())
        server.client.bgrewriteaof()
        wait_until(lambda: not server.client.info("persistence")["aof_rewrite_in_progress"])
        return resident_mb(server.pid)


@contextmanager
def reopen_headrace(folder):
    with Broker(folder) as broker, broker.connect() as client:
        assert client.stats("q").ready == BACKLOG
        assert client.browse("q", limit=1).messages[0].body == BODY
        yield broker.pid


@contextmanager
def reopen_redis(folder):
    with redis.start_in(folder) as server:
        assert server.client.xlen("q") >= BACKLOG
        assert server.client.xrange("q", count=1)[0][1][b"body"] == BODY
        yield server.pid


def restart(reopen, folder):
    """Seconds until it has answered, and megabytes then. It is killed again afterwards."""
    began = time.perf_counter()
    with reopen(folder) as pid:
        return time.perf_counter() - began, resident_mb(pid)


def run(rounds):
    heading(f"A backlog of {BACKLOG:,} messages of 256 bytes", "Redis")
    with scratch_folder() as our_folder, scratch_folder() as their_folder:
        their_size, our_size = fill_redis(their_folder), fill_headrace(our_folder)
        contestants = {
            "ours": partial(restart, reopen_headrace, our_folder),
            "theirs": partial(restart, reopen_redis, their_folder),
        }
        results = alternate(contestants, rounds)
    (our_times, our_sizes), (their_times, their_sizes) = (
        zip(*each, strict=True) for each in results.values()
    )
    memory, restarting = Target(0.1, 0.05, True), Target(0.2, 0.05, True)
    show("Memory once it is published", [our_size], {"Redis": [their_size]}, memory, " MB")
    show("Memory after a restart", our_sizes, {"Redis": their_sizes}, memory, " MB")
    show("Restart after kill -9", our_times, {"Redis": their_times}, restarting, " s")
