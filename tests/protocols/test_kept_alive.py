"""Each request on a kept-alive connection is checked and answered as the first one is."""

from http.client import HTTPResponse

import pytest

from headrace.testing import Broker
from tests.clients import http_socket, web
from tests.support import bodies, eventually, succeed


def outline(reply):
    headers = {name: value for name, value in reply.headers.items() if name != "date"}
    return reply.status_code, headers, reply.json().keys()


@pytest.mark.parametrize("http2", [False, True])
def test_confirms_and_refusals_are_alike(own_broker, http2):
    path = "/v1/queues/a%2Fb/messages"
    with own_broker.connect() as client, web(own_broker, http1=not http2, http2=http2) as http:
        client.configure("a/b", max_depth=2)
        first, second, third = (http.post(path, content=body) for body in (b"1", b"2", b"3"))
        assert outline(first) == outline(second)
        assert outline(third) == outline(http.post(path, params={"key": "k"}, content=b"3"))
        assert (third.status_code, third.headers["retry-after"]) == (429, "1")
        assert http.post("/v1/queues/%FF/messages", content=b"4").status_code == 400
        assert http.post(path, content=b"5", headers={"origin": "http://a.test"}).status_code == 403
        assert http.post(path, content=b"6", headers={"host": "a.test"}).status_code == 403
        stored = [(each.id, each.body) for each in client.receive("a/b", 9)]
        assert stored == [(first.json()["id"], b"1"), (second.json()["id"], b"2")]


@pytest.mark.slow
def test_a_body_that_comes_in_pieces_or_not_at_all():
    head = b"POST /v1/queues/q/messages HTTP/1.1\r\nhost: localhost\r\ncontent-length: 4\r\n\r\n"
    with Broker(read_timeout="2s") as broker, broker.connect() as client:
        with http_socket(broker) as connection:

            def status_after(*pieces):
                for piece in pieces:
                    connection.sendall(piece)
                    client.stats("q")  # By its answer, the broker has had the piece.
                (response := HTTPResponse(connection)).begin()
                response.read()
                return response.status

            assert status_after(head + b"abcd") == 201
            assert status_after(head + b"ef", b"g", b"h") == 201
            assert status_after(head) == 408
        assert bodies(client.receive("q", 9)) == [b"abcd", b"efgh"]


@pytest.mark.slow
def test_grants_still_hold(tmp_path):
    key = succeed("keys", "add", "app", "--publish", "mine", "--data-dir", tmp_path).strip()
    succeed("keys", "add", "other", "--admin", "*", "--data-dir", tmp_path)
    with Broker(tmp_path) as broker, web(broker, key) as http:

        def status(queue):
            return http.post(f"/v1/queues/{queue}/messages", content=b"x").status_code

        assert [status("mine"), status("mine"), status("theirs")] == [201, 201, 403]
        succeed("keys", "remove", "app", "--data-dir", tmp_path)
        eventually(lambda: "using the keys" in broker.log)
        assert status("mine") == 401
