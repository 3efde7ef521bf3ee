"""Publishing and consuming 256-byte messages, beside Redis Streams with `appendfsync always`.

Each measurement gets a new server on an empty folder, and checks that every message arrived.
"""

import csv
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import partial

import redis

from bench.report import compare, heading
from headrace.testing import Broker

BODY = b"x" * 256
BATCH = 500
BATCHES = 300


@contextmanager
def redis_server():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"port": port, "bind": "127.0.0.1", "dir": folder, "save": ""}
        # A rewrite of the log would slow Redis, and nothing in it is dead yet.
        settings |= {"appendonly": "yes", "appendfsync": "always", "auto-aof-rewrite-percentage": 0}
        flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        server = subprocess.Popen(["redis-server", *flags], stdout=subprocess.PIPE)
        try:
            next(line for line in server.stdout if b"Ready to accept" in line)
            with redis.Redis("127.0.0.1", port) as client:
                yield client, port
        finally:
            server.kill()
            server.wait()


def redis_benchmark(port, connections, depth, count, *command):
    flags = ["-h", "127.0.0.1", "-p", port, "-c", connections, "-P", depth, "-n", count, "--csv"]
    words = ["redis-benchmark", *map(str, flags), *command, BODY.decode()]
    output = subprocess.run(words, capture_output=True, text=True, check=True, timeout=300).stdout
    return float(next(csv.DictReader(output.splitlines()))["rps"])


def plain_publish(connections, depth, count):
    with Broker() as broker, broker.connect() as client:
        port = broker.url.rpartition(":")[2]
        rate = redis_benchmark(port, connections, depth, count, "PUBLISH", "q")
        assert client.stats("q").ready >= count
    return rate


def plain_xadd(connections, depth, count):
    with redis_server() as (client, port):
        rate = redis_benchmark(port, connections, depth, count, "XADD", "q", "*", "body")
        assert client.xlen("q") >= count
    return rate


def rate_of(step):
    began = time.perf_counter()
    count = sum(step() for _ in range(BATCHES))
    seconds = time.perf_counter() - began
    assert count == BATCH * BATCHES
    return count / seconds


def sdk(consume):
    def publish():
        return len(client.publish_many("q", [BODY] * BATCH))

    def receive_and_ack():
        messages = client.receive("q", BATCH)
        intact = sum(message.body == BODY for message in messages)
        client.ack(messages)
        return intact

    with Broker() as broker, broker.connect() as client:
        rate = rate_of(publish)
        assert client.stats("q").ready == BATCH * BATCHES
        if consume:
            rate = rate_of(receive_and_ack)
            assert client.stats("q").depth == 0
    return rate


def redis_py(consume):
    def publish():
        pipeline = client.pipeline(transaction=False)
        for _ in range(BATCH):
            pipeline.xadd("q", {b"body": BODY})
        return len(pipeline.execute())

    def receive_and_ack():
        [(_, entries)] = client.xreadgroup("group", "me", {"q": ">"}, count=BATCH)
        intact = sum(fields[b"body"] == BODY for _, fields in entries)
        client.xack("q", "group", *[id for id, _ in entries])
        return intact

    with redis_server() as (client, _):
        client.xgroup_create("q", "group", mkstream=True)
        rate = rate_of(publish)
        assert client.xlen("q") == BATCH * BATCHES
        if consume:
            rate = rate_of(receive_and_ack)
            assert client.xpending("q", "group")["pending"] == 0
    return rate


def run(rounds):
    heading("256-byte messages, every confirm synced", "Redis")
    rows = [
        ("redis-benchmark, 50 connections", plain_publish, plain_xadd, (50, 1, 100_000), 0.7),
        (
            "redis-benchmark, 8 connections, 100 deep",
            plain_publish,
            plain_xadd,
            (8, 100, 600_000),
            1.2,
        ),
        ("SDK and redis-py, publish in 500s", sdk, redis_py, (False,), 3),
        ("SDK and redis-py, receive and ack in 500s", sdk, redis_py, (True,), 1.5),
    ]
    for work, ours, theirs, arguments, floor in rows:
        compare(work, partial(ours, *arguments), partial(theirs, *arguments), floor, rounds)
