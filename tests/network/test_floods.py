"""A flood of cheap HTTP/2 frames ends its own connection, and no other."""

import ssl
from contextlib import suppress

import pytest
from hyperframe import frame

from headrace.testing import Broker
from tests.clients import web
from tests.network.support import (
    PUBLISH,
    SUBSCRIBE,
    Http2,
    assert_serves,
    messages_of,
    publishing,
    read_to_end,
    sessions,
    subscribing,
)
from tests.support import eventually

pytestmark = pytest.mark.slow

WAITING = {"http": "/v1/queues/empty/receive?wait=1m", "grpc": SUBSCRIBE}


def joined(*frames):
    return b"".join(each.serialize() for each in frames)


def rapid_resets(http2, path):
    for _ in range(20_000):
        opening = http2.headers(path)
        yield joined(opening, frame.RstStreamFrame(opening.stream_id, 8))


def provoked_resets(http2, path):
    """A window that overflows makes the broker reset the stream, so the client need not."""
    for _ in range(20_000):
        opening = http2.headers(path)
        yield joined(opening, frame.WindowUpdateFrame(opening.stream_id, 2**31 - 1))


def continuations(http2, path, block=b"\x00\x01a\x7e" + b"b" * 126):
    (opening := http2.headers(path)).flags.clear()
    yield joined(opening)
    yield from [joined(frame.ContinuationFrame(1, block)) * 1000] * 100


def empty_continuations(http2, path):
    return continuations(http2, path, b"")


def pings(*_):
    return [joined(frame.PingFrame(0)) * 10_000] * 100


def settings(*_):
    return [joined(frame.SettingsFrame(0)) * 10_000] * 100


FLOODS = [rapid_resets, provoked_resets, continuations, empty_continuations, pings, settings]


def publishes(http2, listener):
    request = (messages_of("q"), b"x") if listener == "http" else (PUBLISH, publishing("q", b"x"))
    return http2.request(*request).succeeded


@pytest.mark.parametrize("flood", FLOODS)
@pytest.mark.parametrize(("listener", "tls"), [("http", False), ("grpc", True)])
def test_a_flood_ends_its_connection(capped, keep, listener, tls, flood):
    broker = capped(tls=tls, read_timeout="5m")
    bystander, flooder = (keep(Http2.to(broker, listener)) for _ in range(2))
    assert publishes(bystander, listener)
    before_mb = broker.peak_mb()

    flooder.ping()
    flooder.socket.settimeout(10)
    with suppress(ConnectionError, ssl.SSLError):
        for data in flood(flooder, WAITING[listener]):
            flooder.socket.sendall(data)
    read_to_end(flooder.socket)

    assert publishes(bystander, listener)
    assert_serves(broker)
    assert broker.peak_mb() < before_mb + 100


@pytest.mark.parametrize("listener", WAITING)
def test_headers_that_unpack_to_gigabytes_are_refused(capped, keep, listener):
    broker = capped()
    before_mb, http2 = broker.peak_mb(), keep(Http2.to(broker, listener))
    with suppress(ConnectionError):
        for _ in range(50):
            # After its first use, each byte 0xBE stands for this field of 3 KB.
            opening = http2.headers(WAITING[listener], ("large", "x" * 3000))
            opening.data += b"\xbe" * 12_000
            http2.send(opening)
    assert not any(http2.finish(each).succeeded for each in http2.streams.values())
    assert_serves(broker)
    assert broker.peak_mb() < before_mb + 100


def test_a_client_that_often_cancels_or_pings_is_no_flood(capped, keep):
    http2 = keep(Http2.to(capped(), "grpc"))
    for _ in range(300):
        http2.write(stream := http2.open(SUBSCRIBE), subscribing("empty"))
        http2.receive_until(lambda: stream.fields)
        http2.send(frame.RstStreamFrame(stream.id, 8))
        http2.ping()
    assert publishes(http2, "grpc")


def test_a_request_that_ends_and_is_reset_in_one_read_leaves_no_session():
    with Broker() as broker, web(broker) as http, Http2.to(broker, "http") as http2:
        before, stream = sessions(http), http2.open("/v1/ack")
        eventually(lambda: sessions(http) == before + 1)
        http2.send(
            frame.DataFrame(stream.id, b"{}", flags=["END_STREAM"]), frame.RstStreamFrame(stream.id)
        )
        eventually(lambda: sessions(http) == before)
