"""An ack that travels with the next receive."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from tests.support import bodies, eventually


def receive_blocking(url, queue, **options):
    with headrace.connect(url) as client:
        return client.receive(queue, **options)


def receive_async(url, queue, **options):
    async def receive():
        async with headrace.connect_async(url) as client:
            return await client.receive(queue, **options)

    return asyncio.run(receive())


pytestmark = pytest.mark.parametrize("receive", [receive_blocking, receive_async])


@pytest.fixture
def held(client, queue):
    client.publish_many(queue, [b"a", b"b", b"c"])
    return client.receive(queue)


def test_both_take_effect(receive, broker, client, queue, held):
    assert bodies(receive(broker.url, queue, ack=held)) == [b"b"]
    stats = client.stats(queue)
    assert (stats.acked, stats.leased, stats.ready) == (1, 1, 1)


@pytest.mark.usefixtures("held")
def test_there_may_be_nothing_to_ack(receive, broker, queue):
    assert bodies(receive(broker.url, queue, ack=[])) == [b"b"]


def test_the_ack_does_not_wait_for_a_message(receive, broker, client, queue, held):
    other = queue + "-other"
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(receive, broker.url, other, wait=30, ack=held[0].receipt)
        eventually(lambda: client.stats(queue).acked)
        client.publish(other, b"late")
        assert bodies(waiting.result()) == [b"late"]


def test_a_lost_lease_is_raised_and_spends_no_other_attempt(receive, broker, client, queue, held):
    client.ack(held)
    with pytest.raises(headrace.LeaseLost) as raised:
        receive(broker.url, queue, max_messages=2, ack=held)
    assert raised.value.ids == [held[0].id]
    waiting = client.browse(queue).messages
    assert [(each.body, each.attempt) for each in waiting] == [(b"b", 1), (b"c", 1)]


def test_a_refused_receive_leaves_the_ack_done(receive, broker, client, queue, held):
    with pytest.raises(headrace.InvalidArgument):
        receive(broker.url, queue, max_messages=0, ack=held)
    assert client.stats(queue).acked == 1


def test_retries_of_the_ack_do_not_repeat_the_receive(receive, proxy, client, queue, held):
    client.publish_many(queue, [b"more"] * 5)
    proxy.lose_reply_to, proxy.losses_left = b"HR.ACK", 3
    assert len(receive(proxy.url, queue, ack=held)) == 1
    stats = client.stats(queue)
    assert (stats.acked, proxy.losses_left) == (1, 0)
    assert stats.leased <= 2  # The other is what the first try leased, whose reply was lost.
