"""Who can reach a broker without keys: not the network, and not a page on another site."""

import socket
from contextlib import ExitStack

import grpc
import pytest

from headrace.server import sockets
from headrace.server.config import load
from headrace.testing import Broker
from tests.clients import web
from tests.support import FREE_PORTS, fail

_TLS = {"tls_cert": "c", "tls_key": "k"}


@pytest.mark.slow
@pytest.mark.parametrize("listener", ["resp", "http", "grpc", "metrics"])
def test_another_address_is_refused(tmp_path, listener):
    line = fail("serve", *FREE_PORTS, f"--{listener}-addr", "0.0.0.0:0", cwd=tmp_path)
    assert "anyone who can reach 0.0.0.0:0" in line
    assert "--allow-anonymous" in line


@pytest.mark.parametrize(
    ("settings", "has_keys", "everywhere"),
    [
        ({}, False, False),
        (_TLS, False, False),
        ({**_TLS, "tls_client_ca": "ca", "tls_for": "http"}, False, False),
        ({**_TLS, "tls_client_ca": "ca"}, False, True),
        ({"allow_anonymous": True}, False, True),
        ({}, True, True),
    ],
)
def test_what_an_address_without_a_host_means(monkeypatch, settings, has_keys, everywhere):
    asked, create = [], socket.create_server

    def on_loopback(address, **_):
        asked.append(address[0])
        return create(("127.0.0.1", 0))

    monkeypatch.setattr(socket, "create_server", on_loopback)
    config = load(None, {"resp_addr": ":0", "http_addr": "off", "grpc_addr": "off", **settings})
    with ExitStack() as stack:
        sockets.claim(config, has_keys, False, stack)
    assert asked in ([["::"], ["0.0.0.0"]] if everywhere else [["127.0.0.1"]])


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://elsewhere.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "rebound.example:8080"},
        {"host": "rebound.example", "origin": "http://rebound.example"},
        {"host": "localhost.rebound.example"},
        {"host": ":8081@rebound.example"},
        {"host": ":8081", "origin": "http://rebound.example:8081"},
    ],
)
def test_a_page_on_another_site_can_neither_publish_nor_read(http, client, queue, headers):
    client.publish(queue, "x")
    for line in (
        f"POST /v1/queues/{queue}/messages",
        f"POST /v1/queues/{queue}/receive",
        f"GET /v1/queues/{queue}/messages",
        f"POST /messages/{queue}",
        f"GET /messages/{queue}?data=peek",
        f"POST /publish/{queue}",
        f"POST /subscribe/{queue}",
        "GET /metrics",
    ):
        reply = http.request(*line.split(), headers=headers)
        assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (403, False)
    assert (client.stats(queue).published, client.stats(queue).delivered) == (1, 0)


def test_the_brokers_own_names_are_let_in():
    with Broker(allowed_hosts="queue.internal") as broker, web(broker) as http:
        for host in ("localhost:1", "127.0.0.1", "[::1]:1", "Queue.Internal:80"):
            headers = {"host": host, "origin": f"http://{host}"}
            assert http.post("/publish/q", headers=headers).status_code == 201


def test_http_sent_to_the_resp_port_runs_nothing(dial, client, queue):
    body = f"PUBLISH {queue} x\r\n*3\r\n$7\r\nPUBLISH\r\n${len(queue)}\r\n{queue}\r\n$1\r\nx\r\n"
    for method in ("POST", "GET", "PUT"):
        (page := dial()).socket.sendall(f"{method} / HTTP/1.1\r\nHost: a\r\n\r\n{body}".encode())
        assert "OK" not in page.read_to_end()
    assert client.stats(queue).published == 0


def test_grpc_from_a_page_is_refused(rpc, queue):
    rpc.options["metadata"] = [("origin", "https://elsewhere.example")]
    with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
        rpc("Publish", queue=queue)
