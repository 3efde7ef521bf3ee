"""What callers who have shown no key can make a broker hold, and that others still get in."""

import asyncio
import hashlib
import re
import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from pathlib import Path
from queue import SimpleQueue

import grpc
import h2.connection
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from headrace.errors import Unavailable
from headrace.protocols.compat.fsmq.form import CAPACITY_BYTES, MAX_WAITING, FormMemory
from headrace.testing import Broker
from tests.clients import FsmqClient, Rpc, http_socket, web
from tests.support import eventually, port_of

MIB = 2**20
FORM = {"content-type": "application/x-www-form-urlencoded"}

needs_proc = pytest.mark.skipif(not Path("/proc/self").exists(), reason="memory is read from /proc")


def guarded(folder, **more):
    root = {"sha256": hashlib.sha256(b"root").hexdigest(), "admin": ["*"]}
    (folder / "keys.yaml").write_text(yaml.dump({"keys": {"root": root}, **more}))
    return Broker(folder, read_timeout="1m")


@pytest.fixture
def broker(tmp_path):
    """Each test has its own, since a peak of memory is never forgotten."""
    with guarded(tmp_path) as running:
        yield running
        assert '"level": "error"' not in running.log


@pytest.fixture
def keep():
    with ExitStack() as stack:
        yield stack.enter_context


def peak_mib(broker):
    status = Path(f"/proc/{broker.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024


def flood(connections, data):
    """Send the data on each, until the broker has taken it all or takes no more."""
    unsent = dict.fromkeys(connections, memoryview(data))
    for each in connections:
        each.setblocking(False)
    while unsent and (writable := select.select([], list(unsent), [], 0.5)[1]):
        for each in writable:
            rest = unsent.pop(each)
            with suppress(ConnectionError):
                if rest := rest[each.send(rest[:MIB]) :]:
                    unsent[each] = rest


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()


def answer_to(broker, data):
    with http_socket(broker) as connection:
        connection.sendall(data)
        (response := HTTPResponse(connection)).begin()
        return response.status, response.read().decode()


def put_as_go_does(broker, size_bytes):
    """With the fields in order of their names, and on a connection that has shown no key."""
    with web(broker) as first, web(broker) as second:
        token = FsmqClient(first, "root").token().encode()
        form = b"payload=%b&queue=q&token=%b" % (b"x" * size_bytes, token)
        return second.post("/queue/put-job", content=form, headers=FORM).status_code


@needs_proc
@pytest.mark.parametrize("short_by", [1, 0], ids=["stalled", "whole"])
def test_forms_without_a_token_neither_fill_memory_nor_keep_out_one_with(broker, keep, short_by):
    before, form = peak_mib(broker), b"payload=" + b"x" * 30 * MIB
    strangers = [keep(http_socket(broker)) for _ in range(12)]
    flood(strangers, head("/queue/put-job", len(form) + short_by) + form)
    assert put_as_go_does(broker, 5 * MIB) == 200
    assert peak_mib(broker) - before < 130


@pytest.mark.slow
def test_more_large_forms_than_may_be_held_at_once_all_get_their_turn(broker):
    with ThreadPoolExecutor(7) as pool:
        statuses = list(pool.map(lambda _: put_as_go_does(broker, 15 * MIB), range(7)))
    with web(broker, "root") as http:
        stats = http.get("/v1/queues/q").json()
    assert (statuses, stats["size_bytes"]) == ([200] * 7, 7 * 15 * MIB)


def test_forms_of_a_host_that_has_shown_a_key_go_first_and_the_line_is_bounded():
    async def scenario():
        budget, held, displaced = FormMemory(), [], []

        async def hold(client):
            try:
                async with budget.reserve(client, CAPACITY_BYTES):
                    held.append(client)
                    if client[0] == "stranger":
                        await asyncio.Event().wait()
            except Unavailable:
                displaced.append(client)

        budget.trust(("shop", "kept alive"))
        strangers = [("stranger", str(port)) for port in range(MAX_WAITING)]
        clients = [("shop", "kept alive"), ("shop", "new")]
        tasks = [asyncio.create_task(hold(each)) for each in (*strangers, *clients)]
        await asyncio.wait_for(tasks[-1], 30)
        assert held[:3] == [strangers[0], *clients]
        assert set(displaced) == set(strangers[:2])

    asyncio.run(scenario())


def test_a_wrong_token_is_refused_as_soon_as_it_is_seen(broker):
    start = head("/queue/put-job", 40 * MIB) + b"token=wrong&payload=x"
    assert answer_to(broker, start) == (403, "Authentication failed at /queue/put-job\n")


def test_the_token_of_a_large_form_may_be_anywhere(broker):
    payload = "payload=" + "x" * 100_000 + "%26token%3Dwrong&queue=q"
    with web(broker) as http:
        for query, body in [
            ("", "token={0}&{1}"),
            ("", "{1}&token={0}&token=wrong"),
            ("token={0}", "{1}"),
            ("token=wrong", "{1}&token={0}"),
            ("token={0}", "{1}&token={0}"),
        ]:
            token = FsmqClient(http, "root").token()
            path, form = f"/queue/put-job?{query}".format(token), body.format(token, payload)
            pieces = (each.encode() for each in re.split("(?<=tok)|(?<=-)", form))
            assert http.post(path, content=pieces, headers=FORM).status_code == 200, body


@needs_proc
@pytest.mark.parametrize(
    "data",
    [b"*999999\r\n" + b"$2\r\nab\r\n" * 120_000, b"*1\r\n$2\r\nxx\r\n" * 400_000],
    ids=["one unfinished command", "replies unread"],
)
def test_resp_commands_without_a_key_do_not_fill_memory(broker, keep, data):
    before, strangers = peak_mib(broker), [keep(socket.socket()) for _ in range(12)]
    for each in strangers:
        each.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        each.connect(("127.0.0.1", port_of(broker)))
    flood(strangers, data)
    with web(broker, "root") as http:
        assert http.post("/publish/q").status_code == 201
    assert peak_mib(broker) - before < 30


@pytest.mark.parametrize(
    ("path", "most"), [("/publish/q", 0), ("/token/get", 256), ("/queue/put-job", 256)]
)
def test_few_stalled_requests_without_a_key_stay_open(broker, keep, path, most):
    """Each would count as a connection. One that has been refused no longer does."""
    where = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    clients = {keep(http_socket(broker)): h2.connection.H2Connection() for _ in range(7)}
    for connection, client in clients.items():
        client.initiate_connection()
        for stream in range(1, 200, 2):
            client.send_headers(stream, list(where.items()))
        connection.sendall(client.data_to_send())

    def open_requests():
        for connection, client in clients.items():  # So that none is silent for long.
            while select.select([connection], [], [], 0.02)[0]:
                client.receive_data(connection.recv(2**16))
            for stream in list(client.streams.values()):
                if stream.open:
                    client.send_data(stream.stream_id, b"x")
            connection.sendall(client.data_to_send())
        return http.get("/v1/broker").json()["connections"] - 1

    with web(broker, "root") as http:
        eventually(lambda: open_requests() >= most)
        eventually(lambda: open_requests() <= most, timeout=12)
    assert put_as_go_does(broker, 1) == 200


def send_most_of_a_request(connection, method, first):
    """It stops when the broker ends the call, or opens its window no further."""
    client, unsent = h2.connection.H2Connection(), 16 * MIB - 1
    client.initiate_connection()
    where = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
    client.send_headers(
        1, [*where.items(), ("content-type", "application/grpc"), ("te", "trailers")]
    )
    client.send_data(1, first + struct.pack(">BI", 0, 16 * MIB))
    with suppress(TimeoutError, h2.exceptions.StreamClosedError):
        while unsent:
            if size := min(unsent, client.local_flow_control_window(1), 2**14):
                client.send_data(1, bytes(size))
                unsent -= size
            else:
                reply = connection.recv(2**16)
                assert reply
                client.receive_data(reply)
            connection.sendall(client.data_to_send())


@pytest.mark.slow
@needs_proc
@pytest.mark.parametrize(
    ("method", "first"), [("Check", b""), ("Watch", bytes(5))], ids=["check", "watch"]
)
def test_grpc_health_checks_neither_fill_memory_nor_keep_out_another(broker, keep, method, first):
    peaks, address = [], broker.grpc_addr.split(":")
    for _ in range(48):
        stranger = keep(socket.create_connection(address, timeout=0.2))
        send_most_of_a_request(stranger, f"/grpc.health.v1.Health/{method}", first)
        peaks.append(peak_mib(broker))
    with Rpc(broker) as rpc:
        check = health_pb2_grpc.HealthStub(rpc.channel).Check
        burst = [check.future(health_pb2.HealthCheckRequest(), timeout=30) for _ in range(3)]
        assert [each.result().status for each in burst] == [1] * 3
    assert peaks[-1] - peaks[23] < 150  # The last 24 offered 384 MiB.


def test_a_caller_without_a_key_who_may_not_publish_is_refused_before_its_body(tmp_path):
    with guarded(tmp_path, anonymous={"consume": ["other"]}) as broker, Rpc(broker) as rpc:
        for path in ("/publish/q", "/messages/q", "/v1/queues/q/messages", "/v1/queues/q/batch"):
            assert answer_to(broker, head(path, 10 * MIB))[0] == 401
        unsent = SimpleQueue()
        publish = rpc.channel.stream_unary("/broker.Broker/Publish")
        refusal = publish.future(iter(unsent.get, None), timeout=10).code()
        unsent.put(None)
        assert refusal == grpc.StatusCode.UNAUTHENTICATED
