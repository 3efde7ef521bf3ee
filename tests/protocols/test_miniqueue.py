"""miniqueue's routes, on both versions of HTTP, and its Redis protocol."""

import base64
import json
import subprocess

import pytest
import redis

from tests.clients import ChunkedDuplex, H2Duplex, http_socket
from tests.support import bodies, eventually, port_of, require


@pytest.fixture(params=[ChunkedDuplex, H2Duplex])
def subscribe(request, broker, queue):
    streams = []

    def start(to=broker):
        streams.append(request.param(http_socket(to), f"/subscribe/{queue}"))
        assert streams[-1].status == 200
        return streams[-1]

    yield start
    for each in streams:
        each.close()


@pytest.fixture
def abc(client, queue):
    client.publish_many(queue, list("abc"))


def msg(text, **more):
    return {"msg": base64.b64encode(text.encode()).decode(), **more}


def test_publish_and_delete(http, client, queue):
    for topic in (queue, f"{queue}-longer"):
        reply = http.post(f"/publish/{topic}", content="x")
        assert (reply.status_code, reply.content) == (201, b"")
    for _ in ("known", "unknown"):
        reply = http.delete(f"/{queue}")
        assert (reply.status_code, reply.content) == (200, b"")
    assert (client.stats(queue).exists, client.stats(f"{queue}-longer").ready) == (False, 1)
    assert "1 to 200 bytes" in http.post("/publish/").json()["error"]


def test_each_command_is_answered_by_the_next_message(subscribe, abc, client, queue):
    client.configure(queue, max_attempts=1, lease=0.001)
    stream = subscribe()
    said = [stream.say(each) for each in ("INIT", "NACK", "BACK", "ACK", "INIT", "ACK")]
    assert said == [msg(each) for each in "aabcca"]
    stream.send(b'"ACK"')
    eventually(lambda: client.stats(queue).acked == 3)
    client.publish(queue, b"")
    assert stream.read() == {}
    assert (client.stats(queue).dead, client.stats(queue).retried) == (0, 0)


def test_dack_returns_it_to_the_front_later(subscribe, abc, client, queue):
    stream = subscribe()
    assert [stream.say("INIT"), stream.say("DACK 1")] == [msg("a"), msg("b")]
    eventually(lambda: client.stats(queue).delayed == 0)
    assert stream.say("ACK") == msg("a", dackCount=1)


def test_the_dack_count_outlasts_a_restart(subscribe, own_broker, queue):
    with own_broker.connect() as client:
        client.publish(queue, "a")
    stream = subscribe(own_broker)
    assert [stream.say("INIT"), stream.say("DACK 0")] == [msg("a"), msg("a", dackCount=1)]
    own_broker.kill()
    assert subscribe(own_broker.start()).say("INIT") == msg("a", dackCount=1)


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_commands_may_be_split_anywhere_or_come_at_once(subscribe, abc, client, queue, size):
    stream, body = subscribe(), b'"INIT""\\u0041CK" \r\n\t"ACK"\n'
    for start in range(0, len(body), size):
        stream.send(body[start : start + size])
    stream.finish()
    assert list(iter(stream.read, None)) == [msg(each) for each in "abc"]
    assert [(m.body, m.attempt) for m in client.receive(queue, 9)] == [(b"c", 1)]


def test_an_ack_before_init_gives_the_first_message(subscribe, abc, client, queue):
    assert (stream := subscribe()).say("ACK") == msg("a")
    assert client.stats(queue).acked == 0
    assert stream.say("ACK") == msg("b")


def test_a_delay_may_have_a_sign_and_further_words_are_passed_over(subscribe, abc):
    stream = subscribe()
    said = [stream.say(each) for each in ("INIT now", "DACK -1", "DACK +3600 s", "ACK 7")]
    assert said == [msg("a"), msg("a", dackCount=1), msg("b"), msg("c")]


def test_a_subscriber_outlasts_the_deletion_of_its_topic(subscribe, abc, http, queue):
    (stream := subscribe()).say("INIT")
    http.delete(f"/{queue}")
    stream.send(b'"ACK"')
    http.post(f"/publish/{queue}", content="d")
    assert stream.read() == msg("d")


def test_an_unknown_command_leaves_the_stream_open(subscribe, abc):
    stream = subscribe()
    assert "send INIT first" in stream.say("NACK")["error"]
    assert stream.say("INIT") == msg("a")
    for other in ("ack", 'say "ACK"', "", "DACKS"):
        assert stream.say(other) == {"error": "unrecognised command received"}
    assert stream.say("ACK") == msg("b")


@pytest.mark.parametrize(
    ("sent", "error"),
    [
        (b"ACK", "error decoding command"),
        (b'{"a": 1}', "error decoding command"),
        (b'"\xff"', "error decoding command"),
        (b'"' + b"x" * 5000, "error decoding command"),
        (b'"DACK oops"', "invalid DACK duration argument at position [1]"),
        (b'"DACK 1.5"', "invalid DACK duration argument at position [1]"),
        (b'"DACK "', "invalid DACK duration argument at position [1]"),
        (b'"DACK 99999999999"', "invalid DACK duration argument at position [1]"),
        (b'"DACK"', "too few arguments provided to DACK"),
    ],
    ids=lambda each: each[:12],
)
def test_a_bad_command_ends_the_stream(subscribe, abc, client, queue, sent, error):
    (stream := subscribe()).say("INIT")
    stream.send(sent)
    assert (stream.read(), stream.read()) == ({"error": error}, None)
    assert bodies(client.receive(queue, 9)) == [b"a", b"b", b"c"]


def test_a_client_that_goes_gives_its_message_back_but_its_last_ack_counts(
    subscribe, abc, client, queue
):
    (stream := subscribe()).say("INIT")
    stream.send(b'"ACK"')
    stream.close()
    eventually(lambda: not client.stats(queue).consumers)
    assert [(m.body, m.attempt) for m in client.receive(queue, 9)] == [(b"b", 1), (b"c", 1)]


def test_a_client_that_goes_while_it_waits_is_forgotten(subscribe, client, queue):
    (stream := subscribe()).send(b'"INIT"')
    eventually(lambda: client.consumers(queue))
    getattr(stream, "reset", stream.close)()
    eventually(lambda: not client.consumers(queue))


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--http1.1", "--http2-prior-knowledge"])
def test_curl(broker, abc, queue, flag):
    require("curl")
    command = ["curl", "-sN", "--noproxy", "*", flag, "-d", '"INIT" "ACK"']
    said = subprocess.check_output([*command, f"{broker.http_url}/subscribe/{queue}"], timeout=30)
    assert list(map(json.loads, said.splitlines())) == [msg("a"), msg("b")]


@pytest.mark.parametrize("protocol", [2, 3])
def test_the_redis_protocol(broker, client, queue, protocol):
    connection = redis.Connection(port=port_of(broker), host="127.0.0.1", protocol=protocol)

    def say(line, replies=1):
        connection.send_command(*line.split())
        return [connection.read_response() for _ in range(replies)]

    assert [say(f"publish {queue} {body}") for body in "abc"] == [[b"OK"]] * 3
    assert say(f"subscribe {queue}") == [b"a"]
    said = [say(each, 2) for each in ("nack", "Back", "DACK 3600", "dack")]
    assert said == [[b"OK", body] for body in (b"a", b"b", b"c", b"a")]
    assert say("ACK", 2) == [b"OK", b"c"]  # After its one second.
    connection.disconnect()
    eventually(lambda: client.stats(queue).ready == 1)
    assert [(m.body, m.attempt, m.deferrals) for m in client.receive(queue)] == [(b"c", 1, 1)]


def test_topics_ping_and_info(own_broker, dial):
    say = dial(own_broker)
    assert say("TOPICS") == "[]"
    assert [say("PUBLISH b x"), say("PUBLISH a x"), say("topics")] == ["OK", "OK", "[a b]"]
    assert (say("PING"), "\r\nredis_version:" in say("INFO")) == ("PONG", True)
    assert "SUBSCRIBE first" in say("ACK")
