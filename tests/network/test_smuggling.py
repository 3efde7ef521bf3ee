"""A request whose end a proxy could see elsewhere is refused, and a body never runs as one."""

from contextlib import suppress

import pytest
from hyperframe import frame

from tests.network.support import (
    MIB,
    PUBLISH,
    Http2,
    Stream,
    chunked,
    connect,
    head,
    keys_file,
    last_statuses,
    messages_of,
    post,
    published,
    publishing,
    running,
    sdk,
)

INNER = post("smuggled", b"smuggled")
LENGTH = f"content-length: {len(INNER)}"
CHUNKS = "transfer-encoding: chunked"
END = b"0\r\n\r\n"
LAST = head("/healthz", "connection: close", method="GET")
TARGET = messages_of("outer")

AMBIGUOUS = {
    "length_then_chunks": head(TARGET, f"content-length: {len(END + INNER)}", CHUNKS) + END,
    "chunks_then_length": head(TARGET, CHUNKS, "content-length: 0") + END,
    "two_lengths": head(TARGET, "content-length: 0", LENGTH),
    "two_lengths_reversed": head(TARGET, LENGTH, "content-length: 0"),
    "a_list_of_lengths": head(TARGET, f"content-length: 0, {len(INNER)}"),
    "a_signed_length": head(TARGET, "content-length: +0"),
    "a_length_in_hex": head(TARGET, "content-length: 0x0"),
    "a_length_that_overflows": head(TARGET, f"content-length: {2**64}"),
    "a_space_before_the_colon": head(TARGET, f"content-length : {len(INNER)}"),
    "a_folded_length": head(TARGET, "content-length:", f" {len(INNER)}"),
    "a_folded_coding": head(TARGET, "transfer-encoding:", " chunked") + END,
    "a_length_folded_into_another_field": head(TARGET, "other: x", f" {LENGTH}"),
    "a_bare_lf_in_a_field": head(TARGET, f"other: x\n{LENGTH}"),
    "a_bare_cr_in_a_field": head(TARGET, f"other: x\r{LENGTH}"),
    "a_bare_lf_after_the_head": head(TARGET, "content-length: 0")[:-2] + b"\n",
    "a_nul_in_a_field": head(TARGET, "other: \0", "content-length: 0"),
    "an_unknown_coding": head(TARGET, "transfer-encoding: xchunked") + END,
    "chunks_not_last": head(TARGET, "transfer-encoding: chunked, identity") + END,
    "chunks_twice": head(TARGET, CHUNKS, CHUNKS) + END,
    "chunks_of_another_coding": head(TARGET, "transfer-encoding: gzip, chunked") + END,
    "chunks_in_http_1_0": head(TARGET, CHUNKS, "connection: keep-alive", version="1.0") + END,
    "a_chunk_longer_than_its_size": head(TARGET, CHUNKS) + b"1\r\nabc" + END,
    "a_chunk_size_with_a_prefix": head(TARGET, CHUNKS) + b"0x1\r\na\r\n" + END,
    "a_negative_chunk_size": head(TARGET, CHUNKS) + b"-1\r\na\r\n" + END,
    "a_chunk_size_that_overflows": head(TARGET, CHUNKS) + b"1" + b"0" * 16 + b"\r\n\r\n",
    "a_bare_lf_after_a_chunk_size": head(TARGET, CHUNKS) + b"1\na\r\n" + END,
    "a_bare_lf_after_a_chunk": head(TARGET, CHUNKS) + b"1\r\na\n" + END,
    "a_bare_lf_in_a_chunk_extension": head(TARGET, CHUNKS) + b"1;\nx\r\na\r\n" + END,
    "two_hosts": head(TARGET, "host: 127.0.0.1", "content-length: 0"),
}
UPGRADES = {
    "h2c": ("connection: upgrade, http2-settings", "upgrade: h2c", "http2-settings: "),
    "websocket": ("connection: upgrade", "upgrade: websocket"),
}


@pytest.fixture(autouse=True)
def _empty_queues(request):
    if "client" in request.fixturenames:
        for queue in ("outer", "smuggled"):
            client = request.getfixturevalue("client")
            client.ack(client.receive(queue, 1000))


def answers(broker, data):
    with connect(broker, "http") as connection:
        with suppress(ConnectionError):
            connection.sendall(data + LAST)
        return last_statuses(connection)


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_request_is_refused_and_ends_its_connection(broker, client, name):
    assert answers(broker, AMBIGUOUS[name] + INNER) in ([400], [501])
    assert published(client, "outer") + published(client, "smuggled") == []


@pytest.mark.parametrize("trailer", [LENGTH, CHUNKS])
def test_a_trailer_cannot_frame_a_body(broker, client, trailer):
    data = head(TARGET, CHUNKS) + chunked(b"a") + f"0\r\n{trailer}\r\n\r\n".encode()
    outcome = answers(broker, data), published(client, "outer")
    assert outcome in [([400], []), ([201, 200], [b"a"])]


def test_a_trailer_cannot_give_a_key(tmp_path):
    trailers = b"0\r\nauthorization: Bearer root\r\n\r\n"
    with running(keys_file=keys_file(tmp_path, "root")) as broker:
        data = head(TARGET, CHUNKS) + chunked(b"a") + trailers + INNER
        assert set(answers(broker, data)) - {200} in ({400}, {401})

        with Http2.to(broker, "http") as http2:
            opening, block = http2.headers(TARGET), [("authorization", "Bearer root")]
            flags = ["END_HEADERS", "END_STREAM"]
            closing = frame.HeadersFrame(1, http2.encoder.encode(block), flags=flags)
            http2.send(opening, frame.DataFrame(1, b"a"), closing)
            assert not http2.finish(http2.streams[1]).succeeded

        # Nor does one request's key serve the next, which a proxy may send for someone else.
        assert answers(broker, post("outer", b"a", "authorization: Bearer root") + INNER)[:2] == [
            201,
            401,
        ]
        with sdk(broker, "root") as client:
            assert (published(client, "outer"), published(client, "smuggled")) == ([b"a"], [])


@pytest.mark.parametrize("framing", ["length", "chunks"])
@pytest.mark.parametrize(
    ("method", "target", "field", "status"),
    [
        ("POST", "/no/route", "other: x", 404),
        ("PUT", TARGET, "other: x", 405),
        ("POST", TARGET, "origin: http://elsewhere.invalid", 403),
        ("POST", TARGET + "?priority=x", "other: x", 400),
        ("POST", "/no/route", "expect: 100-continue", 404),
        ("GET", "/healthz", "other: x", 200),
        ("HEAD", "/healthz", "other: x", 200),
    ],
)
def test_an_unread_body_is_not_a_request(broker, client, method, target, field, status, framing):
    frames, body = (LENGTH, INNER) if framing == "length" else (CHUNKS, chunked(INNER) + END)
    with connect(broker, "http") as connection:
        connection.sendall(head(target, field, frames, method=method))
        connection.settimeout(0.05)  # So that the answer comes first, unless it needs the body.
        early = b""
        with suppress(TimeoutError):
            early = connection.recv(MIB)
        connection.settimeout(20)
        with suppress(OSError):
            connection.sendall(body + LAST)
        found = [each for each in last_statuses(connection, early) if each != 100]
    assert found in ([status], [status, 200])
    assert published(client, "smuggled") == []


def test_a_body_over_the_limit_is_not_a_request(broker, client):
    body = INNER * (17 * MIB // len(INNER))
    assert answers(broker, post("outer", body)) in ([413], [413, 200])
    assert published(client, "smuggled") == []


@pytest.mark.parametrize("framing", ["length", "chunks"])
@pytest.mark.parametrize("upgrade", UPGRADES)
def test_the_body_of_an_upgrade_is_a_body(broker, client, upgrade, framing):
    frames, body = (LENGTH, INNER) if framing == "length" else (CHUNKS, chunked(INNER) + END)
    assert answers(broker, head(TARGET, *UPGRADES[upgrade], frames) + body) in ([201], [201, 200])
    assert (published(client, "outer"), published(client, "smuggled")) == ([INNER], [])


def test_connect_opens_no_tunnel(broker, client):
    [status, *_] = answers(broker, head("localhost:1", LENGTH, method="CONNECT") + INNER)
    assert 400 <= status <= 501
    assert published(client, "smuggled") == []


def upload(listener, body):
    """The path and the bytes that would publish this body."""
    return (TARGET, body) if listener == "http" else (PUBLISH, publishing("outer", body))


@pytest.mark.parametrize("listener", ["http", "grpc"])
@pytest.mark.parametrize("error", [-1, 1], ids=["too_small", "too_large"])
def test_an_http2_length_must_match(broker, client, listener, error):
    path, data = upload(listener, b"body")
    with Http2.to(broker, listener) as http2:
        opening = http2.headers(path, ("content-length", str(len(data) + error)))
        parts = frame.DataFrame(1, data[:-1]), frame.DataFrame(1, data[-1:], flags=["END_STREAM"])
        http2.send(opening, *parts)
        assert not http2.finish(http2.streams[1]).succeeded
    assert published(client, "outer") == []


@pytest.mark.parametrize(
    "field",
    [
        ("transfer-encoding", "chunked"),
        ("other", "x\r\ncontent-length: 0"),
        ("other: x\r\nmore", "x"),
        (":path", messages_of("smuggled")),
    ],
    ids=["a_coding", "a_line_in_a_value", "a_line_in_a_name", "a_second_path"],
)
def test_an_http2_field_cannot_hold_http1(broker, client, field):
    with Http2.to(broker, "http") as http2:
        http2.send(http2.headers(TARGET, field), frame.DataFrame(1, END, flags=["END_STREAM"]))
        assert not http2.finish(http2.streams[1]).succeeded
    assert published(client, "outer") + published(client, "smuggled") == []


@pytest.mark.parametrize("listener", ["http", "grpc"])
@pytest.mark.parametrize("ending", ["no_error", "cancel", "goaway"])
def test_half_an_http2_upload_is_not_published(broker, client, listener, ending):
    path, data = upload(listener, b"the first half, and the second")
    with Http2.to(broker, listener) as http2:
        http2.write(http2.open(path), data[:-16])
        http2.ping()
        if ending == "goaway":
            http2.send(frame.GoAwayFrame(0))
        else:
            http2.send(frame.RstStreamFrame(1, 0 if ending == "no_error" else 8))
            assert http2.request(*upload(listener, b"whole")).succeeded
    assert published(client, "outer") == ([] if ending == "goaway" else [b"whole"])


@pytest.mark.parametrize("first", [1, 5], ids=["closed", "skipped"])
def test_a_request_on_a_stream_that_is_past_is_not_run(broker, client, first):
    with Http2.to(broker, "http") as http2:
        for id, queue in ((first, "outer"), (1, "smuggled")):
            (opening := http2.headers(messages_of(queue))).stream_id = id
            http2.streams[id] = Stream(id)
            http2.send(opening, frame.DataFrame(id, b"a", flags=["END_STREAM"]))
            if queue == "outer":
                http2.finish(http2.streams[id])
        http2.ping()
    assert (published(client, "outer"), published(client, "smuggled")) == ([b"a"], [])
