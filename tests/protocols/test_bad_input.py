"""Bad input gets an error in its protocol's own form, stores nothing, and disturbs nobody."""

import json
from contextlib import ExitStack, closing, suppress
from http.client import HTTPResponse

import grpc
import pytest

from headrace.testing import Broker
from tests.clients import ChunkedDuplex, MessagerStream, http_socket, web
from tests.support import eventually

RAW_BODY_ROUTES = ["/v1/queues/q/messages", "/messages/q", "/publish/q"]


@pytest.fixture(scope="module")
def broker():
    with Broker(max_body="1KiB", max_request="1MiB", read_timeout="300ms") as running:
        yield running
        assert running.stop() == 0
        assert [json.loads(line)["level"] for line in running.log.splitlines()] == ["info"] * 3


@pytest.fixture(autouse=True)
def bystander(client):
    yield
    assert client.stats("q").published == 0


def answer_to(broker, head, body=b""):
    with http_socket(broker) as connection:
        connection.sendall(
            head.replace("\n", "\r\n").encode() + b"\r\nhost: localhost\r\n\r\n" + body
        )
        (response := HTTPResponse(connection)).begin()
        return response.status, response.read().decode()


def failure(call):
    with pytest.raises(grpc.RpcError) as raised:
        call()
    return raised.value.code().name, raised.value.details()


@pytest.mark.parametrize("path", [*RAW_BODY_ROUTES, "/v1/queues/q/batch", "/queue/put-job"])
def test_a_body_that_says_it_is_too_large_is_not_waited_for(broker, path):
    status, text = answer_to(broker, f"POST {path} HTTP/1.1\ncontent-length: {2**40}")
    assert (status, "over the limit" in text) == (413, True)


@pytest.mark.parametrize("path", RAW_BODY_ROUTES)
def test_a_body_without_a_length_is_refused_as_it_passes_the_limit(broker, path):
    head = f"POST {path} HTTP/1.1\ntransfer-encoding: chunked"
    status, text = answer_to(broker, head, b"401\r\n" + bytes(0x401) + b"\r\n")
    assert (status, "max_body" in text) == (413, True)


@pytest.mark.slow
@pytest.mark.parametrize("http2", [False, True])
def test_a_client_that_sends_all_of_a_large_body_first_hears_the_refusal(broker, http2):
    with web(broker, http1=not http2, http2=http2) as http:
        assert http.post("/publish/q", content=bytes(20 * 2**20)).status_code == 413
        assert http.post("/publish/fits", content=bytes(1024)).status_code == 201


@pytest.mark.parametrize("path", [*RAW_BODY_ROUTES, "/v1/ack", "/token/get"])
def test_a_body_that_stalls(broker, path):
    status, text = answer_to(broker, f"POST {path} HTTP/1.1\ncontent-length: 9", b"half")
    assert (status, "read_timeout" in text) == (408, True)


def test_a_head_that_stalls_is_dropped(broker):
    with http_socket(broker) as connection, suppress(ConnectionResetError):
        connection.sendall(b"POST /publish/q HTTP/1.1\r\nhost: loc")
        assert connection.recv(1) == b""


def test_connections_that_say_nothing_hold_up_nobody(broker, http):
    with ExitStack() as silent:
        for _ in range(200):
            silent.enter_context(http_socket(broker))
        assert http.post("/publish/fits").status_code == 201


def test_a_body_that_is_cut_short_is_not_stored(broker, client):
    with http_socket(broker) as connection:
        connection.sendall(
            b"POST /publish/q HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\nhalf"
        )
        connection.shutdown(1)
        assert b" 201 " not in connection.recv(1000)


@pytest.mark.parametrize(
    ("head", "body"),
    [
        ("NOT HTTP", b""),
        ("POST /publish/q HTTP/1.1\ncontent-length: -1", b""),
        ("POST /publish/q HTTP/1.1\ntransfer-encoding: chunked", b"1\r\nx\r\nzz\r\n"),
        ("POST /publish/%zz HTTP/1.1", b""),
        ("POST /messages/a%00b HTTP/1.1", b""),
        (f"POST /subscribe/{'x' * 201} HTTP/1.1", b""),
    ],
    ids=lambda each: each[:30],
)
def test_malformed_http_is_400(broker, head, body):
    assert answer_to(broker, head, body)[0] == 400


def test_a_subscriber_may_think_but_not_stall_in_a_command(broker, client, queue):
    client.publish(queue, "x")
    with closing(ChunkedDuplex(http_socket(broker), f"/subscribe/{queue}")) as stream:
        stream.say("INIT")
        assert client.receive(queue, wait=0.7) == []
        stream.send(b'"AC')
        assert ("read_timeout" in stream.read()["error"], stream.read()) == (True, None)
    assert client.stats(queue).ready == 1


def test_a_resp_command_that_stalls(dial):
    (stalling := dial()).socket.sendall(b"*3\r\n$7\r\nPUBLISH\r\n$1\r\nq\r\n$9\r\nhalf")
    idle = dial()
    assert [reply.split()[0] for reply in stalling.read_to_end()] == ["-STALLED"]
    assert idle("PING") == "PONG"


def test_grpc_requests_that_are_too_large_malformed_or_misnamed(rpc):
    status, text = failure(lambda: rpc("Publish", queue="q", payload=bytes(1025)))
    assert (status, "max_body" in text) == ("RESOURCE_EXHAUSTED", True)
    assert (
        failure(lambda: rpc("Publish", queue="q", payload=bytes(2**23)))[0] == "RESOURCE_EXHAUSTED"
    )
    raw = rpc.channel.unary_unary("/broker.Broker/Publish")
    malformed = failure(lambda: raw(b"\x0a\x05\xff", timeout=30))
    assert malformed == ("INVALID_ARGUMENT", "the request is not a valid PublishRequest")
    assert failure(lambda: rpc.consume("a\nb"))[0] == "INVALID_ARGUMENT"


def test_a_grpc_call_that_stalls(rpc):
    call = MessagerStream(rpc).call
    assert (call.code().name, "read_timeout" in call.details()) == ("DEADLINE_EXCEEDED", True)


def test_a_grpc_subscriber_that_does_not_read_holds_up_nobody(rpc, client, queue):
    for _ in range(60):
        client.publish_many(queue, [bytes(1024)] * 900)
    stream = rpc.subscribe(queue, 100_000)
    eventually(lambda: client.stats(queue).leased)
    assert len(client.receive(queue, 10)) == 10
    assert client.stats(queue).ready > 10_000
    stream.call.cancel()
    eventually(lambda: client.stats(queue).leased == 10)


def test_connections_are_bounded_over_all_protocols(dial):
    with Broker(max_connections=2) as broker, web(broker) as http:
        assert [dial(broker)("PING") for _ in "12"] == ["PONG"] * 2
        assert http.get("/v1/queues").json()["error"]["code"] == "limit_reached"
        assert http.get("/healthz").status_code == 200
