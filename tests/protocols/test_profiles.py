"""`--compat`: each broker's flags, variables, files and defaults."""

import json
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from headrace.errors import InvalidArgument
from headrace.server import sockets
from headrace.server.config import load
from headrace.server.profiles import fsmq
from headrace.server.profiles.choice import choose
from tests.clients import FsmqClient, Rpc, web
from tests.support import FREE_PORTS, eventually, fail, free_port, succeed


@pytest.fixture
def configure(monkeypatch, tmp_path):
    """The configuration of a command line, as text by key, and its profile."""

    def read(name, line="", flags=None, **variables):
        for variable, value in variables.items():
            monkeypatch.setenv(variable, value)
        read.profile, path = choose(name, line.split(), None)
        config = load(path, flags or {}, read.profile)
        return {key: str(value) for key, value in config}.items()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fsmq, "_USUAL_FILE", tmp_path / "usual.yaml")
    return read


def having(**settings):
    return {key: str(value) for key, value in settings.items()}.items()


def test_defaults(configure):
    assert configure("vfmp") >= having(
        http_addr=":8080",
        grpc_addr=":9090",
        metrics_addr=":5050",
        default_lease=10_000,
        default_max_attempts=3,
        shutdown_timeout=10_000,
    )
    assert configure("miniqueue") >= having(
        http_addr=":8080", resp_addr="127.0.0.1:6379", data_dir="miniqueue", default_max_attempts=0
    )
    assert configure("fsmq") >= having(http_addr=":8080")
    assert configure("messager") >= having(
        grpc_addr=":50051",
        data_dir="data/wal",
        default_max_attempts=4,
        default_lease=30_000,
        shutdown_timeout=15_000,
    )


def test_vfmps_file_then_its_variables_then_flags(configure):
    Path("v.yaml").write_text(
        "http_addr: ':1'\ntcp_addr: ':2'\nmetrics_addr: ':3'\nlog_level: WARN\nlog_path: file.log\n"
        "read_timeout: 1m30s\nwrite_timeout: 5s\nshutdown_timeout: 2s\nmax_queues: 7\n"
    )
    assert configure("vfmp", "-config v.yaml") >= having(
        http_addr=":1",
        grpc_addr=":2",
        metrics_addr=":3",
        log_level="warning",
        log_path="file.log",
        read_timeout=90_000,
        shutdown_timeout=2000,
        max_queues=7,
    )
    assert configure.profile.ignored == ["v.yaml:7: write_timeout"]
    variables = {"HTTP_ADDR": ":4", "TCP_ADDR": ":5", "PPROF_ADDR": ":6", "LOG_LEVEL": "debug"}
    variables |= {"LOG_PATH": "variable.log", "READ_TIMEOUT": "3s", "SHUTDOWN_TIMEOUT": "4s"}
    assert configure("vfmp", "-config=v.yaml", WRITE_TIMEOUT="1s", **variables) >= having(
        http_addr=":4",
        grpc_addr=":5",
        metrics_addr=":6",
        log_level="debug",
        log_path="variable.log",
        read_timeout=3000,
        shutdown_timeout=4000,
    )
    assert "WRITE_TIMEOUT" in configure.profile.ignored
    flagged = configure("vfmp", "-log-path flag.log", {"http_addr": ":7"}, HEADRACE_GRPC_ADDR=":8")
    assert flagged >= having(log_path="flag.log", http_addr=":7", grpc_addr=":8")


@pytest.mark.parametrize("key", ["metrics_addr", "pprof_addr"])
def test_an_empty_address_in_vfmps_file_means_no_listener(configure, key):
    Path("v.yaml").write_text(f'{key}: ""\nhttp_addr: ""\nlog_path: ""\n')
    settings = configure("vfmp", "-config v.yaml", HTTP_ADDR="")
    assert settings >= having(metrics_addr=None, http_addr=None, grpc_addr=":9090", log_path=None)
    assert configure.profile.ignored == []


@pytest.mark.parametrize("flag", ["-config", "--config"])
def test_vfmp_goes_on_without_a_file_that_is_missing(serve, flag):
    served = serve("--compat", "vfmp", flag, "none.yaml", PPROF_ADDR=":0")
    assert [each["path"] for each in served.events("going without a config")] == ["none.yaml"]


def test_of_two_files_for_vfmp_the_unused_one_is_reported(tmp_path):
    (own := tmp_path / "own.yaml").touch()
    assert choose("vfmp", ["-config", "v.yaml"], own)[0].ignored == ["-config"]


@pytest.mark.parametrize("form", ["-{} {}", "--{} {}", "-{}={}", "--{}={}"])
def test_miniqueues_flags_in_each_form(configure, form):
    flags = {"port": 1, "cert": "c", "key": "k", "db": "d", "level": "disabled", "period": "1s"}
    line = " ".join(["-human", *(form.format(*each) for each in flags.items())])
    assert configure("miniqueue", line) >= having(
        http_addr=":1",
        tls_cert="c",
        tls_key="k",
        tls_for=["http"],
        data_dir="d",
        log_level="off",
        log_format="text",
    )
    assert [each.lstrip("-") for each in configure.profile.ignored] == ["period"]


def test_messagers_variables(configure):
    variables = {"LISTEN_ADDR": ":1", "WAL_DIR": "w", "MAX_RETRIES": "0", "SCAN_INTERVAL": "5s"}
    assert configure(
        "messager", DISPATCH_TIMEOUT="2s", SHUTDOWN_TIMEOUT="3s", **variables
    ) >= having(
        grpc_addr=":1",
        data_dir="w",
        default_max_attempts=1,
        default_lease=2000,
        shutdown_timeout=3000,
    )
    assert configure.profile.ignored == ["SCAN_INTERVAL"]


@pytest.mark.parametrize(("given", "ttl_ms"), [("1h30m", 5_400_000), ("0", None), ("-1s", None)])
def test_messagers_dlq_ttl_is_that_of_dead_letter_queues_alone(monkeypatch, given, ttl_ms):
    monkeypatch.setenv("DLQ_TTL", given)
    monkeypatch.setenv("DLQ_TTL_SCAN_INTERVAL", "1m")
    defaults = load(None, {}, profile := choose("messager", [], None)[0]).queue_defaults
    assert [defaults.for_queue(name, {}).ttl_ms for name in ("q.dlq", "q")] == [ttl_ms, None]
    assert defaults.for_queue("q.dlq", {"ttl_ms": 7}).ttl_ms == 7
    assert profile.ignored == ["DLQ_TTL_SCAN_INTERVAL"]


def test_a_messager_script_lets_dead_letters_expire(serve):
    served = serve("--compat", "messager", MAX_RETRIES="0", DLQ_TTL="50ms")
    with Rpc(served) as rpc, served.connect() as client:
        id = rpc("Publish", queue="q").message_id
        (stream := rpc.subscribe("q")).next()
        stream.settle(id, "NACK")
        assert client.settings("q.dlq").ttl == 0.05
        eventually(lambda: client.stats("q.dlq").expired == 1)


def test_fsmqs_usual_file_is_read_unless_another_is_named(configure):
    Path("usual.yaml").write_text("network: {port: 1}\nacl: [{username: me, key: k}]")
    Path("named.yaml").write_text("network: {port: 2}")
    assert configure("fsmq") >= having(http_addr=":1")
    assert [each.path.name for each in configure.profile.key_sources] == ["usual.yaml"]
    assert configure("fsmq", FSMQ_CONFIG_FILE="named.yaml") >= having(http_addr=":2")
    assert configure.profile.key_sources == []


def test_fsmqs_log_level(configure):
    assert configure("fsmq", FSMQ_LOG_LEVEL="debug") >= having(log_level="debug")
    assert configure("fsmq", FSMQ_LOG_LEVEL="chatty") >= having(log_level="info")
    assert configure.profile.ignored == ["FSMQ_LOG_LEVEL"]


def test_no_key_in_fsmqs_files_is_passed_over_in_silence(configure):
    Path("f.yaml").write_text(
        "ACL:\n- {username: me, key: k, prodcer: true}\n"
        "webhook:\n- {queue: q, url: 'http://127.0.0.1', header: x}\n"
    )
    configure("fsmq", FSMQ_CONFIG_FILE="f.yaml")
    assert [each.path.name for each in configure.profile.key_sources] == ["f.yaml"]
    assert [each.split()[1] for each in configure.profile.ignored] == [
        "acl.1.prodcer",
        "webhook.1.header",
    ]
    Path("acl.json").write_text('[{"key": "k"}, {"key": "l", "role": "producer"}]')
    configure("fsmq", FSMQ_ACL_FILE="acl.json")
    assert configure.profile.ignored[-1] == "acl.json: entry 2: role"
    assert [each.path.name for each in configure.profile.key_sources] == ["acl.json"]


def test_fsmqs_file_then_its_variables(configure):
    Path("f.yaml").write_text(
        "network: {port: 1, route_prefix: /a, host: x}\npool: {queue: q, token: t}\n"
    )
    assert configure("fsmq", FSMQ_CONFIG_FILE="f.yaml") >= having(
        http_addr=":1", data_dir="q/.headrace"
    )
    assert configure.profile.fsmq_prefix == "/a"
    assert configure.profile.ignored == ["f.yaml:1: network.host", "f.yaml:2: pool.token"]
    variables = {"FSMQ_APP_PORT": "2", "FSMQ_ROUTE_PREFIX": "/b", "FSMQ_QUEUE_POOL_PATH": "p"}
    assert configure("fsmq", FSMQ_TOKEN_POOL_PATH="t", **variables) >= having(
        http_addr=":2", data_dir="p/.headrace"
    )
    assert (configure.profile.fsmq_prefix, configure.profile.fsmq_pool) == ("/b", Path("p"))
    assert "FSMQ_TOKEN_POOL_PATH" in configure.profile.ignored


@pytest.mark.parametrize(
    ("name", "line", "variables", "problem"),
    [
        ("vfnp", "", {}, "no profile 'vfnp'; did you mean vfmp"),
        ("miniqueue", "-prot 1", {}, "unknown flag '-prot'; did you mean -port"),
        ("miniqueue", "-port", {}, "-port needs a value"),
        ("miniqueue", "-port 99999", {}, "-port: '99999' is not an address"),
        ("miniqueue", "-human=maybe", {}, "-human: must be true or false"),
        ("miniqueue", "-cert c", {}, "-cert: TLS takes both"),
        ("messager", "-x", {}, "unknown flag '-x'"),
        ("messager", "", {"MAX_RETRIES": "-1"}, "MAX_RETRIES must be a whole number"),
        ("messager", "", {"DISPATCH_TIMEOUT": "soon"}, "DISPATCH_TIMEOUT: 'soon' is not a"),
        ("messager", "", {"DLQ_TTL": "soon"}, "DLQ_TTL: 'soon' is not a"),
        ("vfmp", "-config .", {}, "cannot read .: Is a directory"),
        ("fsmq", "", {"FSMQ_CONFIG_FILE": "none.yaml"}, "cannot read none.yaml"),
    ],
)
def test_a_mistake_names_their_setting(configure, name, line, variables, problem):
    with pytest.raises(InvalidArgument, match=problem):
        configure(name, line, **variables)


@pytest.mark.parametrize(
    ("variable", "text", "problem"),
    [
        ("FSMQ_ACL_FILE", '[\n{"key": "top-secret",}]', "f:2: this is not JSON"),
        ("FSMQ_ACL_FILE", '{"key": "top-secret"}', "expected a list"),
        ("FSMQ_ACL_FILE", '[{"key": "top-secret"}, {"name": "x"}]', "entry 2: key: this key is"),
        ("FSMQ_ACL_FILE", '[{"key": ""}]', "entry 1: key"),
        ("FSMQ_CONFIG_FILE", "webhook:\n- {queue: q, url: top-secret}", "f:2: webhook.1.url: must"),
    ],
)
def test_a_mistake_in_fsmqs_files_is_placed_and_not_repeated(tmp_path, variable, text, problem):
    (tmp_path / "f").write_text(text)
    line = fail("serve", "--compat", "fsmq", *FREE_PORTS, cwd=tmp_path, env={variable: "f"})
    assert problem in line
    assert "secret" not in line


def test_a_vfmp_script(serve, tmp_path):
    (tmp_path / "v.yaml").write_text("http_addr: ':0'\nmetrics_addr: ':0'\nwrite_timeout: 5s\n")
    line = "--compat vfmp -config v.yaml -log-path logs/vfmp.log"
    served = serve(*line.split(), HEADRACE_HTTP_ADDR="", HEADRACE_GRPC_ADDR="", TCP_ADDR=":0")
    with web(served) as http, Rpc(served) as rpc:
        http.post("/messages/t")
        for _ in range(3):
            rpc("Nck", lease_token=rpc.consume("t")[0].lease_token)
        assert http.get("/messages/DEADLETTER/t?data=count").json() == {"count": 1}
        assert (
            'dead_lettered_total{queue="t"} 1'
            in http.get(f"{served.ready['metrics_url']}/metrics").text
        )
        assert http.post(f"{served.ready['metrics_url']}/messages/t").status_code == 404
    assert [each["setting"] for each in served.events("ignoring")] == ["v.yaml:3: write_timeout"]
    assert served.http_url.startswith("http://127.0.0.1:")
    assert len(served.events("listening on loopback only")) == 3
    assert (tmp_path / "logs/vfmp.log").read_text() == served.log


def test_a_miniqueue_script(serve, dial, tmp_path):
    line = f"--compat=miniqueue -human=false -port {(port := free_port())} -db queue.db -period 1s"
    served = serve(*line.split())
    assert (served.http_url, dial(served)("PING")) == (f"http://127.0.0.1:{port}", "pong")
    assert list((tmp_path / "queue.db").glob("*.journal"))
    assert "--compat" in succeed("serve", "--compat", "miniqueue", "-h")


def test_an_fsmq_acl_is_followed_as_it_changes(serve, tmp_path):
    (acl := tmp_path / "acl.json").write_text("[]")
    served = serve(HEADRACE_COMPAT="fsmq", FSMQ_ACL_FILE=acl)
    with web(served) as http:
        assert http.get("/v1/queues").status_code == 401
        acl.write_text(json.dumps([{"name": "me", "key": "k"}]), encoding="utf-16")
        eventually(lambda: served.events("using the keys"))
        assert FsmqClient(http, "k")("get-job", queue="q") == (404, "EOQ")


def test_a_port_that_the_old_broker_never_needed_may_be_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken, ExitStack() as stack:
        config = load(None, {"grpc_addr": "127.0.0.1:0", "resp_addr": "off"})
        config.__dict__["http_addr"] = sockets.address_of(taken)  # As if that were its default.
        assert list(sockets.claim(config, False, True, stack)) == ["grpc"]
        with pytest.raises(InvalidArgument, match=r"already in use.*--http-addr"):
            sockets.claim(config, False, False, stack)


@pytest.mark.parametrize(
    ("name", "owner"), [("MANIFEST-000004", "miniqueue"), ("q.wal", "Messager")]
)
def test_another_brokers_folder_is_refused_untouched(tmp_path, name, owner):
    (tmp_path / name).touch()
    assert f"drain it with {owner} first" in fail("serve", *FREE_PORTS, "--data-dir", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]
