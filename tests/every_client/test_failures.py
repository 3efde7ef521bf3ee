"""Each client through lost replies, slow and silent links, kills and failovers."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from scripts.cluster import Cluster
from tests.cluster.support import queue_of
from tests.every_client.drivers import Refusal, outgoing, receipts, texts
from tests.proxy import Proxy
from tests.support import adds_up, eventually, free_port, port_of
from tests.worker.support import until_empty

pytestmark = pytest.mark.slow


@pytest.fixture
def link(broker):
    with Proxy(port_of(broker)) as proxy:
        yield proxy


def test_a_call_whose_reply_is_lost_takes_effect_once(driver, link, client, queue):
    driver.connect(url=link.url)
    link.lose_reply_to, link.losses_left = b"HR.PUBLISH", 2
    ids = [each["id"] for each in driver.publish_many(queue=queue, messages=[outgoing("x")] * 2)]
    messages = driver.receive(queue=queue, max=10)
    assert (link.losses_left, [each["id"] for each in messages]) == (0, ids)
    link.lose_reply_to, link.losses_left = b"HR.ACK", 1
    driver.settle(how="ack", receipts=receipts(messages))
    assert (link.losses_left, client.stats(queue).acked) == (0, 2)


def test_a_publish_that_was_sent_is_in_doubt_and_one_never_sent_is_not(driver, link, queue):
    driver.connect(url=link.url, retry_for_ms=100)
    link.lose_reply_to, link.then_answer = b"HR.PUBLISH", b"-UNAVAILABLE it is starting\r\n"
    for code in "outcome_unknown", "unavailable":
        with pytest.raises(Refusal) as raised:
            driver.publish(queue=queue, message=outgoing("x"))
        assert raised.value.code == code


def test_the_messages_of_a_lost_receive_return_with_their_lease(driver, link, client, queue):
    client.configure(queue, lease=0.5, backoff=0)
    client.publish(queue, "x")
    driver.connect(url=link.url)
    link.lose_reply_to, link.losses_left = b"HR.RECEIVE", 1
    [message] = driver.receive(queue=queue, wait_ms=60_000)
    assert (link.losses_left, message["attempt"]) == (0, 2)


def test_calls_that_wait_their_turn_do_not_sit_out_one_outage_after_another(driver, link, queue):
    driver.connect(url=link.url, timeout_ms=500, retry_for_ms=500)
    link.cut_off()
    failures = driver.failures_at_once(queue=queue, count=400)
    assert len(failures) == 400
    unsent = [each for each in failures if "this one was never sent" in each]
    assert len(unsent) >= 400 - 3 * 64
    assert all(each.startswith("unavailable: ") for each in unsent)


def test_calls_that_wait_their_turn_are_not_failed_by_a_healthy_broker(driver, broker, queue):
    driver.connect(url=broker.url, retry_for_ms=0)
    assert driver.failures_at_once(queue=queue, count=400) == []


def test_a_wrong_address_is_explained(driver, broker):
    for url, code, cause in [
        (f"headrace://secret@127.0.0.1:{free_port()}", "unavailable", "headrace serve"),
        (broker.http_url, "invalid_argument", "begins with headrace://"),
        (broker.http_url.replace("http", "headrace"), "invalid_argument", "not Headrace's RESP"),
        ("headrace://secret@host:port", "invalid_argument", "is not an address"),
        (f"{broker.url}?key=secret", "invalid_argument", "a key goes before the host"),
    ]:
        with pytest.raises(Refusal, match=cause) as raised:
            driver.connect(url=url)
        assert raised.value.code == code
        assert "secret" not in str(raised.value)


def test_nobody_is_told_to_start_a_broker_that_is_only_silent(driver):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(Refusal, match="frozen"):
        driver.connect(url=f"headrace://127.0.0.1:{silent.getsockname()[1]}", timeout_ms=200)


@pytest.mark.parametrize("size", [1, 200_000])
def test_a_silent_link_is_given_up(driver, link, client, queue, size):
    driver.connect(url=link.url, timeout_ms=500)
    link.freeze()
    id = driver.publish(queue=queue, message=outgoing(bytes(size)))["id"]
    assert [each.id for each in client.receive(queue, 5)] == [id]


def test_a_slow_link_is_not_given_up(driver, link, queue):
    link.slow_down(400_000)
    driver.connect(url=link.url, timeout_ms=1000, retry_for_ms=0)
    driver.publish(queue=queue, message=outgoing(body := "x" * 600_000))
    assert texts(driver.receive(queue=queue)) == [body]


def test_a_push_that_takes_longer_than_its_lease_runs_once(driver, link, client, queue):
    client.configure(queue, lease=1.2)
    client.publish(queue, "x" * 1_000_000)
    link.slow_down(400_000)
    driver.connect(url=link.url)
    driver.work(queue=queue, concurrency=1, prefetch=1)
    assert until_empty(client, queue).delivered == 1


def test_a_worker_subscribes_again_when_its_link_is_cut(driver, link, client, queue):
    client.publish(queue, "held", {"do": "hold"})
    driver.connect(url=link.url)
    driver.work(queue=queue, concurrency=2, prefetch=2)
    eventually(driver.runs)
    link.hang_up()
    eventually(lambda: client.stats(queue).retried)
    driver.let_go()
    assert until_empty(client, queue).acked == 1
    assert driver.runs() == [["held", 1], ["held", 2]]


def test_a_message_that_comes_again_waits_for_its_earlier_run(driver, link, client, queue):
    client.configure(queue, backoff=0)
    client.publish(queue, "held", {"do": "hold"})
    driver.connect(url=link.url)
    driver.work(queue=queue, concurrency=3, prefetch=3)
    eventually(driver.runs)
    link.hang_up()
    eventually(lambda: client.stats(queue).delivered == 2)
    client.publish(queue, "other")
    eventually(lambda: client.stats(queue).acked)
    assert driver.runs() == [["held", 1], ["other", 1]]
    driver.let_go()
    assert until_empty(client, queue).acked == 2
    assert driver.runs()[2:] == [["held", 2]]


def under_load(driver, client, queue, disturbances):
    """Each publish must be stored once, and each message must run."""
    threads, each = 4, 150 * len(disturbances)
    driver.work(queue=queue, concurrency=4, prefetch=20)
    eventually(lambda: client.stats(queue).consumers)
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(driver.publish_at_once, queue=queue, threads=threads, each=each)
        for disturb in disturbances:
            before = client.stats(queue).published
            eventually(lambda before=before: client.stats(queue).published > before)
            assert not sent.done()
            disturb()
        ids = {id for some in sent.result(120) for id in some}
    stats = until_empty(client, queue)
    assert len(ids) == stats.published == stats.acked == threads * each
    assert adds_up(stats)
    expected = {f"{thread}-{n}" for thread in range(threads) for n in range(each)}
    assert {body for body, _ in driver.runs()} == expected


def test_work_goes_on_through_a_brokers_kill_and_its_restart(driver, own_broker, queue):
    def kill():
        own_broker.kill()
        own_broker.start()

    driver.connect(url=own_broker.url)
    with own_broker.connect() as client:
        under_load(driver, client, queue, [kill, own_broker.restart])


def test_work_goes_to_a_queues_owner_and_on_through_its_failover(driver, postgres):
    with Cluster(postgres.new_database(), size=2, shard_lease=3) as cluster:
        owner, other = cluster.brokers
        queue = queue_of(cluster, owner, "orders")
        with Proxy(port_of(other)) as seed, cluster.connect() as client:
            # If its only seed saw a publish, the client would never get the reply.
            seed.lose_reply_to, seed.losses_left = b"HR.PUBLISH", 1000
            driver.connect(url=seed.url)
            driver.publish(queue=queue_of(cluster, owner, "probe"), message=outgoing("x"))
            assert seed.losses_left == 1000
            seed.lose_reply_to = None
            under_load(driver, client, queue, [owner.kill])
            assert cluster.owner_of(queue) is other
            driver.stop()
            driver.join()


def test_work_leaves_a_frozen_owner_once_it_is_evicted(driver, postgres):
    """The timeout is longer than any wait here."""
    with Cluster(postgres.new_database(), size=2, shard_lease=3) as cluster:
        owner, other = cluster.brokers
        queue = queue_of(cluster, owner, "orders")
        with other.connect() as client:
            client.configure(queue, lease=3, max_attempts=0)
            driver.connect(url=cluster.url, timeout_ms=600_000)
            under_load(driver, client, queue, [partial(os.kill, owner.pid, signal.SIGSTOP)])
            driver.stop()
            driver.join()
