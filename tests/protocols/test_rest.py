"""The REST API, through httpx and curl."""

import base64
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.client.blocking_client import Client
from headrace.testing import Broker
from tests.clients import http_socket, web
from tests.support import bodies, eventually, require


@pytest.fixture
def at(queue):
    return f"/v1/queues/{queue}"


def problem(reply):
    return reply.status_code, reply.json()["error"]["code"]


def receive(http, at, **options):
    return http.post(f"{at}/receive", params={"max_messages": 99, **options}).json()["messages"]


def test_it_offers_all_that_the_sdk_does(http):
    paths = http.get("/openapi.json").json()["paths"].values()
    offered = {operation["operationId"] for path in paths for operation in path.values()}
    in_sdk = {name for name in vars(Client) if not name.startswith("_")}
    assert in_sdk - offered == {"url", "close", "subscribe"}  # A long poll stands for that.


@pytest.mark.parametrize("version", ["HTTP/1.1", "HTTP/2"])
def test_a_message_with_every_option(broker, client, at, queue, version):
    options = {"key": "k", "priority": 7, "ttl": "1h", "dedup_id": "d", "header": ["a=é=1", "b="]}
    with web(broker, http1=version == "HTTP/1.1", http2=version == "HTTP/2") as http:
        first, second = [http.post(f"{at}/messages", params=options, content="ü") for _ in "12"]
        [message] = receive(http, at)
        acked = http.post("/v1/ack", json={"receipts": [message["receipt"]]})
    assert (first.status_code, first.http_version) == (201, version)
    assert first.json() == second.json() == {"id": message["id"]}
    assert (message["body"], message["key"], message["priority"]) == ("ü", "k", 7)
    assert (message["headers"], message["attempt"]) == ({"a": "é=1", "b": ""}, 1)
    assert message["expires_at"] > message["published_at"]
    assert (acked.status_code, client.stats(queue).acked) == (204, 1)


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--http1.1", "--http2-prior-knowledge"])
def test_curl_sends_a_large_file_as_it_is(broker, client, at, queue, tmp_path, flag):
    require("curl")
    (file := tmp_path / "body").write_bytes(body := bytes(range(256)) * 10_000)
    command = ["curl", "-sf", "--noproxy", "*", flag, "--data-binary", f"@{file}"]
    subprocess.run([*command, f"{broker.http_url}{at}/messages"], check=True, timeout=30)
    assert bodies(client.receive(queue)) == [body]


def test_a_batch_is_all_or_nothing(http, client, at, queue):
    good = [{"body": "a"}, {"body_base64": base64.b64encode(b"\xff").decode(), "priority": 1}]
    assert problem(http.post(f"{at}/batch", json={"messages": [*good, {}]}))[0] == 400
    client.configure(queue, max_depth=2)
    full = http.post(f"{at}/batch", json={"messages": good * 2})
    assert (problem(full), full.headers["retry-after"]) == ((429, "queue_full"), "1")
    ids = http.post(f"{at}/batch", json={"messages": good}).json()["ids"]
    binary, text = receive(http, at)
    assert ([text["id"], binary["id"]], text["body"], binary["body_base64"]) == (ids, "a", "/w==")


def test_a_long_poll_returns_with_the_first_message(http, client, at, queue):
    assert receive(http, at, wait="10ms") == []
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(receive, http, at, wait="25s")
        eventually(lambda: client.stats(queue).consumers)
        client.publish(queue, "late")
        assert [each["body"] for each in poll.result()] == ["late"]


def test_a_long_poll_whose_client_has_gone_takes_nothing(broker, client, at, queue):
    with http_socket(broker) as connection:
        connection.sendall(
            f"POST {at}/receive?wait=1h HTTP/1.1\r\nhost: localhost\r\n\r\n".encode()
        )
        eventually(lambda: client.stats(queue).consumers)
    eventually(lambda: not client.stats(queue).consumers)
    client.publish(queue, "kept")
    assert client.receive(queue)[0].deliveries == 1


def test_each_way_to_settle(http, client, at, queue):
    client.publish_many(queue, ["nack", "release", "reject", "extend"])
    details = [{"delay": "1h", "error": "x"}, {}, {"reason": "bad"}, {"lease": 0.001}]
    for message, more in zip(receive(http, at, lease="1h"), details, strict=True):
        reply = http.post(f"/v1/{message['body']}", json={"receipts": [message["receipt"]], **more})
        assert reply.status_code == 204
    eventually(lambda: not client.stats(queue).leased)
    assert [(m["body"], m["attempt"]) for m in receive(http, at)] == [("release", 1), ("extend", 2)]
    assert bodies(client.browse(queue, "delayed").messages) == [b"nack"]
    assert receive(http, f"{at}.dlq")[0]["headers"]["headrace-reason"] == "bad"


def test_stale_receipts_are_named_and_the_others_count(http, client, at, queue):
    client.publish_many(queue, list("abcd"))
    receipts = [each["receipt"] for each in receive(http, at)]
    http.post("/v1/ack", json={"receipts": receipts[1:3]})
    reply = http.post("/v1/ack", json={"receipts": [*receipts, "made-up"]})
    assert problem(reply) == (409, "lease_lost")
    assert reply.json()["error"]["receipts"] == [*receipts[1:3], "made-up"]
    assert client.stats(queue).acked == 4


def test_browsing_peeking_and_taking(http, client, at, queue):
    ids = client.publish_many(queue, list("abc"))
    first = http.get(f"{at}/messages", params={"limit": 2}).json()
    last = http.get(f"{at}/messages", params={"cursor": first["cursor"]}).json()
    assert ([m["id"] for m in first["messages"] + last["messages"]], last["cursor"]) == (ids, None)
    assert http.get(f"{at}/messages/{ids[1]}").json()["receipt"] is None
    assert http.post(f"{at}/messages/{ids[1]}/take").json()["receipt"]
    assert problem(http.post(f"{at}/messages/{ids[1]}/take")) == (404, "not_found")
    assert (http.get(at).json()["ready"], http.get(at).json()["leased"]) == (2, 1)


def test_settings_change_one_by_one(http, at):
    changes = {"lease": 1.5, "ttl": "1m", "max_bytes": "1KiB", "copy_to": ["copy"]}
    shown = http.patch(f"{at}/settings", json=changes).json()
    assert [shown[name] for name in changes] == [1.5, 60, 1024, ["copy"]]
    http.patch(f"{at}/settings", json=dict.fromkeys(["lease", "ttl", "copy_to"]))
    shown = http.get(f"{at}/settings").json()
    assert [shown[name] for name in changes] == [30, None, 1024, []]


def test_topics(http, at, queue):
    assert http.put(f"{at}/bindings/{queue}.%23").status_code == 204
    ids = http.post(f"/v1/topics/{queue}.eu/messages", content="x").json()["ids"]
    assert ids == {queue: receive(http, at)[0]["id"]}
    assert http.delete(f"{at}/bindings/{queue}.%23").json() == {"was_bound": True}
    assert problem(http.post(f"/v1/topics/{queue}.eu/messages")) == (404, "unroutable")


def test_pausing_redriving_purging_and_deleting(http, client, at, queue):
    ids = client.publish_many(queue, list("abc"))
    client.reject(client.receive(queue, 3))
    http.post(f"{at}/pause")
    assert http.post(f"{at}/redrive", json={"ids": []}).json() == {"count": 0}
    assert http.post(f"{at}/redrive", json={"ids": ids[2:]}).json() == {"count": 1}
    assert http.post(f"{at}/redrive").json() == {"count": 2}
    assert receive(http, at) == []
    http.post(f"{at}/resume")
    assert [each["body"] for each in receive(http, at)] == list("cab")
    assert http.post(f"{at}/purge").json() == {"count": 3}
    assert (http.delete(at).json(), http.get(at).json()["exists"]) == ({"count": 0}, False)
    assert http.post("/v1/compact").json().keys() == {"before_bytes", "after_bytes"}


def test_queues_consumers_and_readers_are_listed(http, client, dial, at, queue):
    client.publish(queue, "x")
    dial()(f"HR.CLAIM {queue} lake 0 0 me")
    [reader] = http.get("/v1/readers", params={"queue": queue}).json()["readers"]
    assert (reader["name"], reader["claimed"], reader["running"]) == ("lake", 1, True)
    assert problem(http.delete(f"{at}/readers/lake?requeue=true")) == (409, "reader_busy")
    (subscriber := dial())("CLIENT SETNAME me")
    subscriber(f"HR.SUBSCRIBE {queue} PREFETCH 3")
    [consumer] = http.get(f"{at}/consumers").json()["consumers"]
    assert consumer.pop("id")
    counts = {"prefetch": 3, "in_flight": 0, "delivered": 0}
    assert consumer == {"label": "me", "passed_over": False, **counts}
    page = http.get("/v1/queues", params={"after": queue[:-1] + chr(ord(queue[-1]) - 1) + "~"})
    assert page.json()["queues"][0]["name"] == queue


@pytest.mark.alone("a cluster's broker has metrics only for the queues on its own shards")
def test_a_name_is_text_in_a_path_and_in_a_metric(http, client, queue):
    http.post(f"/v1/queues/{queue}%2F%C3%A9%20%22+%25/messages")
    assert client.stats(f'{queue}/é "+%').ready == 1
    assert f'messages{{queue="{queue}/é \\"+%",state="ready"}} 1.0' in http.get("/metrics").text


@pytest.mark.parametrize(
    ("request_line", "body", "status", "words"),
    [
        ("POST /v1/queues/a%0Ab/messages", "", 400, "control character"),
        ("POST /v1/queues/%ff/messages", "", 400, "not UTF-8"),
        ("POST /v1/queues/q/messages?priorty=1", "", 400, "did you mean priority"),
        ("POST /v1/queues/q/messages?priority=10", "", 400, "priority"),
        ("POST /v1/queues/q/receive?wait=soon", "", 400, "not a duration"),
        ("POST /v1/queues/q/receive", '{"wait": 5}', 400, "in the query"),
        ("POST /v1/queues/q/batch", "{", 400, "in the body"),
        ("POST /v1/ack", '{"receipt": "x"}', 400, "receipt"),
        ("POST /v1/queues/q/messages?at=2030-01-31T09:00", "", 400, "has no zone"),
        ("PATCH /v1/queues/q/settings", '{"rate": "5"}', 400, "like 5/s"),
        ("PUT /v1/queues/q/schedules/s", '{"body": "", "cron": "daily"}', 400, "* *"),
        ("PUT /v1/queues/q/schedules/s", '{"body": ""}', 400, "cron"),
        ("POST /v1/complete", '{"receipt": "", "result": "", "result_base64": ""}', 400, "both"),
        ("POST /v1/progress", '{"receipt": "invented", "text": ""}', 409, "no longer held"),
        ("GET /v1/ack", "", 405, "takes POST"),
        ("GET /nowhere", "", 404, "no route"),
    ],
)
def test_a_mistake_is_named(http, request_line, body, status, words):
    reply = http.request(*request_line.split(), content=body)
    assert reply.status_code == status
    assert words in reply.json()["error"]["message"]


def test_a_full_disk_is_507_and_not_ready():
    with Broker(min_free_disk="1000TB") as broker, web(broker) as http:
        eventually(lambda: http.get("/readyz").json() == {"status": "disk_full"})
        assert problem(http.post("/v1/queues/q/messages")) == (507, "disk_full")
        assert http.get("/healthz").status_code == 200


def test_a_stopping_broker_is_503_takes_acks_and_ends_polls():
    with Broker(shutdown_timeout="1h") as broker, web(broker) as http, ThreadPoolExecutor() as pool:
        http.post("/v1/queues/q/messages")
        [message] = receive(http, "/v1/queues/q")
        http.post("/v1/queues/later/messages?job_id=job")
        tracking = pool.submit(http.get, "/v1/queues/later/messages/job/track?wait=1h")
        poll = pool.submit(http.post, "/v1/queues/q/receive?wait=1h")
        eventually(lambda: http.get("/v1/queues/q").json()["consumers"])
        assert http.get("/readyz").status_code == 200
        os.kill(broker.pid, signal.SIGTERM)
        eventually(lambda: http.get("/readyz").status_code == 503)
        assert problem(http.post("/v1/queues/q/messages")) == (503, "shutting_down")
        assert http.post("/v1/ack", json={"receipts": [message["receipt"]]}).status_code == 204
        assert problem(poll.result()) == problem(tracking.result()) == (503, "shutting_down")
        assert broker._process.wait(30) == 0
