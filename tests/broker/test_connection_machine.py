"""A RESP connection, driven with no socket and no asyncio transport."""
# ruff: noqa: F811  (the fixtures are imported)

import asyncio

import pytest

from headrace.protocols.resp.call import ClientInfo, ListenerOptions
from headrace.protocols.resp.connection import Connection
from tests.embedded import embed, hr  # noqa: F401

PIPELINE = b"PUBLISH q a\r\nHR.PAUSE q\r\nHR.PURGE q\r\nHR.ACK invented\r\nPING\r\n"
REPLIES = b"+OK\r\n+OK\r\n:1\r\n-LEASE_LOST no longer held: 'invented'\r\n+PONG\r\n"


class Recorder:
    """A transport that keeps what it is given."""

    def __init__(self):
        self.writes = []
        self.has_ended = False
        self.write = self.writes.append

    def end(self):
        self.has_ended = True


@pytest.fixture
def transport():
    return Recorder()


@pytest.fixture
def connection(hr, transport):
    return Connection(hr.broker, transport, ClientInfo(1, "here", "there", 0), ListenerOptions())


def test_a_pipeline_is_answered_in_one_write_after_one_sync(hr, connection, transport):
    async def receive():
        connection.receive(PIPELINE)

    syncs = sum(hr.broker.syncs.counts)
    with hr.stalled_disk():
        hr.wait(receive())
        hr.spin()
        assert transport.writes == []
    assert transport.writes == [REPLIES]
    assert sum(hr.broker.syncs.counts) == syncs + 1


def test_a_pipelined_command_costs_no_future_or_task(hr, connection, monkeypatch):
    def count_made(data):
        made.clear()
        hr.do(connection.receive, data)
        return len(made)

    def counted(make):
        return lambda *arguments, **options: made.append(1) or make(*arguments, **options)

    made, loop = [], hr.do(asyncio.get_running_loop)
    for name in ("create_future", "create_task"):
        monkeypatch.setattr(loop, name, counted(getattr(loop, name)))
    commands = PIPELINE + b"HR.PUBLISH q a\r\nHR.STATS q\r\n"
    commands += b"HR.PUBLISH other a\r\nHR.RECEIVE other\r\n"
    assert count_made(commands * 30) <= count_made(commands) + 5  # The broker has its own timers.


def test_only_neighbouring_publishes_to_one_queue_become_a_batch(hr, connection, transport):
    hr.configure("full", max_depth=1)
    lines = ["q a", "q b", "full c", "full d", "q e", "q too many", "q f", "q", "q g"]
    hr.do(connection.receive, "".join(f"PUBLISH {line}\r\n" for line in lines).encode())
    answers = [reply[:3] for reply in b"".join(transport.writes).splitlines()]
    assert answers == [b"+OK"] * 3 + [b"-QU", b"+OK", b"-IN", b"+OK", b"-IN", b"+OK"]
    assert b"".join(message.body for message in hr.browse("q")) == b"abefg"


def test_single_bytes_get_the_same_replies_and_then_the_end(hr, connection, transport):
    for byte in PIPELINE:
        hr.do(connection.receive, bytes([byte]))
    assert not transport.has_ended
    hr.do(connection.end_input)
    assert (b"".join(transport.writes), transport.has_ended) == (REPLIES, True)


def test_no_command_runs_while_the_client_is_not_reading(hr, connection, transport):
    connection.pause_writing()
    hr.do(connection.receive, b"PUBLISH q a\r\n")
    assert (hr.counts("q"), transport.writes) == ({}, [])
    hr.do(connection.resume_writing)
    assert (hr.counts("q"), transport.writes) == ({"ready": 1}, [b"+OK\r\n"])
