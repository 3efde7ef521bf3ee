"""curl, in each way that it can reach the HTTP port."""

import json
import subprocess

import pytest

from tests.network.support import MIB, certificates, has_tls, messages_of, program, published

pytestmark = pytest.mark.slow

LARGE = bytes(range(256)) * (12 * MIB // 256)


def curl(broker, *arguments, body=None):
    """What it prints, and its account of the exchange."""
    flags = ["--disable", "--noproxy", "*", "--silent", "--verbose", "--max-time", "20"]
    flags += ["--cacert", certificates().ca] if has_tls(broker) else []
    flags += [] if body is None else ["--data-binary", "@-"]
    flags += ["--write-out", r"\n%{http_code} %{http_version} %{num_connects}\n"]
    result = subprocess.run([program("curl"), *flags, *arguments], input=body, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode().splitlines(), result.stderr.decode()


@pytest.mark.parametrize("body", [b"", b"small", LARGE], ids=["empty", "small", "large"])
@pytest.mark.parametrize("framing", ["length", "chunks"])
@pytest.mark.parametrize(
    ("flag", "in_clear", "with_tls"),
    [("--http1.1", "1.1", "1.1"), ("--http2", "1.1", "2"), ("--http2-prior-knowledge", "2", "2")],
)
def test_a_publish(broker, client, queue, flag, in_clear, with_tls, framing, body):
    """In clear, `--http2` asks for an upgrade, which the broker passes over."""
    more = ["--header", "transfer-encoding: chunked"] if framing == "chunks" else []
    if has_tls(broker) and flag == "--http2-prior-knowledge":
        more += ["--http2"]  # Or curl before 8.10 would not offer it by ALPN.
    (_, outcome), _ = curl(broker, flag, *more, broker.http_url + messages_of(queue), body=body)
    assert outcome == f"201 {with_tls if has_tls(broker) else in_clear} 1"
    assert published(client, queue) == [body]


def http2(broker):
    return "--http2" if has_tls(broker) else "--http2-prior-knowledge"


@pytest.mark.parametrize("version", [1, 2])
def test_a_large_download(broker, client, queue, version):
    client.publish(queue, body := "0123456789abcdef" * (12 * MIB // 16))
    flag = "--http1.1" if version == 1 else http2(broker)
    (reply, _), _ = curl(broker, flag, "-XPOST", f"{broker.http_url}/v1/queues/{queue}/receive")
    assert [each["body"] for each in json.loads(reply)["messages"]] == [body]


def test_curl_is_told_to_continue(broker, client, queue):
    flags = ["--http1.1", "--header", "expect: 100-continue", "--expect100-timeout", "60"]
    _, account = curl(broker, *flags, broker.http_url + messages_of(queue), body=b"x")
    assert "< HTTP/1.1 100" in account
    assert published(client, queue) == [b"x"]


@pytest.mark.parametrize("flags", [[], ["-Hexpect:"], ["-Htransfer-encoding: chunked"]], ids=str)
@pytest.mark.parametrize("version", [1, 2])
def test_a_refusal_reaches_curl_while_it_uploads(broker, queue, version, flags):
    flag = "--http1.1" if version == 1 else http2(broker)
    url = broker.http_url + messages_of(queue)
    (reply, outcome), _ = curl(broker, flag, *flags, url, body=bytes(20 * MIB))
    assert (outcome[:3], json.loads(reply)["error"]["code"]) == ("413", "too_large")


@pytest.mark.parametrize("flag", ["--http1.1", "--http2"])
def test_a_connection_is_used_again(broker, client, queue, flag):
    lines, _ = curl(broker, flag, *[broker.http_url + messages_of(queue)] * 3, body=b"x")
    assert [line.split()[::2] for line in lines[1::2]] == [["201", "1"], ["201", "0"], ["201", "0"]]
    assert published(client, queue) == [b"x"] * 3


@pytest.mark.parametrize("flags", [["--no-alpn"], ["--tls-max", "1.2"], ["--tlsv1.3"]], ids=str)
def test_other_handshakes(broker_with_tls, flags):
    (_, outcome), _ = curl(broker_with_tls, *flags, f"{broker_with_tls.http_url}/healthz")
    assert outcome == ("200 1.1 1" if flags == ["--no-alpn"] else "200 2 1")
