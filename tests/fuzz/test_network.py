"""Whatever reaches the HTTP and gRPC ports, in whatever pieces, the broker logs no error, stays up
and holds no session afterwards."""

import gzip
import json
import socket
from contextlib import closing, suppress

import hpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.protocols.compat.messager import messager_pb2 as messager
from headrace.protocols.compat.vfmp import vfmp_pb2 as vfmp
from tests.clients import web
from tests.fuzz.support import fuzz, mutated, pieces
from tests.network.support import (
    PREFACE,
    PUBLISH,
    SUBSCRIBE,
    Http2,
    chunked,
    connect,
    events,
    fields,
    framed,
    head,
    messages_of,
    post,
    publishing,
    read_to_end,
    responses,
    running,
    sessions,
    subscribing,
)
from tests.raw import Raw
from tests.support import eventually

pytestmark = pytest.mark.slow

CHUNKS = "transfer-encoding: chunked"
FORM = "content-type: application/x-www-form-urlencoded"
HTTP1 = [
    post("q", b"body"),
    post("q", b"body", "expect: 100-continue"),
    post("q", b"body", "connection: upgrade", "upgrade: h2c"),
    post("q", b"body", "connection: keep-alive", version="1.0"),
    head(messages_of("q") + "?priority=5&header=a%3Db", CHUNKS) + chunked(b"a", b"bc", b""),
    head(messages_of("a%2Fb"), CHUNKS) + b"1;x=y\r\na\r\n0\r\ntrailer: 1\r\n\r\n",
    head("/v1/queues/q/batch", CHUNKS) + chunked(b'{"messages":', b'[{"body":"a"}]}', b""),
    head("/v1/queues/q/receive?wait=1ms&lease=1s", "authorization: Bearer x"),
    head("/subscribe/q", CHUNKS) + chunked(b'"INIT"', b'"ACK"', b""),
    head("/token/get", FORM, "content-length: 7") + b"token=x",
    head("/no/route", "content-length: 2", "origin: http://localhost") + b"ab",
    head("http://localhost/healthz", method="GET"),
    head("/", method="HEAD"),
    head("*", method="OPTIONS"),
]

ACK = framed(messager.ConsumerMessage(ack={"message_id": "1"}))
UNSUBSCRIBE = framed(messager.ConsumerMessage(unsubscribe={}))
CALLS = [
    (PUBLISH, publishing("q", b"body")),
    (PUBLISH, publishing("q", b"a") * 2),
    (PUBLISH, framed(gzip.compress(publishing("q", b"body" * 9)[5:], mtime=0), compressed=True)),
    (SUBSCRIBE, subscribing("q", 2) + ACK + UNSUBSCRIBE),
    (SUBSCRIBE, subscribing("empty")),
    ("/vfmp.v1.MessageService/Consume", framed(vfmp.ConsumeRequest(topic="q", max_messages=2))),
    ("/vfmp.v1.MessageService/Ack", framed(vfmp.AckRequest(lease_token="1.1"))),
    ("/grpc.health.v1.Health/Check", framed(b"")),
    ("/grpc.health.v1.Health/Watch", framed(b"\n\1x")),
    ("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", framed(b":\0") * 2),
    ("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", framed(b'"\6broker')),
]
REQUESTS = [
    (messages_of("q"), b"body"),
    ("/v1/queues/empty/receive?wait=1m", b""),
    ("/subscribe/q", b'"INIT""ACK"'),
    ("/no/route", b"body"),
]
FIELDS = st.tuples(
    st.sampled_from(
        [
            *("grpc-timeout", "grpc-encoding", "content-length", "content-type", "authorization"),
            *("expect", "host", "origin", "te", "key-bin", ":path", ":protocol"),
        ]
    ),
    st.sampled_from(
        [b"gzip", b"deflate", b"1n", b"1m", b"9" * 30 + b"H", b"4", b"-1", b"", b"\xff"]
    )
    | st.binary(max_size=4),
)

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = (
    0,
    1,
    3,
    4,
    6,
    7,
    8,
    9,
)
END_STREAM, END_HEADERS = 1, 4


def frame(kind, flags, stream, payload=b""):
    """By hand, since a library would refuse to write a frame that is wrong."""
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


@st.composite
def stream_frames(draw, stream, requests):
    """One request, which may end well, end badly or not end."""
    path, body = draw(st.sampled_from(requests))
    named = fields(path, *draw(st.just([]) | st.lists(FIELDS, max_size=2)))
    # Fields that are never indexed can be decoded in any order of streams.
    block = hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*each) for each in named])
    cut = draw(st.sampled_from([0, 0, 5]))
    opening = frame(HEADERS, END_HEADERS, stream, block)
    if cut:
        opening = frame(HEADERS, 0, stream, block[:cut])
        opening += frame(CONTINUATION, END_HEADERS, stream, block[cut:])
    endings = [
        frame(DATA, END_STREAM, stream),
        frame(HEADERS, END_STREAM | END_HEADERS, stream, b"\0\1a\1b"),
        frame(RST_STREAM, 0, stream, bytes(4)),
        frame(RST_STREAM, 0, stream, b"\0\0\0\x08"),
        frame(WINDOW_UPDATE, 0, stream, b"\x7f\xff\xff\xff"),
    ]
    parts = [frame(DATA, 0, stream, each) for each in draw(pieces(body))[:3]]
    return [opening, *parts, *draw(st.lists(st.sampled_from(endings), max_size=2))]


STRAYS = st.sampled_from(
    [
        frame(PING, 0, 0, bytes(8)),
        frame(SETTINGS, 1, 0),
        frame(SETTINGS, 0, 0, b"\0\4\0\0\0\0"),
        frame(SETTINGS, 0, 0, b"\0\4\0\1\0\0"),
        frame(SETTINGS, 0, 0, b"\0\1\0\0\0\0"),
        frame(GOAWAY, 0, 0, bytes(8)),
    ]
) | st.builds(
    frame, st.integers(0, 10), st.integers(0, 45), st.integers(0, 5), st.binary(max_size=9)
)


@st.composite
def conversations(draw, requests):
    """A few streams, with their frames interleaved and stray ones among them."""
    count = draw(st.integers(1, 4))
    streams = [draw(stream_frames(2 * number + 1, requests)) for number in range(count)]
    frames = [each.pop(0) for each in streams]
    while streams := [each for each in streams if each]:
        frames.append(streams[draw(st.integers(0, len(streams) - 1))].pop(0))
    for stray in draw(st.lists(STRAYS, max_size=2)):
        frames.insert(draw(st.integers(0, len(frames))), stray)
    data = frame(SETTINGS, 0, 0) + b"".join(frames)
    return PREFACE + draw(st.just(data) | st.just(data) | mutated(data))


class Target:
    def __init__(self, broker, http, resp):
        self.broker, self._http, self._resp = broker, http, resp
        self.take_a_turn()
        self._sessions = sessions(http)

    def take_a_turn(self):
        """By the time that this is answered, the broker has read what was sent before it."""
        assert self._resp("PING") == "PONG"

    def feed(self, connection, parts):
        with suppress(ConnectionError):
            for part in parts:
                connection.sendall(part)
                self.take_a_turn()

    def play(self, listener, parts, half_close):
        with connect(self.broker, listener) as connection:
            self.feed(connection, parts)
            if half_close:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
                read_to_end(connection)
        self.check()

    def check(self):
        eventually(lambda: sessions(self._http) == self._sessions, 10)
        assert events(self.broker, "error") == []


@pytest.fixture
def target():
    """With so long a `read_timeout`, whatever the broker forgets to end stays to be seen."""
    with running(read_timeout="5m") as broker, web(broker) as http:
        resp = Raw(broker)
        with closing(resp.socket):
            yield Target(broker, http, resp)


@fuzz
@given(st.lists(st.sampled_from(HTTP1), min_size=1, max_size=3), st.booleans(), st.data())
def test_mutated_http1(target, requests, half_close, draws):
    target.play("http", draws.draw(mutated(b"".join(requests)).flatmap(pieces)), half_close)


@fuzz
@given(st.lists(st.sampled_from([b"", b"a", b"0\r\n\r\n", post("q", b"x")]), max_size=4), st.data())
def test_http1_means_the_same_however_it_is_split(target, bodies, draws):
    data = b""
    for body in bodies:
        in_chunks = head(messages_of("q"), CHUNKS) + chunked(*draws.draw(pieces(body)), b"")
        upgrade = post("q", body, "connection: upgrade", "upgrade: h2c")
        data += draws.draw(st.sampled_from([post("q", body), in_chunks, upgrade]))
    data += head("/v1/queues/q/receive?max_messages=9&lease=1h", "connection: close")
    with connect(target.broker, "http") as connection:
        target.feed(connection, draws.draw(pieces(data)))
        *_, received = responses(read_to_end(connection), *["POST"] * (len(bodies) + 1))
    assert [each["body"].encode() for each in json.loads(received.body)["messages"]] == bodies
    target.check()


@fuzz
@given(conversations(REQUESTS).flatmap(pieces), st.booleans())
def test_http2_frames(target, parts, half_close):
    target.play("http", parts, half_close)


@fuzz
@given(conversations(CALLS).flatmap(pieces), st.booleans())
def test_http2_frames_of_grpc_calls(target, parts, half_close):
    target.play("grpc", parts, half_close)


@fuzz
@given(st.sampled_from(CALLS), st.sampled_from(["identity", "gzip", "deflate"]), st.data())
def test_mutated_grpc_messages_end_only_their_own_call(target, call, coding, draws):
    path, body = call
    with Http2.to(target.broker, "grpc") as http2:
        stream = http2.open(path, ("grpc-encoding", coding))
        for part in draws.draw(mutated(body).flatmap(pieces)):
            http2.write(stream, part)
            target.take_a_turn()
        http2.write(stream, b"", end=True)
        if not path.endswith("Watch"):
            assert "grpc-status" in http2.finish(stream).fields
            assert stream.fields.get("headrace-code") != "internal"
        assert http2.request(PUBLISH, publishing("q", b"whole")).succeeded
    target.check()
