"""The routes and the command that an operator uses."""

import json
from contextlib import suppress

import grpc
import pytest

from tests.clients import web
from tests.support import adds_up, eventually, fail, succeed


def test_the_overview_adds_up_sorts_filters_and_pages(own_broker):
    with own_broker.connect() as client, web(own_broker) as http:
        for name, depth in [("old", 1), ("Deep", 9), ("dying", 5), ("gone", 1)]:
            client.publish_many(name, ["x"] * depth)
        client.reject(client.receive("dying", 3))
        client.reject(client.receive("gone"))
        client.delete("gone")
        client.receive("Deep", 2)

        def names(**query):
            found = http.get("/v1/overview", params=query).raise_for_status().json()
            return [each["name"] for each in found["queues"]], found["matching"]

        totals = http.get("/v1/overview?match=nothing").json()["totals"]
        counts = [totals[each] for each in ("queues", "ready", "leased", "dead", "published")]
        assert counts == [4, 10, 2, 4, 15]
        assert names() == (["Deep", "dying", "gone.dlq", "old"], 4)
        assert names(sort="dead", limit=2) == (["dying", "gone.dlq"], 4)
        assert names(sort="oldest", limit=1) == (["old"], 4)
        assert names(sort="name", skip=3) == (["old"], 4)
        assert names(match="DEE") == (["Deep"], 1)


def test_dead_letters_are_grouped_in_pages_and_can_be_discarded(client, http, queue):
    client.configure(queue, max_attempts=1)
    ids = client.publish_many(queue, ["x"] * 5)
    messages = client.receive(queue, 5)
    for number, message in enumerate(messages[:3], 1000):
        message.nack(f"no order {number}")
    client.reject(messages[3:], "bad schema")
    direct = client.publish(f"{queue}.dlq", "x")

    at = f"/v1/queues/{queue}"
    first = http.get(f"{at}/dead-letters?limit=4").json()
    assert first["groups"] == [
        {"reason": "max_attempts", "error": "no order …", "ids": ids[:3]},
        {"reason": "bad schema", "error": "", "ids": ids[3:4]},
    ]
    rest = http.get(f"{at}.dlq/dead-letters", params={"cursor": first["cursor"]}).json()
    assert ([each["ids"] for each in rest["groups"]], rest["cursor"]) == ([ids[4:], [direct]], None)

    assert http.post(f"{at}.dlq/discard", json={"ids": [ids[0], "gone"]}).status_code == 404
    assert http.post(f"{at}.dlq/discard", json={"ids": [*ids[:2], ids[0]]}).json() == {"count": 2}
    stats = client.stats(f"{queue}.dlq")
    assert (stats.ready, stats.purged, adds_up(stats)) == (4, 2, True)


@pytest.mark.parametrize("protocol", ["resp", "grpc"])
def test_a_disconnected_consumer_gives_back_its_messages_for_free(
    protocol, client, http, rpc, say, queue
):
    client.configure(queue, max_attempts=1)
    client.publish(queue, "x")
    stream = rpc.subscribe(queue) if protocol == "grpc" else say(f"HR.SUBSCRIBE {queue}")
    eventually(lambda: client.stats(queue).leased)
    at = f"/v1/queues/{queue}/consumers"
    [consumer] = http.get(at).json()["consumers"]
    assert (consumer["in_flight"], consumer["delivered"]) == (1, 1)

    assert http.delete(f"{at}/{consumer['id']}").status_code == 204
    assert http.delete(f"{at}/{consumer['id']}").status_code == 404
    assert [each.attempt for each in client.receive(queue)] == [1]
    if protocol == "grpc":
        with pytest.raises(grpc.RpcError, match="an operator disconnected"):
            list(stream.call)
    else:
        with suppress(ConnectionError):
            say.read_to_end()


@pytest.mark.slow
def test_errors_and_other_queues_consumers_take_their_own_grants(serve, dial, tmp_path):
    grants = {"root": ["--admin", "*"], "owner": ["--admin", "q"], "shop": ["--publish", "q"]}
    keys = {k: succeed("keys", "add", k, *v, cwd=tmp_path).strip() for k, v in grants.items()}
    broker = serve()
    with broker.connect(keys["root"]) as client:
        client.publish("q", "x")
        client.nack(client.receive("q"), "card 4242 was declined", 3600)
    (say := dial(broker))(f"AUTH {keys['root']}")
    assert [say("HR.SUBSCRIBE q"), say("HR.SUBSCRIBE other")] == ["OK", "OK"]

    with web(broker, keys["shop"]) as shop, web(broker, keys["owner"]) as owner:
        assert "declined" not in shop.get("/v1/queues/q/status").raise_for_status().text
        assert "declined" in owner.get("/v1/queues/q/status").text
        [consumer] = owner.get("/v1/queues/q/consumers").json()["consumers"]
        refusal = owner.delete(f"/v1/queues/q/consumers/{consumer['id']}")
        assert "may not administer 'other'" in refusal.text
        caller = owner.get("/v1/broker").json()
        assert (caller["key"], caller["admin"]) == ("owner", False)


def test_the_status_command(broker, client, queue):
    client.publish_many(queue, ["x"] * 3)
    client.nack(client.receive(queue), "the bank\x1b[2J is down", 3600)
    client.pause(queue)
    lines = succeed("status", queue, url=broker.url).splitlines()
    assert lines[0].startswith(f"{queue}: 2 ready, 0 leased, 1 delayed, 0 claimed, 0 dead; the old")
    assert lines[2].startswith("- The queue is paused")
    assert lines[-1].endswith(r"ago  the bank\x1b[2J is down")
    found = json.loads(succeed("status", queue, "--json", url=broker.url))
    assert [each["code"] for each in found["causes"]] == ["paused", "retries"]
    assert (found["drain"], set(found["errors"][0])) == (None, {"text", "count", "age"})
    assert "there is no queue 'typo'" in fail("status", "typo", url=broker.url)
