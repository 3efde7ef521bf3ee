"""grpc-go, through grpcurl, which learns every message by reflection."""

import json
import os
import subprocess
from base64 import b64decode, b64encode

import pytest

from tests.network.support import MIB, certificates, has_tls, program, published
from tests.support import eventually

pytestmark = pytest.mark.slow


def command(broker, *arguments, flags=()):
    security = ["-cacert", certificates().ca] if has_tls(broker) else ["-plaintext"]
    return [program("grpcurl"), *security, *flags, broker.grpc_addr, *arguments]


def call(broker, method, request, *flags):
    line = command(broker, method, flags=["-d", "@", *flags])
    return subprocess.run(
        line, input=json.dumps(request), capture_output=True, text=True, timeout=60
    )


def test_the_services_are_listed_and_described(broker):
    listed = subprocess.check_output(command(broker, "list"), text=True, timeout=60).split()
    assert {"broker.Broker", "grpc.reflection.v1.ServerReflection"} <= set(listed)
    described = subprocess.check_output(command(broker, "describe"), text=True, timeout=60)
    assert (
        "rpc Consume ( .vfmp.v1.ConsumeRequest ) returns ( stream .vfmp.v1.Message )" in described
    )


def test_health(broker):
    checked = call(broker, "grpc.health.v1.Health/Check", {})
    watched = call(broker, "grpc.health.v1.Health/Watch", {}, "-max-time", "1")
    assert json.loads(checked.stdout) == json.loads(watched.stdout) == {"status": "SERVING"}
    assert "DeadlineExceeded" in watched.stderr


def test_a_large_message_goes_both_ways(broker, queue):
    request = {"queue": queue, "payload": b64encode(body := os.urandom(12 * MIB)).decode()}
    assert "message" in call(broker, "broker.Broker/Publish", request).stdout
    request, flags = {"topic": queue, "max_messages": 9}, ["-max-msg-sz", str(16 * MIB)]
    consumed = call(broker, "vfmp.v1.MessageService/Consume", request, *flags)
    assert b64decode(json.loads(consumed.stdout)["body"]) == body


def test_an_error_is_shown(broker, client):
    refused = call(broker, "broker.Broker/Publish", {"queue": "x" * 300})
    assert "Code: InvalidArgument" in refused.stderr
    assert "200 bytes" in refused.stderr


def test_a_subscriber_that_is_killed_gives_its_message_back(broker, client, queue, spawn):
    client.publish(queue, b"a")
    line = command(broker, "broker.Broker/Subscribe", flags=["-d", "@"])
    process = spawn(line, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    with process.stdin as requests:
        requests.write(json.dumps({"subscribe": {"queue": queue}}).encode())
        requests.flush()
        eventually(lambda: client.stats(queue).leased)
        process.kill()
        assert eventually(lambda: published(client, queue)) == [b"a"]
