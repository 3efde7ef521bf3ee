"""gRPC's clients refuse a message of over 4 MiB by default, and do not tell the broker why."""

import re
from contextlib import suppress

import grpc
import pytest

from tests.network.support import MIB, Grpcio, events, sdk
from tests.support import eventually

pytestmark = pytest.mark.slow

LARGE = bytes(5 * MIB)
SMALL = [b"%d" % number for number in range(6)]


@pytest.fixture
def broker(capped):
    return capped()


@pytest.fixture(autouse=True)
def _queue(client):
    client.configure("q", max_attempts=3, backoff=0.01, lease=1)
    client.publish_many("q", [*SMALL[:3], LARGE, *SMALL[3:]])


def explains(text):
    return re.search(r"5,?24\d,?\d{3}|5(\.0+)? MiB", text) and re.search("4 MiB|4,?194,?304", text)


def assert_explained(broker):
    with sdk(broker) as client:
        [dead] = client.receive("q.dlq", 10)
    assert len(dead.body) == len(LARGE)
    assert explains(dead.headers["headrace-error"]), dead.headers
    assert any(map(explains, events(broker, "warning"))), broker.log


@pytest.mark.parametrize("prefetch", [1, 10])
def test_a_subscriber_loses_only_that_message_and_the_broker_says_why(broker, client, prefetch):
    attempts = []

    def subscribe_until_empty():
        stream = rpc.subscribe("q", prefetch)
        with suppress(grpc.RpcError):
            for event in stream.call:
                attempts.append((event.message.payload, event.message.attempt))
                stream.settle(event.message.id)
        return client.stats("q").depth == 0

    with Grpcio(broker) as rpc:
        rpc.options["timeout"] = 2
        eventually(subscribe_until_empty)
    assert set(attempts) == {(body, 1) for body in SMALL}
    assert_explained(broker)


def test_so_does_one_that_polls(broker, client):
    received = []

    def poll_until_empty():
        tokens = []
        with suppress(grpc.RpcError):
            for message in rpc("Consume", topic="q", max_messages=10):
                received.append(message.body)
                tokens.append(message.lease_token)
        for token in tokens:
            rpc("Ack", lease_token=token)
        return client.stats("q").depth == 0

    with Grpcio(broker) as rpc:
        eventually(poll_until_empty)
    assert (sorted(received), client.stats("q").acked) == (SMALL, len(SMALL))
    assert_explained(broker)


def test_a_consumer_that_has_raised_its_limit_gets_the_message(broker, client):
    with Grpcio(broker, max_bytes=6 * MIB) as rpc:
        stream, received = rpc.subscribe("q", 10), []
        for _ in range(7):
            stream.settle((message := stream.next()).id)
            received.append((len(message.payload), message.attempt))
        eventually(lambda: client.stats("q").acked == 7)
        assert received == [(1, 1)] * 3 + [(len(LARGE), 1)] + [(1, 1)] * 3

        client.publish_many("q2", [b"a", LARGE, b"b"])
        assert [len(each.body) for each in rpc.consume("q2")] == [1, len(LARGE), 1]
    assert client.stats("q").retried == client.stats("q").dead_lettered == 0
