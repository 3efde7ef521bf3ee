"""Each limit at its default, on a broker whose memory is capped."""

import socket
import sys
from contextlib import ExitStack, closing

import pytest

import headrace
from tests.capped import CappedBroker, allow_connections
from tests.raw import Raw, pack
from tests.support import bodies, eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the cap needs Linux"),
]

MIB = 2**20


@pytest.fixture
def broker():
    with CappedBroker() as running:
        yield running
        assert '"level": "error"' not in running.log


def test_a_body_and_its_headers(client):
    body, headers = bytes(16 * MIB), {"h": "x" * (2**16 - 1)}
    client.publish("q", body, headers=headers)
    with pytest.raises(headrace.TooLarge, match="max_body"):
        client.publish("q", body + b"x")
    with pytest.raises(headrace.TooLarge, match="max_headers"):
        client.publish("q", b"", headers=headers | {"i": ""})
    client.receive("q")[0].reject("A dead letter may pass the limit on headers")
    [dead] = client.receive("q.dlq")
    assert (dead.body, dead.headers["h"]) == (body, headers["h"])


def test_a_request(broker, client, dial):
    client.publish_many("q", [bytes(MIB)] * 63)
    endless = dial(broker)
    endless.socket.sendall(b"*3\r\n$7\r\nPUBLISH\r\n$1\r\nq\r\n$2000000000\r\n" + bytes(65 * MIB))
    assert "67,108,864 bytes (max_request)" in endless.read()
    assert client.stats("q").ready == 63
    assert broker.peak_mb() < 600


def test_a_subscriber_that_stops_reading_a_gigabyte(broker, client, dial):
    for _ in range(256):
        client.publish_many("q", [bytes(2**16)] * 64)
    before_mb, stalled = broker.peak_mb(), dial(broker)
    stalled.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
    assert stalled("HR.SUBSCRIBE q PREFETCH 100000 LEASE 1h") == "OK"
    for _ in range(100):
        client.ack(client.receive("q", 10, wait=20))
    stats = client.stats("q")
    assert (stats.acked, stats.depth) == (1000, 256 * 64 - 1000)
    assert 16 * MIB <= stats.leased * 2**16 + 2**16 < 32 * MIB
    assert broker.peak_mb() < before_mb + 100


def test_queues(broker, client, dial):
    say = dial(broker)
    for first in range(0, 100_000, 1000):
        say.send(*(f"PUBLISH {number} x" for number in range(first, first + 1000)))
        assert {say.read() for _ in range(1000)} == {"OK"}
    with pytest.raises(headrace.LimitReached, match="max_queues of 100,000"):
        client.publish("another", b"x")
    client.compact()
    broker.restart()
    assert bodies(client.receive("99999")) == [b"x"]
    client.delete("0")
    client.publish("another", b"x")


def test_connections(broker):
    allow_connections()
    with ExitStack() as stack:
        connections = [Raw(broker) for _ in range(10_001)]
        for each in connections:
            stack.enter_context(closing(each.socket)).sendall(pack("PING"))
        replies = [each.read() for each in connections]
        assert replies.count("PONG") == 10_000
        assert "-LIMIT_REACHED the broker is at its max_connections of 10,000" in replies
        connections[0].socket.close()

        def is_served():
            with closing((another := Raw(broker)).socket):
                return another("PING") == "PONG"

        eventually(is_served)
