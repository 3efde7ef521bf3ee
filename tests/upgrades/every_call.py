"""Requests that make a broker forward every kind of call, with checks of what comes back."""

import hashlib
from contextlib import ExitStack, closing

import yaml

from tests.clients import FsmqClient, Rpc, web
from tests.raw import Raw
from tests.support import eventually

KEY = "root"


def write_keys(path, **grants):
    key = {"sha256": hashlib.sha256(KEY.encode()).hexdigest(), **(grants or {"admin": ["*"]})}
    path.write_text(yaml.dump({"keys": {KEY: key}}))
    return path


def make(broker, queue, other, stop):
    """Another broker must own both queues, on different shards, and shard 0."""
    with ExitStack() as stack:

        def connect():
            stack.enter_context(closing((say := Raw(broker)).socket))
            assert say(f"HELLO 3 AUTH default {KEY}")["proto"] == 3
            return say

        say, http = connect(), stack.enter_context(web(broker, KEY))
        _publish_and_settle(say, queue)
        _handle_dead_letters(say, http, queue)
        _inspect(say, http, queue)
        _consume_by_id(FsmqClient(http, KEY), queue)
        _subscribe(say, connect, http, queue)
        with Rpc(broker, KEY) as rpc:
            _unsubscribe_as_messager(say, rpc, queue)
        _read_in_bulk(say, connect(), queue)
        _fan_out(say, queue, other)
        _stage(say, queue, other)
        _administer(say, queue, other)
        assert say(f"HR.SUBSCRIBE {queue}") == "OK"
        stop(broker)


def _publish_and_settle(say, queue):
    options = "KEY k PRIORITY 3 TTL 1h DEDUP_ID d HEADER h v"
    id = say(f"HR.PUBLISH {queue} x {options}")
    assert say(f"HR.PUBLISH {queue} again {options}") == id
    [message] = say(f"HR.RECEIVE {queue} WAIT 5s LEASE 1m")
    fields = [message[name] for name in ("id", "body", "key", "priority", "headers")]
    assert fields == [id, "x", "k", 3, {"h": "v"}]
    assert say(f"HR.EXTEND {message['receipt']} LEASE 2m") == "OK"
    assert say(f"HR.NACK {message['receipt']} ERROR boom DELAY 0 BACK") == "OK"
    [message] = say(f"HR.TAKE {queue} {id} LEASE 1m")
    assert message["attempt"] == 2
    assert say(f"HR.RELEASE {message['receipt']} DELAY 0") == "OK"
    [message] = say(f"HR.RECEIVE {queue}")
    assert say(f"HR.ACK {message['receipt']}") == "OK"
    assert say(f"HR.ACK {message['receipt']}").startswith("-LEASE_LOST")


def _handle_dead_letters(say, http, queue):
    ids = say(f"HR.PUBLISH_MANY {queue} 3 a b c")
    receipts = [each["receipt"] for each in say(f"HR.RECEIVE {queue} MAX 3")]
    assert say("HR.REJECT", *receipts, "REASON", "bad") == "OK"
    assert ids[0] in http.get(f"/v1/queues/{queue}/dead-letters").text
    assert say(f"HR.REDRIVE {queue} IDS {ids[0]}") == 1
    assert say(f"HR.REPAIR {queue} 1 {ids[1]} 1 mended KEY k") == 1
    http.post(f"/v1/queues/{queue}.dlq/discard", json={"ids": ids[2:]}).raise_for_status()
    assert [each["body"] for each in say(f"HR.BROWSE {queue}")[1]] == ["a", "mended"]
    assert say(f"HR.PEEK {queue} {ids[1]}")[0]["body"] == "mended"


def _inspect(say, http, queue):
    assert say(f"HR.STATS {queue}")["ready"] == 2
    assert "boom" in str(say(f"HR.STATUS {queue}"))
    assert [each["name"] for each in say("HR.QUEUES")] == [queue, f"{queue}.dlq"]
    assert queue in say("TOPICS")
    assert queue in http.get("/v1/overview").text
    assert http.get("/v1/broker").json()["live_bytes"] > 0
    assert say(f"HR.PURGE {queue}") == 2


def _consume_by_id(fsmq, queue):
    for _ in range(4):  # Each request has a token on a random shard, and some must be forwarded.
        _, id = fsmq("put-job", queue=queue, payload="x")
        assert fsmq("get-job", queue=queue) == (200, id)
        for action in ("lock-job", "unlock-job", "lock-job", "ack-job"):
            assert fsmq(action, queue=queue, job=id) == (200, "OK\n")


def _subscribe(say, connect, http, queue):
    subscriber, miniqueue = connect(), connect()
    assert subscriber(f"HR.SUBSCRIBE {queue} PREFETCH 1") == "OK"
    say(f"PUBLISH {queue} pushed")
    assert subscriber.read()[2][0]["body"] == "pushed"
    [consumer] = say(f"HR.CONSUMERS {queue}")
    http.delete(f"/v1/queues/{queue}/consumers/{consumer['id']}").raise_for_status()
    subscriber.read_to_end()
    assert say(f"HR.CONSUMERS {queue}") == []
    assert miniqueue(f"SUBSCRIBE {queue}") == "pushed"
    miniqueue.socket.close()
    eventually(lambda: say(f"HR.STATS {queue}")["ready"])


def _unsubscribe_as_messager(say, rpc, queue):
    stream = rpc.subscribe(queue)
    assert stream.next().payload == b"pushed"
    stream.send(unsubscribe={})
    stream.finish()
    eventually(lambda: say(f"HR.STATS {queue}")["ready"])


def _read_in_bulk(say, reader, queue):
    view = say(f"HR.OPEN_LOOK {queue}")
    assert say(f"HR.READ_LOOK {view['token']} 0 9")[0]["body"] == "pushed"
    assert say(f"HR.CLOSE_LOOK {view['token']}") == "OK"
    opened = reader(f"HR.CLAIM {queue} lake 0 0 instance MAX 9")
    claim = f"{queue} lake {opened['epoch']} {opened['number']}"
    [message] = say(f"HR.READ_CLAIM {claim} 0 9")
    assert say(f"HR.REJECT_CLAIMED {claim} {message['id']} bad") == "OK"
    assert [each["name"] for each in say("HR.READERS")] == ["lake"]
    reader.socket.close()
    eventually(lambda: say(f"HR.RELEASE_READER {queue} lake ACK") == 1)


def _fan_out(say, queue, other):
    assert say(f"HR.CONFIGURE {queue} copy_to {other}")["copy_to"] == [other]
    id = say(f"HR.PUBLISH {queue} copied DEDUP_ID c")
    assert say(f"HR.PUBLISH_MANY {queue} 2 copied fresh FOR 0 DEDUP_ID c")[0] == id
    assert say(f"HR.BIND {queue} news.#") == "OK"
    assert list(say("HR.PUBLISH_TOPIC news.today routed")) == [queue]
    assert say(f"HR.UNBIND {queue} news.#") == 1
    assert [say(f"HR.PURGE {each}") for each in (queue, other)] == [3, 3]


def _stage(say, queue, other):
    for token in ("job:kept", "job:failed"):
        assert say(f"HR.STAGE {token} {queue} 1 staged KEY k") == "OK"
    assert say("HR.COMMIT_STAGES 1 job:kept WRITER job 1") == 1
    assert say("HR.ABORT_STAGES job:") == 1
    assert [say(f"HR.STATS {each}")["ready"] for each in (queue, other)] == [1, 1]


def _administer(say, queue, other):
    assert say(f"HR.PAUSE {other}") == "OK"
    assert say(f"HR.RECEIVE {other}") == []
    assert say("HR.COMPACT")["after_bytes"] > 0
    assert [say(f"HR.DELETE {each}") for each in (queue, other)] == [1, 1]
