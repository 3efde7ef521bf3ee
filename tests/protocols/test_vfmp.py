"""VFMP's routes and service."""

import time
import uuid
from importlib.metadata import version

import pytest

from tests.support import bodies, eventually

UUID = "0190a6b2-1c3d-4e5f-8a9b-0c1d2e3f4a5b"


def count(http, topic):
    return http.get(f"/messages/{topic}?data=count").json()


def test_publish_count_and_peek(http, queue):
    topic = f"{queue}/with/slashes"
    assert count(http, topic) == {"count": 0}
    assert http.get(f"/messages/{topic}?data=peek").status_code == 404
    reply = http.post(f"/messages/{topic}", content="hi", headers={"X-Correlation-ID": UUID})
    assert (reply.status_code, reply.content, count(http, topic)) == (200, b"", {"count": 1})
    assert http.get(f"/messages/{topic}?data=peek").json() == {
        "topic": topic,
        "correlationID": UUID,
        "data": "aGk=",
        "leaseId": "",
        "sendCount": 0,
    }


@pytest.mark.parametrize(
    "spelled", [UUID.upper(), f"urn:uuid:{UUID}", f"{{{UUID}}}", UUID.replace("-", "")]
)
def test_a_correlation_id_in_any_spelling(http, rpc, queue, spelled):
    http.post(f"/messages/{queue}", headers={"X-Correlation-ID": spelled})
    assert rpc.consume(queue)[0].correlation_id == UUID


def test_bad_requests_are_400(http, queue):
    assert http.post(f"/messages/{queue}", headers={"X-Correlation-ID": "7"}).status_code == 400
    assert http.post("/messages/").status_code == 400
    assert http.get(f"/messages/{queue}").status_code == 400
    assert http.get(f"/messages/{queue}?data=all").status_code == 400
    assert count(http, queue) == {"count": 0}


def test_control_routes(http):
    health = http.get("/control/healthcheck")
    assert (health.status_code, health.content) == (200, b"")
    assert http.get("/control/version").text == version("headrace")


def test_control_routes_take_head_and_post_and_a_count_takes_head(http, queue):
    for path in ("/control/healthcheck", "/control/version"):
        assert [http.request(each, path).status_code for each in ("HEAD", "POST")] == [200, 200]
    assert http.head(f"/messages/{queue}?data=count").status_code == 200


def test_a_go_client_may_leave_the_host_out_of_its_url(http, queue):
    reply = http.post(f"/messages/{queue}", content="x", headers={"host": ":8081"})
    assert (reply.status_code, count(http, queue)) == (200, {"count": 1})


def test_every_message_has_a_stable_uuid_of_its_own(http, rpc, client, queue):
    made = http.post(f"/messages/{queue}").headers["X-Correlation-ID"]
    client.publish(queue, "x", headers={"correlation-id": "not a UUID"})
    first = rpc.consume(queue)
    for message in first:
        rpc("Dlq", lease_token=message.lease_token)
    ids = [message.correlation_id for message in first]
    assert [message.correlation_id for message in rpc.consume(f"DEADLETTER/{queue}")] == ids
    assert uuid.UUID(made) == uuid.UUID(ids[0]) != uuid.UUID(ids[1])


def test_consume_ends_at_the_count_or_when_none_is_ready(rpc, client, queue):
    sent = [b"%d" % number for number in range(600)]
    began = time.time()
    client.publish_many(queue, sent)
    assert rpc.consume(queue, 0) == []
    first, rest = rpc.consume(queue, 300), rpc.consume(queue, 2**31 - 1)
    assert (bodies(first), bodies(rest), rpc.consume(queue)) == (sent[:300], sent[300:], [])
    assert client.stats(queue).leased == 600
    assert (first[0].topic, first[0].delivery_count) == (queue, 1)
    assert began - 0.01 <= first[0].created_at.ToMilliseconds() / 1000 <= time.time()
    assert began - 0.01 <= first[0].lease_expires_at.ToMilliseconds() / 1000 - 30 <= time.time()


def test_a_cancelled_consume_gives_back_what_it_had_not_sent(rpc, client, queue):
    client.publish_many(queue, [bytes(50_000)] * 1000)
    stream = rpc("Consume", topic=queue, max_messages=1000)
    next(stream)
    stream.cancel()
    eventually(lambda: (stats := client.stats(queue)).delivered > stats.leased)
    assert client.purge(queue) == 1000


def test_ack_nck_and_dlq_go_by_the_token_alone(http, rpc, client, queue):
    client.publish_many(queue, ["Ack", "Nck", "Dlq", "behind"])
    taken = rpc.consume(queue, 3)
    for message in taken:
        rpc(message.body.decode(), topic="another", lease_token=message.lease_token)
    for method in ("Ack", "Nck", "Dlq"):
        for stale in (taken[1].lease_token, "made-up", ""):
            rpc(method, topic=queue, lease_token=stale)
    assert http.get(f"/messages/{queue}?data=peek").json()["sendCount"] == 1
    again = [(each.body, each.delivery_count) for each in rpc.consume(queue)]
    assert again == [(b"Nck", 2), (b"behind", 1)]
    assert count(http, f"DEADLETTER/{queue}") == {"count": 1}
    [dead] = rpc.consume(f"DEADLETTER/{queue}")
    assert (dead.topic, dead.body) == (f"DEADLETTER/{queue}", b"Dlq")
    assert (client.stats(queue).acked, client.stats(f"{queue}.dlq").leased) == (1, 1)


def test_a_lease_expires_and_attempts_run_out(http, rpc, client, queue):
    client.configure(queue, lease=0.05, max_attempts=2)
    http.post(f"/messages/{queue}")
    assert [eventually(lambda: rpc.consume(queue))[0].delivery_count for _ in "12"] == [1, 2]
    eventually(lambda: count(http, f"DEADLETTER/{queue}") == {"count": 1})
