"""What one protocol publishes, any other consumes, byte for byte."""

import base64
import itertools
from contextlib import closing
from types import SimpleNamespace

import pytest
import redis

from headrace.testing import Broker
from tests.clients import ChunkedDuplex, FsmqClient, H2Duplex, Rpc, http_socket, web
from tests.support import port_of, succeed

BINARY = bytes(range(256)) + b'\r\n%00+&="\\ \xc3\x28'


@pytest.fixture(scope="module")
def by(tmp_path_factory):
    keys = tmp_path_factory.mktemp("across") / "keys.yaml"
    key = succeed("keys", "add", "fsmq", "--admin", "*", "--keys-file", keys).strip()
    succeed("keys", "anonymous", "--admin", "*", "--keys-file", keys)
    with (
        Broker(keys_file=keys) as broker,
        broker.connect() as sdk,
        web(broker) as http,
        Rpc(broker) as rpc,
    ):
        yield SimpleNamespace(
            broker=broker, sdk=sdk, http=http, rpc=rpc, fsmq=FsmqClient(http, key)
        )


def over_redis(by, *command):
    with closing(redis.Redis("127.0.0.1", port_of(by.broker), socket_timeout=30)) as client:
        return client.execute_command(*command)


def from_rest(by, queue):
    [message] = by.http.post(f"/v1/queues/{queue}/receive").json()["messages"]
    if "body" in message:
        return message["body"].encode()
    return base64.b64decode(message["body_base64"])


def from_miniqueue(by, queue, kind):
    with closing(kind(http_socket(by.broker), f"/subscribe/{queue}")) as stream:
        return base64.b64decode(stream.say("INIT").get("msg", ""))


def from_fsmq(by, queue):
    reply = by.fsmq.post("get-job-payload", queue=queue, job=by.fsmq("get-job", queue=queue)[1])
    return reply.raise_for_status().content


def as_batch(body):
    return {"messages": [{"body_base64": base64.b64encode(body).decode()}]}


PUBLISHERS = {
    "sdk": lambda by, q, body: by.sdk.publish(q, body),
    "redis": lambda by, q, body: over_redis(by, "PUBLISH", q, body),
    "rest": lambda by, q, body: by.http.post(f"/v1/queues/{q}/messages", content=body),
    "rest batch": lambda by, q, body: by.http.post(f"/v1/queues/{q}/batch", json=as_batch(body)),
    "vfmp": lambda by, q, body: by.http.post(f"/messages/{q}", content=body),
    "miniqueue": lambda by, q, body: by.http.post(f"/publish/{q}", content=body),
    "fsmq": lambda by, q, body: by.fsmq("put-job", queue=q, payload=body),
    "messager": lambda by, q, body: by.rpc("Publish", queue=q, payload=body),
}
CONSUMERS = {
    "sdk": lambda by, q: by.sdk.receive(q)[0].body,
    "redis": lambda by, q: over_redis(by, "SUBSCRIBE", q),
    "rest": from_rest,
    "vfmp": lambda by, q: by.rpc.consume(q)[0].body,
    "vfmp peek": lambda by, q: base64.b64decode(
        by.http.get(f"/messages/{q}?data=peek").json()["data"]
    ),
    "miniqueue 1.1": lambda by, q: from_miniqueue(by, q, ChunkedDuplex),
    "miniqueue 2": lambda by, q: from_miniqueue(by, q, H2Duplex),
    "fsmq": from_fsmq,
    "messager": lambda by, q: by.rpc.subscribe(q).next().payload,
}


@pytest.mark.parametrize(("publisher", "consumer"), list(itertools.product(PUBLISHERS, CONSUMERS)))
def test_binary_and_empty_bodies(by, queue, publisher, consumer):
    for body in [BINARY] if publisher == "fsmq" else [BINARY, b""]:  # FSMQ puts no empty job.
        PUBLISHERS[publisher](by, name := f"{queue}-{len(body)}", body)
        assert by.sdk.stats(name).ready == 1
        assert CONSUMERS[consumer](by, name) == body
