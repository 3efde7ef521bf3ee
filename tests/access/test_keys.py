"""Making keys, sending them, and changing them under a running broker."""

import asyncio
import json
from contextlib import closing

import grpc
import pytest
import redis
import yaml

import headrace
from headrace.broker.grants import Key
from headrace.errors import InvalidArgument
from headrace.server import keys_file
from headrace.server.keys_file import KeySet, KeySource, KeySources
from headrace.testing import Broker
from tests.clients import ChunkedDuplex, FsmqClient, Rpc, http_socket, web, with_key
from tests.support import FREE_PORTS, eventually, fail, port_of, succeed


@pytest.fixture
def keys(own_broker):
    """Runs `headrace keys` on the broker's folder, and waits for the broker to follow."""

    def run(*arguments):
        reloads = own_broker.log.count("using the keys")
        printed = succeed("keys", *arguments, "--data-dir", own_broker.data_dir)
        eventually(lambda: own_broker.log.count("using the keys") > reloads)
        return printed.strip()

    return run


@pytest.mark.slow
def test_the_commands(tmp_path):
    key = succeed("keys", "add", "no", "--publish", "*", "--consume", "a.*", cwd=tmp_path).strip()
    succeed("keys", "anonymous", "--publish", "old", cwd=tmp_path)
    assert key not in (tmp_path / "headrace-data/keys.yaml").read_text()
    assert json.loads(succeed("keys", "list", "--json", cwd=tmp_path)) == [
        {"name": "no", "publish": ["*"], "consume": ["a.*"], "admin": [], "look": []},
        {"name": None, "publish": ["old"], "consume": [], "admin": [], "look": []},
    ]
    assert "there is a key named 'no'" in fail("keys", "add", "no", "--admin", "x", cwd=tmp_path)
    assert "give the key a grant" in fail("keys", "add", "idle", cwd=tmp_path)
    assert "did you mean no" in fail("keys", "remove", "noo", cwd=tmp_path)
    succeed("keys", "remove", "no", cwd=tmp_path)
    assert succeed("keys", "list", cwd=tmp_path).splitlines()[1].split() == ["(anonymous)", "old"]


@pytest.mark.slow
def test_a_key_that_may_only_look(own_broker, keys):
    root = keys("add", "root", "--admin", "*")
    viewer = keys("add", "viewer", "--look", "shop*", "--look", "a: b")
    with web(own_broker, root) as http:
        for name in ("shop", "bank"):
            http.post(f"/publish/{name}", content="x").raise_for_status()
    with web(own_broker, viewer) as http:
        for path in ("/metrics", "/v1/overview", "/v1/queues"):
            text = http.get(path).raise_for_status().text
            assert ("shop" in text, "bank" in text) == (True, False)
        assert http.get("/v1/queues/shop/status").status_code == 200
        assert http.post("/v1/queues/shop/receive").status_code == 403
        assert http.post("/v1/queues/shop/purge").status_code == 403
    header, _, row = succeed("keys", "list", "--data-dir", own_broker.data_dir).splitlines()
    assert row[header.index("LOOK") :].strip() == "shop*, a: b"


def test_a_look_grant_is_stored_so_that_the_first_release_passes_over_it(tmp_path):
    """That release refuses a field that it does not know, unless the field has no value."""
    (path := tmp_path / "keys.yaml").write_text("anonymous: {look: [typed]}")
    succeed("keys", "add", "viewer", "--look", "*", "--look", " é #", "--keys-file", path)
    stored = yaml.safe_load(path.read_bytes())
    valued = [
        [name for name, value in grant.items() if value is not None]
        for grant in (stored["keys"]["viewer"], stored["anonymous"])
    ]
    assert valued == [["sha256"], []]
    content = keys_file.read(path)
    assert (content.keys["viewer"].look, content.anonymous.look) == (["*", " é #"], ["typed"])


def test_keys_that_could_not_be_read_for_a_while_are_read_again(tmp_path):
    def read(_):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    async def follow():
        used = asyncio.Queue()
        watching = asyncio.create_task(sources.watch(used.put_nowait))
        keyring = await asyncio.wait_for(used.get(), 30)
        watching.cancel()
        return len(keyring)

    outcomes = [KeySet([Key("revoked", b"", {})]), InvalidArgument("Too many open files"), KeySet()]
    (path := tmp_path / "keys").touch()
    sources = KeySources([KeySource(path, read)])
    path.write_text("changed")
    assert asyncio.run(follow()) == 0


@pytest.mark.slow
def test_a_key_travels_in_every_way_and_reaches_no_log(tmp_path, monkeypatch):
    key = succeed("keys", "add", "app", "--admin", "*", "--data-dir", tmp_path).strip()

    async def publish_async(url):
        async with headrace.connect_async(url) as client:
            await client.publish("q", "x")

    with Broker(tmp_path) as broker:
        for user in (key, f":{key}", f"app:{key}"):
            with headrace.connect(with_key(broker.url, user)) as client:
                client.publish("q", "x")
                assert client.url == broker.url
        asyncio.run(publish_async(with_key(broker.url, key)))
        for protocol in (2, 3):
            options = {"password": key, "protocol": protocol}
            with redis.Redis("127.0.0.1", port_of(broker), **options) as stock:
                stock.execute_command("PUBLISH", "q", "x")
        with web(broker, key) as http, Rpc(broker, key) as rpc:
            http.post("/publish/q")
            FsmqClient(http, key)("put-job", queue="q", payload="x")
            rpc("Publish", queue="q")
        succeed("publish", "q", "x", url=broker.url, env={"HEADRACE_KEY": key})
        refusal = fail("queues", url=with_key(broker.url, key + "x"))
        monkeypatch.setenv("HEADRACE_KEY", key)
        with broker.connect() as client:
            assert client.stats("q").ready == 10
        broker.stop()
        for shown in (broker.log, refusal, fail("queues", url=with_key(broker.url, key))):
            assert key not in shown
    assert "no such key" in refusal


@pytest.mark.parametrize(
    "url", ["headrace://h?key=secret", "headrace://secret@h:x", "redis://secret@h", "se/cret@h:x"]
)
def test_a_bad_url_does_not_repeat_its_key(url):
    with pytest.raises(InvalidArgument) as refusal:
        headrace.connect(url)
    assert "cret" not in str(refusal.value)


def test_the_first_key_shuts_out_those_already_connected(own_broker, keys):
    with own_broker.connect() as client:
        client.publish("q", "x")
        keys("add", "app", "--admin", "*")
        with pytest.raises(headrace.Unauthenticated, match="needs a key"):
            client.publish("q", "x")


@pytest.mark.slow
def test_removing_a_key_ends_all_that_waits_with_it(own_broker, keys, dial):
    key, root = keys("add", "app", "--consume", "q"), keys("add", "root", "--admin", "*")
    with (
        headrace.connect(with_key(own_broker.url, key)) as client,
        headrace.connect(with_key(own_broker.url, root)) as operator,
        closing(ChunkedDuplex(http_socket(own_broker), "/subscribe/q", key)) as duplex,
        Rpc(own_broker, key) as rpc,
        web(own_broker) as http,
    ):
        subscription, stream = client.subscribe("q"), rpc.subscribe("q")
        duplex.send(b'"INIT"')
        token = FsmqClient(http, key).token()
        (polling := dial(own_broker))(f"AUTH {key}")
        polling.send("HR.RECEIVE q WAIT 1h")
        eventually(lambda: operator.stats("q").consumers == 4)
        keys("remove", "app")
        operator.publish("q", "x")
        with pytest.raises(headrace.Unauthenticated):
            next(subscription)
        assert stream.call.code() == grpc.StatusCode.UNAUTHENTICATED
        assert "no such key" in duplex.read()["error"]
        assert polling.read().startswith("-UNAUTHENTICATED")
        assert http.post("/queue/get-job", data={"token": token, "queue": "q"}).status_code == 403
        assert operator.stats("q").delivered == 0


@pytest.mark.slow
def test_anonymous_grants_are_all_that_a_caller_without_a_key_has(own_broker, keys):
    key = keys("add", "app", "--consume", "new")
    keys("anonymous", "--publish", "old.*")
    for caller, statuses in ((None, [201, 401]), (key, [201, 403]), ("wrong", [401, 401])):
        with web(own_broker, caller) as http:
            assert [http.post(f"/publish/{q}").status_code for q in ("old.a", "new")] == statuses


@pytest.mark.slow
def test_no_damage_to_the_file_opens_the_broker(own_broker, keys):
    path = own_broker.data_dir / "keys.yaml"

    def statuses(errors):
        eventually(lambda: own_broker.log.count("keeping the keys") == errors)
        with web(own_broker) as stranger, web(own_broker, key) as known:
            return [each.get("/v1/queues").status_code for each in (stranger, known)]

    key = "unborn"
    path.write_text("keys: [")
    eventually(lambda: "using the keys" in own_broker.log)
    assert statuses(1) == [401, 401]
    path.write_text("")
    eventually(lambda: own_broker.log.count("using the keys") == 2)
    key = keys("add", "app", "--admin", "*")
    path.write_text("keys: [")
    assert statuses(2) == [401, 200]
    path.unlink()
    assert statuses(3) == [401, 200]


def test_a_keys_file_that_was_named_must_exist(tmp_path):
    line = fail("serve", *FREE_PORTS, "--keys-file", "none.yaml", cwd=tmp_path)
    assert line == "error: cannot read none.yaml: No such file or directory"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("keys:\n  a:\n    sha256: hr_secret", ":3: keys.a.sha256: must be the 64 hexadecimal"),
        ("keys:\n  a: {publsh: [x]}", ":2: keys.a.publsh: unknown key; did you mean publish"),
        ("anonymous:\n  publish: [*]", ":2: .*put quotes round"),
        ("anonymous: {publish: ['']}", ":1: anonymous.publish.1: a queue name must be"),
        (
            f"keys:\n  a: &x {{sha256: {'0' * 64}}}\n  b: *x",
            ":3: keys.b: this is the same key as a",
        ),
    ],
)
def test_a_mistake_in_the_file_is_given_with_its_line(tmp_path, text, problem):
    (path := tmp_path / "keys.yaml").write_text(text)
    with pytest.raises(InvalidArgument, match=problem) as refusal:
        keys_file.read(path)
    assert "secret" not in str(refusal.value)


def test_a_stranger_may_not_fill_memory_or_sit_on_a_resp_connection(tmp_path, dial):
    (tmp_path / "keys.yaml").touch()
    with Broker(tmp_path, read_timeout="200ms") as broker:
        large, idle = dial(broker), dial(broker)
        large.socket.sendall(b"*2\r\n$4\r\nAUTH\r\n$9000000\r\n" + bytes(2_000_000))
        for each in (large, idle):
            assert [reply.split()[0] for reply in each.read_to_end()] == ["-UNAUTHENTICATED"]
