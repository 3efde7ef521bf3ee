"""Messager's service."""

import os
import signal
import time

import grpc
import pytest

from headrace.testing import Broker
from tests.clients import MessagerStream, Rpc
from tests.support import eventually


def test_a_message_arrives_whole_and_is_acked(rpc, client, queue):
    began_ns, headers = time.time_ns(), [{"key": "a", "value": "é"}]
    id = rpc("Publish", queue=queue, payload=b"hi", headers=headers).message_id
    message = (stream := rpc.subscribe(queue)).next()
    assert (message.id, message.queue, message.payload, message.retry_count) == (
        id,
        queue,
        b"hi",
        0,
    )
    assert [(each.key, each.value) for each in message.headers] == [("a", "é")]
    assert began_ns - 10**7 <= message.enqueue_time_unix <= time.time_ns()
    stream.settle(id)
    stream.finish()
    assert (list(stream.call), stream.call.code()) == ([], grpc.StatusCode.OK)
    assert client.stats(queue).acked == 1


@pytest.mark.parametrize(("asked", "got"), [(3, 3), (0, 1), (-5, 1), (2**31 - 1, 5)])
def test_prefetch(rpc, client, queue, asked, got):
    client.publish_many(queue, list("abcde"))
    rpc.subscribe(queue, asked).next()
    assert client.stats(queue).delivered == got


def test_nack_goes_to_the_back_at_once_and_then_to_the_dead_letters(rpc, client, queue):
    client.configure(queue, max_attempts=2, backoff=3600)
    client.publish_many(queue, ["a", "b"])
    stream, seen = rpc.subscribe(queue), []
    for _ in range(4):
        seen.append(message := stream.next())
        stream.settle(message.id, "NACK")
    assert [(m.payload, m.retry_count) for m in seen] == [
        (b"a", 0),
        (b"b", 0),
        (b"a", 1),
        (b"b", 1),
    ]
    eventually(lambda: client.stats(queue).dead == 2)
    assert client.settings(f"{queue}.dlq").ttl == 30 * 86_400


def test_a_dead_letter_keeps_its_retry_count(rpc, client, queue):
    client.configure(queue, max_attempts=4)
    id = client.publish(queue, "x")
    stream = rpc.subscribe(queue)
    for _ in range(4):
        stream.settle(stream.next().id, "NACK")
    dead = rpc.subscribe(f"{queue}.dlq")
    assert ((first := dead.next()).retry_count, first.attempt) == (3, 1)
    dead.settle(id, "NACK")
    assert dead.next().retry_count == 4


@pytest.mark.parametrize(("suffix", "attempts"), [("", "5"), (".dlq", "many"), (".dlq", "9" * 20)])
def test_a_publishers_own_header_is_no_retry_count(rpc, client, queue, suffix, attempts):
    client.publish(queue + suffix, "x", headers={"headrace-attempts": attempts})
    assert rpc.subscribe(queue + suffix).next().retry_count == 0


def test_a_stream_settles_only_what_it_holds(rpc, client, queue):
    held, waiting, _ = client.publish_many(queue, list("abc"))
    (owner := rpc.subscribe(queue)).next()
    other = rpc.subscribe(f"{queue}-other")
    for id in (held, waiting, "made-up"):
        other.settle(id)
    other.finish()
    assert list(other.call) == []
    assert (client.stats(queue).acked, client.stats(queue).leased) == (0, 1)
    owner.call.cancel()
    eventually(lambda: client.stats(queue).ready == 3)
    assert client.receive(queue)[0].id == held


def test_a_message_whose_lease_expired_comes_again_and_can_be_acked(rpc, client, queue):
    client.configure(queue, lease=0.05, max_attempts=0)
    id = client.publish(queue, "x")
    stream = rpc.subscribe(queue)
    assert [stream.next().retry_count for _ in range(3)] == [0, 1, 2]
    eventually(lambda: stream.settle(id) or client.stats(queue).acked)


@pytest.mark.parametrize("first", [{"ack": {"message_id": "x"}}, {}, {"subscribe": {}}, None])
def test_anything_but_a_subscribe_first_is_invalid(rpc, first):
    stream = MessagerStream(rpc)
    stream.finish() if first is None else stream.send(**first)
    assert stream.call.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_shutdown_refuses_publishes_waits_for_acks_and_ends_streams():
    with Broker(shutdown_timeout="1h") as broker, Rpc(broker) as rpc:
        id = rpc("Publish", queue="q").message_id
        (stream := rpc.subscribe("q")).next()
        os.kill(broker.pid, signal.SIGTERM)
        eventually(lambda: "draining" in broker.log)
        with pytest.raises(grpc.RpcError) as refusal:
            rpc("Publish", queue="q")
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
        assert ("headrace-code", "shutting_down") in refusal.value.trailing_metadata()
        stream.settle(id)
        assert (stream.call.code(), broker._process.wait(30)) == (grpc.StatusCode.UNAVAILABLE, 0)
        with broker.start().connect() as client:
            assert (client.stats("q").acked, client.stats("q").depth) == (1, 0)


def test_an_ack_takes_effect_while_others_are_held_and_when_the_stream_ends(client, rpc, queue):
    ids = client.publish_many(queue, ["x"] * 10)
    stream = rpc.subscribe(queue, prefetch=10)
    assert [stream.next().id for _ in ids] == ids
    stream.settle(ids[0])
    eventually(lambda: client.stats(queue).acked == 1)
    stream.settle(ids[1])
    stream.finish()
    assert list(stream.call) == []
    assert (client.stats(queue).acked, client.stats(queue).ready) == (2, 8)
