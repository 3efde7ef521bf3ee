"""What clients and proxies expect of an HTTP/1 connection."""

import json
import socket
import ssl
from contextlib import suppress

import pytest

from tests.clients import web
from tests.network.support import (
    MIB,
    chunked,
    connect,
    head,
    last_statuses,
    messages_of,
    next_response,
    post,
    published,
    read_to_end,
    responses,
    sdk,
    sessions,
    statuses,
)
from tests.support import eventually

CLOSE = "connection: close"


def exchange(broker, data, *methods):
    with connect(broker, "http") as connection:
        connection.sendall(data)
        return responses(read_to_end(connection), *methods)


def test_pipelined_requests_are_answered_in_order(broker, client, queue):
    sent = [b"%d" % number for number in range(200)]
    data = b"".join(post(queue, body) for body in sent) + head("/no/route", method="GET")
    data += head(f"/v1/queues/{queue}", CLOSE, method="GET")
    *publishes, missing, stats = exchange(broker, data, *["POST"] * 200, "GET", "GET")
    assert (missing.status, json.loads(stats.body)["ready"]) == (404, 200)
    ids = [json.loads(each.body)["id"] for each in publishes]
    assert [(each.id, each.body) for each in client.receive(queue, 999)] == [
        *zip(ids, sent, strict=True)
    ]


def test_a_pipelined_request_waits_behind_a_long_poll(broker, queue):
    data = head(f"/v1/queues/{queue}/receive?wait=100ms") + post(queue, b"late", CLOSE)
    poll, publish = exchange(broker, data, "POST", "POST")
    assert (json.loads(poll.body), publish.status) == ({"messages": []}, 201)


def test_nothing_runs_after_a_request_that_closes(broker, client, queue):
    [only] = exchange(broker, post(queue, b"last", CLOSE) + post(queue, b"beyond"), "POST")
    assert (only.status, published(client, queue)) == (201, [b"last"])


def test_http_1_0_closes_unless_it_is_asked_not_to(broker, client, queue):
    data = post(queue, b"a", "connection: keep-alive", version="1.0")
    data += post(queue, b"b", version="1.0")
    first, second = exchange(broker, data, "POST", "POST")
    assert (first.status, second.status) == (201, 201)
    assert first.getheader("connection").lower() == "keep-alive"
    assert published(client, queue) == [b"a", b"b"]


def test_a_health_check_of_http_1_0_needs_no_host(broker):
    [reply] = exchange(broker, b"GET /healthz HTTP/1.0\r\n\r\n", "GET")
    assert (reply.status, json.loads(reply.body)) == (200, {"status": "alive"})


def test_a_stream_to_http_1_0_has_no_chunks(broker, client, queue):
    client.publish(queue, b"a")
    data = head(f"/subscribe/{queue}", "content-length: 6", version="1.0") + b'"INIT"'
    [reply] = exchange(broker, data, "POST")
    assert reply.getheader("transfer-encoding") is None
    assert json.loads(reply.body) == {"msg": "YQ=="}


def test_head_gets_a_length_and_no_body(broker):
    data = head("/healthz", method="HEAD") + head("/no/route", method="HEAD")
    data += head("/healthz", CLOSE, method="GET")
    found, missing, whole = exchange(broker, data, "HEAD", "HEAD", "GET")
    assert (found.status, missing.status, whole.status) == (200, 404, 200)
    assert int(found.getheader("content-length")) == len(whole.body)


def test_a_client_that_half_closes_gets_its_replies(broker_in_clear, queue):
    with connect(broker_in_clear, "http") as connection, sdk(broker_in_clear) as client:
        connection.sendall(post(queue, b"a") + post(queue, b"b") + post(queue, b"cut short")[:-1])
        connection.shutdown(socket.SHUT_WR)
        assert statuses(read_to_end(connection))[:2] == [201, 201]
        assert published(client, queue) == [b"a", b"b"]


def test_a_long_poll_ends_with_its_client(own_broker):
    with web(own_broker) as http:
        before = sessions(http)
        with connect(own_broker, "http") as connection:
            connection.sendall(head("/v1/queues/q/receive?wait=5m"))
            eventually(lambda: sessions(http) > before)
        eventually(lambda: sessions(http) == before)
        http.post(messages_of("q"), content="x")
        assert http.get("/v1/queues/q").json()["ready"] == 1


def test_a_body_that_is_announced_is_asked_for(broker, client, queue):
    with connect(broker, "http") as connection:
        connection.sendall(head(messages_of(queue), "content-length: 1", "expect: 100-continue"))
        assert statuses(connection.recv(1000)) == [100]
        connection.sendall(b"x")
        assert next_response(connection).status == 201
    assert published(client, queue) == [b"x"]


def test_a_body_that_would_be_refused_is_not_asked_for(broker, queue):
    with connect(broker, "http") as connection:
        length = f"content-length: {17 * MIB}"
        connection.sendall(head(messages_of(queue), length, "expect: 100-continue"))
        assert statuses(connection.recv(1000)) == [413]


def test_chunks_may_have_extensions_and_trailers(broker, client, queue):
    data = head(messages_of(queue), "transfer-encoding: chunked", CLOSE) + chunked(b"a" * 70_000)
    [reply] = exchange(broker, data + b"1;name=value\r\nb\r\n0\r\nchecksum: 1\r\n\r\n", "POST")
    assert (reply.status, published(client, queue)) == (201, [b"a" * 70_000 + b"b"])


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        b"GET / HTTP/1.1\r\nlong: ",
        head("/publish/q", "transfer-encoding: chunked") + b"1;",
    ],
    ids=["target", "field", "chunk_extension"],
)
def test_a_line_without_end_is_refused(broker, start):
    with connect(broker, "http") as connection:
        connection.settimeout(5)  # Less than `read_timeout`, which would end it too.
        with suppress(ConnectionError, ssl.SSLError):
            connection.sendall(start + b"x" * MIB)
        assert last_statuses(connection) in ([], [400], [413], [414], [431])
