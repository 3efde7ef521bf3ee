"""The asyncio client."""

import asyncio

import pytest

import headrace
from tests.support import bodies, eventually, free_port


@pytest.fixture
def run(broker):
    """Runs a coroutine function, giving it a client."""

    async def with_client(scenario):
        async with asyncio.timeout(30), headrace.connect_async(broker.url) as client:
            return await scenario(client)

    return lambda scenario: asyncio.run(with_client(scenario))


def test_it_mirrors_the_blocking_client():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(headrace.AsyncClient) == public(headrace.Client)
    assert public(headrace.AsyncMessage) == public(headrace.Message)


def test_each_way_to_settle(run, queue):
    async def scenario(client):
        await client.publish_many(queue, [b"a", b"b", b"c", b"d", b"e"])
        a, b, c, d, e = await client.receive(queue, max_messages=5, wait=5, lease=30)
        await asyncio.gather(a.ack(), b.nack("boom", 3600), c.release(), d.reject(), e.extend(60))
        with pytest.raises(headrace.LeaseLost, match=a.id):
            await a.ack()
        return await client.stats(queue)

    stats = run(scenario)
    assert (stats.acked, stats.delayed, stats.ready, stats.dead, stats.leased) == (1,) * 5


def test_many_long_polls_do_not_hold_up_the_publishes_that_they_wait_for(run, queue):
    async def scenario(client):
        polls = asyncio.gather(*(client.receive(queue, wait=20) for _ in range(80)))
        ids = await asyncio.gather(*(client.publish(queue, b"x") for _ in range(80)))
        assert sorted(message.id for [message] in await polls) == sorted(ids)

    run(scenario)


def test_a_cancelled_long_poll_takes_nothing_and_confuses_no_later_call(run, client, queue):
    async def scenario(async_client):
        poll = asyncio.create_task(async_client.receive(queue, wait=20))
        await asyncio.to_thread(eventually, lambda: client.stats(queue).consumers)
        poll.cancel()
        await asyncio.to_thread(eventually, lambda: not client.stats(queue).consumers)
        return await async_client.publish(queue, b"x")

    assert run(scenario) == client.receive(queue)[0].id


def test_leaving_a_subscription_gives_back_what_was_prefetched(run, client, queue):
    async def scenario(async_client):
        async with async_client.subscribe(queue, prefetch=3) as subscription:
            async for message in subscription:
                await message.ack()
                break

    client.publish_many(queue, [b"a", b"b", b"c"])
    run(scenario)
    left = client.receive(queue, 9)
    assert [(each.body, each.attempt) for each in left] == [(b"b", 1), (b"c", 1)]


def test_a_second_loop_over_one_subscription_carries_on(run, client, queue):
    async def scenario(async_client):
        seen, loop = [], asyncio.get_running_loop()
        async with async_client.subscribe(queue) as subscription:
            for body in (b"a", b"b"):
                loop.call_later(0.1, client.publish, queue, body)
                async for message in subscription:
                    seen.append(message)
                    break
        return seen

    assert bodies(run(scenario)) == [b"a", b"b"]


def test_one_client_serves_one_event_loop_after_another(broker, client, queue):
    shared = headrace.connect_async(broker.url)
    ids = [asyncio.run(shared.publish(queue, b"x")) for _ in range(2)]
    asyncio.run(shared.close())
    assert [each.id for each in client.receive(queue, 9)] == ids
    with pytest.raises(headrace.HeadraceError, match="this client is closed"):
        shared.subscribe(queue)


def test_connecting_to_nothing_fails_at_once():
    async def connect():
        await headrace.connect_async(f"headrace://127.0.0.1:{free_port()}")

    with pytest.raises(headrace.Unavailable, match="connection refused"):
        asyncio.run(connect())
