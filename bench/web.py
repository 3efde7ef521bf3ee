"""Publishing 256-byte messages over HTTP and gRPC, one a request, beside Redis's `XADD`.

h2load and redis-benchmark are both written in C, and each keeps one request on a connection.
"""

import re
import struct
import subprocess
import tempfile
from functools import partial

from bench.queue import BODY, plain_xadd
from bench.report import compare, heading
from headrace.protocols.compat.messager.messager_pb2 import PublishRequest
from headrace.testing import Broker

CONNECTIONS = 50
GRPC_HEADERS = ["-H", "content-type: application/grpc", "-H", "te: trailers"]


def h2load(url, body, count, *flags):
    with tempfile.NamedTemporaryFile() as file:
        file.write(body)
        file.flush()
        words = ["h2load", "-c", CONNECTIONS, "-n", count, "-d", file.name, *flags, url]
        output = subprocess.check_output(list(map(str, words)), text=True, timeout=300)
    return float(re.search(r"finished in .*?, ([\d.]+) req/s", output)[1])


def publish(protocol, count):
    with Broker() as broker, broker.connect() as client:
        if protocol == "gRPC":
            request = PublishRequest(queue="q", payload=BODY).SerializeToString()
            framed = struct.pack(">?I", False, len(request)) + request
            url = f"http://{broker.grpc_addr}/broker.Broker/Publish"
            rate = h2load(url, framed, count, *GRPC_HEADERS)
        else:
            flags = ["--h1"] if protocol == "HTTP/1.1" else []
            rate = h2load(f"{broker.http_url}/v1/queues/q/messages", BODY, count, *flags)
        assert client.stats("q").ready == count
    return rate


def run(rounds):
    heading(f"One message a request, on {CONNECTIONS} connections", "Redis")
    redis = partial(plain_xadd, CONNECTIONS, 1, 100_000)
    for protocol, count, floor in (
        ("HTTP/1.1", 50_000, 0.25),
        ("HTTP/2", 50_000, 0.25),
        ("gRPC", 10_000, None),
    ):
        compare(f"{protocol} and XADD", partial(publish, protocol, count), redis, floor, rounds)
