"""Links that are slow but moving, on which nothing may time out, lapse or run twice."""

import asyncio
import time

import pytest

import headrace
from tests.client.test_worker import running, work_off
from tests.support import bodies, eventually

pytestmark = pytest.mark.slow


def publish_blocking(url, queue, body):
    with headrace.connect(url, timeout=1, retry_for=0) as client:
        client.publish(queue, body)


def publish_async(url, queue, body):
    async def publish():
        async with headrace.connect_async(url, timeout=1, retry_for=0) as client:
            await client.publish(queue, body)

    asyncio.run(publish())


either_client = pytest.mark.parametrize("publish", [publish_blocking, publish_async])


@either_client
@pytest.mark.parametrize("size", [2_000_000, 5_000_000], ids=["buffered", "beyond buffers"])
def test_a_publish_may_take_many_timeouts(proxy, client, queue, publish, size):
    proxy.slow_down(800_000)
    publish(proxy.url, queue, bytes(size))
    assert client.stats(queue).ready == 1


@either_client
def test_a_large_publish_that_stops_moving_times_out(proxy, queue, publish):
    proxy.bytes_per_second = 1000
    with pytest.raises(headrace.OutcomeUnknown, match="timed out"):
        publish(proxy.url, queue, bytes(5_000_000))


@pytest.mark.parametrize(
    ("size", "rate"), [(100_000, 300_000), (1_500_000, 4_000_000)], ids=["one push", "several"]
)
def test_a_prefetch_that_outlasts_the_lease_is_handled_once(
    proxy, client, queue, caplog, size, rate
):
    proxy.slow_down(rate)
    client.configure(queue, lease=1, max_attempts=1)
    worker, runs = headrace.Worker(proxy.url), []
    worker.handler(queue, prefetch=10)(lambda message: runs.append(message.id))
    stats = work_off(worker, client, queue, [bytes(size)] * 10)
    assert (stats.acked, len(runs), caplog.messages) == (10, 10, [])


def test_a_subscription_outlives_a_push_that_takes_many_heartbeats(proxy, client, queue):
    proxy.slow_down(300_000)
    client.configure(queue, lease=1, max_attempts=1)
    client.publish_many(queue, [bytes(100_000)] * 12)
    with headrace.connect(proxy.url, timeout=0.7) as remote:
        subscription = remote.subscribe(queue, prefetch=12)
        remote.ack([subscription.get(20) for _ in range(12)])
    assert client.stats(queue).acked == 12


def test_stopping_gives_back_what_is_still_on_its_way(proxy, client, queue):
    proxy.slow_down(200_000)
    client.configure(queue, max_attempts=1)
    client.publish(queue, bytes(10_000_000))
    worker = headrace.Worker(proxy.url)
    worker.handler(queue)(print)
    with running(worker):
        eventually(lambda: client.stats(queue).leased)
    stats = client.stats(queue)
    assert (stats.ready, stats.retried) == (1, 0)


def test_what_an_older_broker_let_lapse_on_its_way_is_not_run(proxy, client, queue, caplog):
    proxy.slow_down(300_000)
    proxy.rewrite = b"HR.RENEW", b"HR.OTHER"
    client.configure(queue, lease=1, max_attempts=1)
    client.publish(queue, bytes(700_000))
    worker, runs = headrace.Worker(proxy.url), []
    worker.handler(queue)(lambda message: runs.append(len(message.body)))
    with running(worker):
        eventually(lambda: caplog.messages)
        client.publish(queue, b"x")
        eventually(lambda: client.stats(queue).acked)
    assert runs == [1]
    assert "lower the prefetch, or raise the lease" in caplog.text


def test_a_link_that_breaks_is_not_blamed_on_tls(proxy, queue, caplog):
    with headrace.connect(proxy.url, timeout=1) as remote, remote.subscribe(queue):
        proxy.lose_reply_to = b"\r\n"
        [line] = eventually(lambda: caplog.messages)
    assert "lost the connection" in line
    assert "TLS" not in line


def test_a_renewal_covers_only_the_pushes_that_have_not_arrived(say, client, queue):
    client.configure(queue, lease=1.5, max_attempts=1)
    assert say("HR.RENEW many").startswith("-INVALID_ARGUMENT")
    assert (say("HR.RENEW 0"), say(f"HR.SUBSCRIBE {queue} PREFETCH 2")) == ("OK", "OK")
    for body in ("arrived", "on its way"):
        client.publish(queue, body)
        say.read()
    deadline = time.monotonic() + 2.5
    while time.monotonic() < deadline:
        assert say("HR.RENEW 1") == "OK"
        time.sleep(0.1)
    assert bodies(client.browse(queue + ".dlq").messages) == [b"arrived"]
    eventually(lambda: say("HR.RENEW 99") == "OK" and client.stats(queue).dead == 2)
