"""HTTP and gRPC beside Redis's `XADD`, and a gRPC stream beside a grpcio server that does nothing.

h2load and redis-benchmark are both written in C. Each keeps one request on a connection, except in
the row with 32 streams.
"""

import struct
import time
from functools import partial
from itertools import islice
from queue import SimpleQueue

import grpc

from bench import empty_servers
from bench.contestants import headrace, redis
from bench.processes import HOST, h2load, wait_until
from bench.queue import plain_publish
from bench.report import Target, alternate, compare, heading, show
from bench.workload import BODY, in_batches
from headrace.protocols.compat.messager import messager_pb2 as pb

CONNECTIONS = 50
HTTP_COUNT = 40_000
GRPC_COUNT = 8000
VERSIONS = {"HTTP/1.1": ["--h1"], "HTTP/2": [], "HTTP/2, 32 streams": ["-m", "32"]}
TARGETS = {
    "HTTP/1.1": Target(0.6, 1),
    "HTTP/2": Target(0.38, 0.75),
    "HTTP/2, 32 streams": Target(1, 2),
    "gRPC": Target(0.3, 0.6),
}


def post(url, version):
    return h2load(f"{url}/v1/queues/q/messages", BODY, CONNECTIONS, HTTP_COUNT, *VERSIONS[version])


def our_http(version):
    with headrace.start() as contestant:
        rate = post(contestant.broker.http_url, version)
        assert contestant.left() == HTTP_COUNT
    return rate


def grpc_publish(address):
    request = pb.PublishRequest(queue="q", payload=BODY).SerializeToString()
    framed = struct.pack(">?I", False, len(request)) + request
    headers = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    return h2load(
        f"http://{address}/broker.Broker/Publish", framed, CONNECTIONS, GRPC_COUNT, *headers
    )


def grpc_subscribe(address, finished=lambda: True):
    outbox = SimpleQueue()
    outbox.put(pb.ConsumerMessage(subscribe={"queue": "q", "prefetch_limit": 100}))
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        codecs = pb.ConsumerMessage.SerializeToString, pb.SubscribeEvent.FromString
        events = channel.stream_stream("/broker.Broker/Subscribe", *codecs)(iter(outbox.get, None))
        began = time.perf_counter()
        for event in islice(events, GRPC_COUNT):
            assert event.message.payload == BODY
            outbox.put(pb.ConsumerMessage(ack={"message_id": event.message.id}))
        wait_until(finished, 30)
        rate = GRPC_COUNT / (time.perf_counter() - began)
        outbox.put(None)
    return rate


def our_grpc(method):
    with headrace.start() as contestant:
        address = contestant.broker.grpc_addr
        if method is grpc_subscribe:
            contestant.publish(in_batches([BODY] * GRPC_COUNT))
            return grpc_subscribe(address, lambda: not contestant.left())
        rate = grpc_publish(address)
        assert contestant.left() == GRPC_COUNT
    return rate


def empty_grpc(method):
    with empty_servers.start("grpc") as port:
        return method(f"{HOST}:{port}")


def run(rounds):
    heading(f"One message a request, on {CONNECTIONS} connections", "Redis")
    contestants = {version: partial(our_http, version) for version in VERSIONS}
    contestants["gRPC"] = partial(our_grpc, grpc_publish)
    contestants["Redis"] = partial(plain_publish, redis, CONNECTIONS, 1, 100_000)
    results = alternate(contestants, rounds)
    for name, target in TARGETS.items():
        show(f"{name}: publish", results[name], {"Redis": results["Redis"]}, target)

    heading("", "empty grpcio")
    ours, theirs = partial(our_grpc, grpc_subscribe), partial(empty_grpc, grpc_subscribe)
    compare("gRPC Subscribe and ack", ours, theirs, Target(0.5, 0.9), rounds, "empty grpcio")
