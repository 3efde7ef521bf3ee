"""Pipelining, long polls, limits, and clients that go silent or stop reading."""

import socket

import pytest

from headrace.testing import Broker
from tests.raw import pack
from tests.support import bodies, eventually


def test_pipelined_commands_take_effect_and_are_answered_in_order(say, queue):
    for number in range(200):
        say.send(f"PUBLISH {queue} {number}", "NONSENSE", f"HR.RECEIVE {queue}", f"ECHO {number}")
    for number in map(str, range(200)):
        published, refused, [message], echo = (say.read() for _ in range(4))
        assert (published, refused[:4], message["body"], echo) == ("OK", "-ERR", number, number)


def test_each_pipelined_publish_has_its_own_fate(say, client, queue):
    client.configure(queue, max_bytes=3)
    say.send(*(f"PUBLISH {queue} {body}" for body in ("a", "long", "bb", "c")))
    assert [say.read().split()[0] for _ in range(4)] == ["OK", "-QUEUE_FULL", "OK", "-QUEUE_FULL"]
    assert bodies(client.receive(queue, 9)) == [b"a", b"bb"]


def test_junk_ends_the_connection_after_the_replies_that_are_owed(say, client, queue):
    say.socket.sendall(pack("PUBLISH", queue, "a") + b"?\r\n" + pack("PUBLISH", queue, "b"))
    assert [reply.split()[0] for reply in say.read_to_end()] == ["OK", "-INVALID_ARGUMENT"]
    assert bodies(client.receive(queue, 9)) == [b"a"]


def test_a_script_piped_in_gets_its_replies_after_it_has_ended(dial, queue):
    script = dial()
    script.socket.sendall(f"PUBLISH {queue} a\nPING\n".encode())
    script.socket.shutdown(socket.SHUT_WR)
    assert script.read_to_end() == ["OK", "PONG"]


def test_limits_on_sizes_and_connections_are_explained(dial):
    with Broker(max_body="1KiB", max_request="1MiB", max_connections=1) as broker:
        first = dial(broker)
        assert first("PUBLISH q", bytes(1025)).endswith("limit of 1,024 (max_body)")
        [refusal] = dial(broker).read_to_end()
        assert refusal == "-LIMIT_REACHED the broker is at its max_connections of 1"
        assert first("PUBLISH q", bytes(2**23)).endswith("1,048,576 bytes (max_request)")
        assert first.read_to_end() == []
        assert dial(broker)("PING") == "PONG"


def test_a_silent_subscriber_is_dropped_and_its_message_goes_elsewhere(say, client, queue):
    client.publish(queue, b"x")
    say.send(f"HR.SUBSCRIBE {queue} LEASE 1h", "HR.HEARTBEAT 100ms")
    assert len(say.read_to_end()) == 3
    [message] = client.receive(queue, wait=20)
    assert message.attempt == 2


def test_heartbeats_keep_a_connection_open(say, queue):
    assert say("HR.HEARTBEAT 500ms") == "OK"
    assert [say(f"HR.RECEIVE {queue} WAIT 50ms") for _ in range(25)] == [[]] * 25


def test_a_subscriber_that_stops_reading_is_sent_no_more_until_it_reads_again(dial):
    with Broker(max_unsent="256KiB") as broker, broker.connect() as client:
        client.publish_many("q", [bytes(2**16)] * 500)
        stalled = dial(broker)
        stalled.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
        assert stalled("HR.SUBSCRIBE q PREFETCH 100000 LEASE 1h") == "OK"
        for _ in range(300):
            client.ack(client.receive("q", wait=20))
        stats = client.stats("q")
        assert (stats.acked, stats.depth) == (300, 200)
        assert 0 < stats.leased < 150  # Most of these are in the kernel's buffers.
        received = 0
        while received < 200:
            received += len(stalled.read()[2])
        assert client.stats("q").leased == 200


@pytest.mark.parametrize(
    "cause", ["publish", "nack", "release", "expiry", "delay", "redrive", "resume", "lost consumer"]
)
def test_a_long_poll_is_woken_by(say, dial, client, queue, cause):
    client.publish(queue, b"x")
    [held] = client.receive(queue, lease=3600)
    other = dial()
    if cause == "redrive":
        held.reject()
    elif cause == "resume":
        client.pause(queue)
        held.release()
    elif cause == "lost consumer":
        held.release()
        other(f"HR.SUBSCRIBE {queue} LEASE 1h")
        other.read()
    consumers = client.stats(queue).consumers
    say.send(f"HR.RECEIVE {queue} WAIT 1h")
    eventually(lambda: client.stats(queue).consumers > consumers)
    {
        "publish": lambda: client.publish(queue, b"x"),
        "nack": lambda: held.nack(delay=0),
        "release": held.release,
        "expiry": lambda: held.extend(0.05),
        "delay": lambda: held.release(delay=0.05),
        "redrive": lambda: client.redrive(queue),
        "resume": lambda: client.resume(queue),
        "lost consumer": other.socket.close,
    }[cause]()
    assert [message["body"] for message in say.read()] == ["x"]


def test_a_long_poll_whose_client_has_left_takes_nothing(say, client, queue):
    say.send(f"HR.RECEIVE {queue} WAIT 1h")
    eventually(lambda: client.stats(queue).consumers == 1)
    say.socket.close()
    eventually(lambda: client.stats(queue).consumers == 0)
    client.publish(queue, b"x")
    assert client.receive(queue)[0].deliveries == 1
