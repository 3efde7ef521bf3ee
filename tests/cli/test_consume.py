import json
import signal
import subprocess

import pytest

from tests.support import HEADRACE, run


def waiting(client, queue):
    return [(each.body, each.attempt) for each in client.browse(queue).messages]


def test_a_count_acks_so_many_and_leaves_the_rest_untouched(succeed, client, queue):
    client.publish_many(queue, [b"a", b"b", b"c"])
    assert succeed("consume", queue, "--count", 2, "--label", "me") == "[me] a\n[me] b\n"
    assert waiting(client, queue) == [(b"c", 1)]


def test_json_is_one_object_a_line_until_the_timeout(succeed, client, queue):
    ids = client.publish_many(queue, ["é\n", b"\xff"])
    out = succeed("consume", queue, "--json", "--timeout", "1s")
    text, binary = map(json.loads, out.splitlines())
    assert [text["id"], binary["id"]] == ids
    assert (text["body"], binary["body_base64"]) == ("é\n", "/w==")


def test_nacking_spends_attempts(succeed, client, queue):
    client.configure(queue, max_attempts=2, backoff=0)
    client.publish(queue, b"a")
    assert succeed("consume", queue, "--nack", "--count", 2) == "a\na\n"
    assert client.stats(queue).dead == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_gives_everything_back(broker, client, queue, spawn, number):
    client.publish_many(queue, [b"a", b"b"])
    command = [*HEADRACE, "consume", queue, "--delay", "1h", "--url", broker.url]
    consumer = spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert consumer.stdout.readline() == b"a\n"
    consumer.send_signal(number)
    assert (consumer.communicate(timeout=30), consumer.returncode) == ((b"", b""), 0)
    assert waiting(client, queue) == [(b"a", 1), (b"b", 1)]


def test_a_message_that_could_not_be_printed_is_not_acked(broker, client, queue, spawn):
    command = [*HEADRACE, "consume", queue, "--url", broker.url]
    consumer = spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    consumer.stdout.close()
    client.publish(queue, b"a")
    assert consumer.wait(30) != 0
    assert (consumer.stderr.read(), waiting(client, queue)) == (b"", [(b"a", 1)])


def test_a_delay_longer_than_the_lease_is_a_warning(broker, client, queue):
    client.configure(queue, lease=0.5, max_attempts=1)
    id = client.publish(queue, b"a")
    result = run("consume", queue, "--count", 1, "--delay", "2s", url=broker.url)
    assert (result.returncode, result.out, client.stats(queue).dead) == (0, "a\n", 1)
    assert result.err.startswith(f"warning: no longer leased to this client: {id}")
