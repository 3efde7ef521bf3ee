"""FSMQ's routes, tokens and webhooks."""

import json
import queue as queues
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from headrace.broker import auth
from tests.clients import FsmqClient, web
from tests.served import Served
from tests.support import eventually, free_port

ACL = [{"Name": "p", "KEY": "producer-key", "Producer": True}, {"name": "c", "key": "consumer-key"}]
OK, EOQ = (200, "OK\n"), (404, "EOQ")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsmq")
    (folder / "acl.json").write_text(json.dumps(ACL))
    variables = {"FSMQ_ACL_FILE": "acl.json", "FSMQ_ROUTE_PREFIX": "/api"}
    running = Served(folder, ["--compat", "fsmq"], variables)
    yield running.await_ready()
    running.kill()


@pytest.fixture
def http(served):
    with web(served) as connected:
        yield connected


@pytest.fixture
def fsmq(http, queue):
    client = FsmqClient(http, "producer-key", "/api")
    return lambda action, **fields: client(action, queue=queue, **fields)


@pytest.mark.parametrize("path", ["/healthcheck", "/api/healthcheck"])
def test_healthcheck(http, path):
    assert http.get(path).text.startswith("Ok")
    assert [http.request(method, path).status_code for method in ("HEAD", "POST")] == [200, 200]


def test_a_jobs_life(fsmq):
    assert fsmq("get-job") == fsmq("get-batch") == EOQ
    (_, first), (status, second) = (fsmq("put-job", payload=text) for text in ("a & b\n", "é"))
    assert (status, second.strip()) == (200, second)
    assert fsmq("get-job") == fsmq("get-job") == (200, first)
    assert fsmq("get-batch") == (200, f"{first}\n{second}\n")
    assert fsmq("lock-job", job=first) == OK
    assert (fsmq("get-job"), fsmq("get-batch")) == ((200, second), (200, f"{second}\n"))
    for spelling in (first, f"{first}-locked"):
        assert fsmq("get-job-payload", job=spelling) == (200, "a & b\n")
    assert (fsmq("unlock-job", job=first), fsmq("get-job")) == (OK, (200, first))
    assert fsmq("ack-job", job=second) == fsmq("lock-job", job=first) == OK
    assert fsmq("ack-job", job=f"{first}-locked") == OK
    assert fsmq("get-job-payload", job=first) == (404, "No such job\n")
    assert fsmq("get-job") == EOQ


def test_what_cannot_be_done_is_503(fsmq, http):
    _, id = fsmq("put-job", payload="x")
    assert [fsmq(action, job="none")[0] for action in ("lock-job", "unlock-job", "ack-job")] == [
        503
    ] * 3
    assert [fsmq(action, job=id)[0] for action in ("unlock-job", "lock-job", "lock-job")] == [
        503,
        200,
        503,
    ]
    assert [http.get(f"/api/{path}").status_code for path in ("token/get", "queue/get-job")] == [
        503
    ] * 2


def test_discarding_takes_locked_jobs_too(fsmq, http, queue):
    ids = [fsmq("put-job", payload=text)[1] for text in "ab"]
    fsmq("lock-job", job=ids[0])
    assert FsmqClient(http, "consumer-key", "/api")("discard-all-jobs", queue=queue) == OK
    assert [fsmq("get-job-payload", job=id)[0] for id in ids] == [404, 404]


def test_missing_fields_are_400_and_only_producers_put(fsmq, http, queue):
    consumer = FsmqClient(http, "consumer-key", "/api")
    assert consumer("put-job", queue=queue, payload="x")[0] == 403
    assert consumer("get-job") == (400, "This endpoint needs a queue ID specified\n")
    assert [fsmq(action)[0] for action in ("put-job", "get-job-payload", "ack-job")] == [400] * 3
    assert fsmq("put-job", payload="")[0] == 400
    malformed = http.post("/api/token/get", content="token=100%")
    assert (malformed.status_code, "%25" in malformed.text) == (400, True)


@pytest.mark.parametrize(
    ("action", "fields", "status", "text"),
    [
        ("put-job", {}, 400, "Payload cannot be empty"),
        ("get-job-payload", {}, 400, "This endpoint needs a job ID specified"),
        ("ack-job", {"job": ""}, 400, "This endpoint needs a job ID specified"),
        ("ack-job", {"job": "é"}, 503, "Failed to acknowledge job é"),
        ("lock-job", {"job": "7"}, 503, "Failed to lock job 7"),
        ("unlock-job", {"job": "7-locked"}, 503, "Failed to unlock job 7-locked"),
        ("get-job", {"token": "unknown"}, 403, "Authentication failed at /api/queue/get-job"),
    ],
)
def test_a_refusal_is_in_fsmqs_words(fsmq, action, fields, status, text):
    assert fsmq(action, **fields) == (status, text + "\n")


def test_a_refusal_to_let_a_caller_in_is_in_fsmqs_words(http, queue):
    consumer = FsmqClient(http, "consumer-key", "/api")
    assert consumer("put-job", queue=queue) == (403, "You are not authorized to produce jobs\n")
    assert consumer("put-job") == (400, "This endpoint needs a queue ID specified\n")
    assert http.post("/api/token/get", data={"token": "wrong"}).text == "Authentication failed"
    assert [http.get(f"/api/{path}").text for path in ("token/get", "queue/get-job")] == [
        "This endpoint processes POST requests only",
        "This endpoint processes POST requests only\n",
    ]


def test_a_job_that_cannot_be_stored_is_refused_with_its_cause_in_a_header(serve, tmp_path):
    (tmp_path / "acl.json").write_text(json.dumps(ACL))
    with web(serve("--compat", "fsmq", FSMQ_ACL_FILE="acl.json", HEADRACE_MAX_MESSAGES=1)) as http:
        fsmq = FsmqClient(http, "producer-key")
        _, reply = (fsmq.post("put-job", queue="q", payload="x") for _ in "12")
    assert (reply.status_code, reply.text) == (429, "Failed to register a new job\n")
    assert "max_messages" in reply.headers["headrace-error"]


def test_a_token_works_once_and_may_be_in_the_query(http, queue):
    reply = http.post("/api/token/get?token=producer-key")
    assert reply.text.endswith("\n")
    query = {"token": reply.text.strip(), "queue": queue}
    puts = [http.post("/api/queue/put-job", params=query, data={"payload": "x"}) for _ in "12"]
    assert [each.status_code for each in puts] == [200, 403]
    assert (
        http.post("/api/queue/get-job", data={**query, "token": "producer-key"}).status_code == 403
    )


def test_without_an_acl_no_key_is_valid(broker):
    with web(broker) as http:
        assert [http.post(f"/token/get?token={key}").status_code for key in ("", "x")] == [403] * 2


def test_unused_tokens_expire_and_are_bounded_for_each_key():
    now = 0
    store = auth.OneTimeTokens(lambda: now)

    def issue(digest):
        store.keep(token := auth.new_token(), digest)
        return token

    other, late = issue(b"other"), issue(b"other")
    flood = [issue(b"key") for _ in range(auth.MAX_UNUSED_TOKENS + 1)]
    assert list(map(store.redeem, (flood[0], flood[1], other))) == [None, b"key", b"other"]
    now = auth.TOKEN_LIFETIME_SECONDS
    assert store.redeem(late) is None


def test_a_long_batch_is_whole_and_in_order(served, fsmq, queue):
    with served.connect("producer-key") as client:
        ids = client.publish_many(queue, ["x"] * 25_000)
    assert fsmq("get-batch")[1].splitlines() == ids


def test_a_lock_outlasts_a_crash_and_hides_the_job_from_every_protocol(serve, tmp_path):
    (tmp_path / "acl.json").write_text(json.dumps(ACL))
    settings = {"FSMQ_ACL_FILE": "acl.json", "HEADRACE_DEFAULT_LEASE": "1ms"}
    with web(first := serve("--compat", "fsmq", **settings)) as http:
        fsmq = FsmqClient(http, "producer-key")
        _, id = fsmq("put-job", queue="q", payload="x")
        fsmq("lock-job", queue="q", job=id)
    first.kill()
    second = serve("--compat", "fsmq", **settings)
    with web(second) as http, second.connect("consumer-key") as client:
        assert client.receive("q", wait=0.1) == []
        assert FsmqClient(http, "consumer-key")("unlock-job", queue="q", job=id) == OK
        assert [(each.id, each.attempt) for each in client.receive("q")] == [(id, 1)]


@pytest.fixture
def hooks():
    """A server whose /slow does not answer until the test ends."""
    posts, ended = queues.Queue(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if self.path == "/slow":
                ended.wait(60)
                return
            posts.put(
                (self.headers["X-Token"], self.rfile.read(int(self.headers["content-length"])))
            )
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", posts
        ended.set()
        server.shutdown()


@pytest.mark.slow
def test_webhooks_follow_each_put_and_hold_nothing_up(serve, tmp_path, hooks):
    url, posts = hooks
    (tmp_path / "fsmq.yaml").write_text(f"""
acl: [{{username: me, key: my-key, producer: true}}]
webhook:
  - {{name: slow, queue: q, url: "{url}/slow"}}
  - {{name: dead, queue: q, url: "http://127.0.0.1:{free_port()}/secret"}}
  - {{name: live, queue: q, url: "{url}/secret", data: ring, headers: [{{key: X-Token, value: t}}]}}
""")
    served = serve("--compat", "fsmq", FSMQ_CONFIG_FILE="fsmq.yaml", NO_PROXY="*")
    with web(served, timeout=5) as http:
        for name in ("another", "q", "q", "q"):
            assert FsmqClient(http, "my-key")("put-job", queue=name, payload="x")[0] == 200
    assert [posts.get(timeout=30) for _ in range(3)] == [("t", b"ring")] * 3
    assert eventually(lambda: served.events("a webhook"))[0]["webhook"] == "dead"
    served.process.terminate()
    assert (served.process.wait(30), posts.empty(), "secret" in served.log) == (0, True, False)
