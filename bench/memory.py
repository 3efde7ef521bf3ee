"""A backlog of 10 million: resident memory, and the restart after `kill -9`, beside Redis."""

import os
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
    with redis.start_in(folder) as server:
        redis_benchmark(server.port, 4, BATCH, BACKLOG, "XADD", "q", "*", "body", BODY.decode())
        await_rewrite(server)
        return resident_mb(server.pid)


def await_rewrite(server):
    wait_until(lambda: not server.client.info("persistence")["aof_rewrite_in_progress"])


def compact_both(our_folder, their_folder):
    """So that each has only a snapshot to load, which is its best case."""
    with Broker(our_folder) as broker, broker.connect() as client:
        client.compact()
    with redis.start_in(their_folder) as server:
        server.client.config_set("auto-aof-rewrite-percentage", 0)
        await_rewrite(server)  # It may have begun one by itself, and then refuses another.
        server.client.bgrewriteaof()
        await_rewrite(server)
    os.sync()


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
    memory, restarting = Target(0.1, 0.05, True), Target(0.2, 0.05, True)
    with scratch_folder() as ours, scratch_folder() as theirs:
        their_size, our_size = fill_redis(theirs), fill_headrace(ours)
        show("Memory once it is published", [our_size], {"Redis": [their_size]}, memory, " MB")
        contestants = {
            "Headrace": partial(restart, reopen_headrace, ours),
            "Redis": partial(restart, reopen_redis, theirs),
        }

        def show_figure(work, results, place, target, unit):
            figures = {name: [one[place] for one in each] for name, each in results.items()}
            show(work, figures.pop("Headrace"), figures, target, unit)

        results = alternate(contestants, rounds)
        show_figure("Memory after a restart", results, 1, memory, " MB")
        show_figure("Restart after kill -9", results, 0, restarting, " s")
        compact_both(ours, theirs)
        show_figure(
            "Restart just after compacting", alternate(contestants, rounds), 0, restarting, " s"
        )
