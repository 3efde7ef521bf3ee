"""The broker's resident memory under a backlog, before and after a crash."""

import subprocess
import time

from bench.queue import BATCH, BODY
from bench.report import verdict
from headrace.testing import Broker

BACKLOG = 5_000_000
CEILING_MB = 300


def resident_mb(broker):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(broker.pid)])) * 1024 / 1e6


def run(rounds):
    print(f"\nResident memory, {BACKLOG:,} messages of 256 bytes published in {BATCH}s")
    with Broker() as broker, broker.connect() as client:
        print(f"{'empty':<46}{resident_mb(broker):>9.0f} MB")
        for _ in range(BACKLOG // BATCH):
            client.publish_many("q", [BODY] * BATCH)
        sizes = {"with the backlog": resident_mb(broker)}
        broker.kill()
        began = time.perf_counter()
        broker.start()
        seconds = time.perf_counter() - began
        assert client.stats("q").ready == BACKLOG
        assert client.receive("q")[0].body == BODY
        sizes[f"after kill -9 and a restart of {seconds:.1f} s"] = resident_mb(broker)
    for when, size in sizes.items():
        print(f"{when:<46}{size:>9.0f} MB   under {CEILING_MB}: {verdict(size < CEILING_MB)}")
