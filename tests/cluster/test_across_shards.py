"""Work that spans shards and brokers, sent to a broker that owns only some of them."""

import pytest

import headrace
from tests.clients import web
from tests.cluster.support import queue_of, queue_on
from tests.support import bodies


@pytest.fixture
def broker(cluster):
    return cluster.brokers[0]


@pytest.fixture
def near(cluster, queue):
    return queue_of(cluster, cluster.brokers[0], f"{queue}-near")


@pytest.fixture
def far(cluster, queue):
    return queue_of(cluster, cluster.brokers[1], f"{queue}-far")


def held(client, *queues):
    return [bodies(client.browse(each).messages) for each in queues]


def test_a_pipeline_of_commands_keeps_its_order_across_brokers(say, near, far):
    lines = [f"HR.PUBLISH {queue} {n}" for n in range(20) for queue in (far, near)]
    say.send(*lines, f"PUBLISH {far} plain", f"HR.STATS {far}", f"HR.PURGE {near}", "PING")
    *ids, plain, stats, purged, pong = (say.read() for _ in range(44))
    assert (len(set(ids)), plain, stats["ready"], purged, pong) == (40, "OK", 21, 20, "PONG")
    assert [each["id"] for each in say(f"HR.RECEIVE {far} MAX 20")] == ids[::2]


def test_one_ack_settles_messages_of_several_brokers_and_names_the_stale(http, client, near, far):
    receipts = []
    for queue in (near, far):
        client.publish(queue, "x")
        receipts += [
            each["receipt"] for each in http.post(f"/v1/queues/{queue}/receive").json()["messages"]
        ]
    assert http.post("/v1/ack", json={"receipts": receipts}).is_success
    assert [client.stats(each).acked for each in (near, far)] == [1, 1]
    again = http.post("/v1/ack", json={"receipts": receipts})
    assert again.status_code == 409
    assert all(each in again.text for each in receipts)


def test_a_subscriber_is_served_through_another_broker_and_its_loss_is_noticed(dial, client, far):
    (subscriber := dial())("HELLO 3")
    assert subscriber(f"HR.SUBSCRIBE {far} PREFETCH 1") == "OK"
    client.publish_many(far, ["a", "b"])
    assert "'a'" in str(subscriber.read())
    assert client.stats(far).leased == len(client.consumers(far)) == 1
    subscriber.socket.close()
    assert client.receive(far, wait=30)[0].body in (b"a", b"b")
    assert len(client.receive(far, wait=30)) == 1


def test_copies_reach_each_queue_once_along_a_cycle(client, queue):
    ring = [queue_on(shard, queue) for shard in (0, 5, 6, 11)]
    for source, target in zip(ring, ring[1:] + ring[:1], strict=True):
        client.configure(source, copy_to=[target])
    ids = client.publish_many(ring[1], ["a", "b"])
    assert held(client, *ring) == [[b"a", b"b"]] * 4
    assert [each.id for each in client.browse(ring[1]).messages] == ids


def test_a_full_copy_refuses_a_publish_for_all_and_spends_no_dedup_id(client, near, far):
    client.configure(near, copy_to=[far])
    client.configure(far, max_depth=1)
    client.publish(near, "first")
    with pytest.raises(headrace.QueueFull, match=far):
        client.publish(near, "second", dedup_id="2")
    assert held(client, near, far) == [[b"first"]] * 2
    client.purge(far)
    id = client.publish(near, "second", dedup_id="2")
    assert client.publish(near, "again", dedup_id="2") == id
    assert held(client, near, far) == [[b"first", b"second"], [b"second"]]


def test_a_topic_reaches_the_whole_cluster_and_a_retry_elsewhere_repeats_nothing(
    cluster, dial, client, queue, near, far
):
    for each in (near, far):
        client.bind(each, f"{queue}.#")
    client.configure(far, copy_to=[copy := queue_on(3, queue)])
    replies = [
        dial(broker)(f"HR.ONCE {queue} 1 {age_ms} HR.PUBLISH_TOPIC {queue}.paid x")
        for age_ms, broker in enumerate(cluster.brokers)
    ]
    assert replies[0] == replies[1]
    assert replies[0][::2] == [far, near]
    assert held(client, near, far, copy) == [[b"x"]] * 3
    with pytest.raises(headrace.Unroutable):
        client.publish_topic(f"not.{queue}", "x")


def test_plain_publishes_that_share_a_batch_are_refused_one_by_one(say, client, far):
    client.configure(far, max_bytes=10)
    say.send(*(f"PUBLISH {far} {body}" for body in ("1234", "123456789", "1234", "1234", "1")))
    replies = [say.read().split()[0] for _ in range(5)]
    assert replies == ["OK", "-QUEUE_FULL", "OK", "-QUEUE_FULL", "OK"]
    assert held(client, far) == [[b"1234", b"1234", b"1"]]


def test_listings_cover_the_cluster_in_order_from_any_broker(cluster, client, queue):
    names = sorted(queue_on(shard, f"listed-{queue}") for shard in range(12))
    for name in names:
        client.publish(name, "x")
    assert [each.name for each in client.queues() if each.name in names] == names
    for broker in cluster.brokers:
        with web(broker) as http:
            page = http.get("/v1/queues", params={"after": names[1], "limit": 5}).json()
            assert [each["name"] for each in page["queues"]] == names[2:7]
            overview = http.get("/v1/overview", params={"match": f"listed-{queue}-"})
            assert all(name in overview.text for name in names)


def test_a_staged_write_shows_nowhere_until_it_commits_and_then_once(say, client, queue, near, far):
    client.configure(near, copy_to=[copy := queue_on(3, queue)])
    for token, target in (("a", near), ("a", far), ("b", far), ("failed", far)):
        assert say(f"HR.STAGE {queue}:{token} {target} 1 {token}") == "OK"
    assert held(client, near, far, copy) == [[], [], []]
    assert say(f"HR.COMMIT_STAGES 2 {queue}:b {queue}:a WRITER {queue} 7") == 3
    assert say(f"HR.ABORT_STAGES {queue}:") == 1

    say(f"HR.STAGE {queue}:again {far} 1 again")
    assert "CHECKPOINT_MISMATCH" in say(f"HR.COMMIT_STAGES 1 {queue}:again WRITER {queue} 6")
    assert say(f"HR.COMMIT_STAGES 1 {queue}:again WRITER {queue} 7") is None
    assert held(client, near, far, copy) == [[b"a"], [b"b", b"a"], [b"a"]]


def test_one_full_queue_refuses_a_commit_for_all_and_it_can_be_tried_again(
    say, client, queue, near, far
):
    client.configure(far, max_depth=1)
    say(f"HR.STAGE {queue} {near} 1 x")
    say(f"HR.STAGE {queue} {far} 2 y z")
    assert "QUEUE_FULL" in say(f"HR.COMMIT_STAGES 1 {queue}")
    assert held(client, near, far) == [[], []]
    client.configure(far, max_depth=2)
    assert say(f"HR.COMMIT_STAGES 1 {queue}") == 3


def test_a_publish_that_runs_in_steps_on_every_shard_reaches_each_queue_once(cluster, dial, queue):
    (say := dial(cluster.brokers[0]))("HELLO 3")
    names = [f"{queue}-{number}" for number in range(40)]
    say.send(*(f"HR.BIND {name} {queue}{'.#' * 90}" for name in names))
    assert [say.read() for _ in names] == ["OK"] * len(names)
    assert sorted(say(f"HR.PUBLISH_TOPIC {queue}{'.a' * 90} x")) == sorted(names)
    say(f"HR.CONFIGURE {queue}", *(word for name in names for word in ("copy_to", name)))
    apart = [word for number in range(400) for word in ("FOR", number, "PRIORITY", number % 2)]
    assert len(set(say(f"HR.PUBLISH_MANY {queue} 400", *["x"] * 400, *apart))) == 400
    assert {say(f"HR.STATS {name}")["ready"] for name in names} == {401}
