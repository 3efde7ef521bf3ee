"""The asyncio client."""

import asyncio
from collections.abc import Generator
from functools import partial
from typing import Any, Self, TypeVar
from weakref import WeakSet

from headrace.client import operations
from headrace.client.connection_pool import AsyncPool
from headrace.client.message import AsyncMessage
from headrace.client.operations import Held, awaited
from headrace.client.protocol import Endpoint, Operation, unreachable
from headrace.client.subscription import AsyncSubscription, wait_closed_async
from headrace.client.subscription_stream import SubscriptionStream
from headrace.client.values import Duration
from headrace.errors import HeadraceError

T = TypeVar("T")


def connect_async(
    url: str | None = None, *, timeout: Duration = 10, retry_for: Duration = 30, label: str = ""
) -> "AsyncClient":
    """`connect` for asyncio. Await it, or use it with `async with`."""
    return AsyncClient(Endpoint.of(url, timeout, retry_for, label))


class AsyncClient:
    """Made by `connect_async`. Safe to share between tasks, event loops and forks."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._pools: dict[asyncio.AbstractEventLoop, AsyncPool] = {}
        self._streams: WeakSet[SubscriptionStream[AsyncMessage]] = WeakSet()
        self._closed = False

    @property
    def url(self) -> str:
        """Without the key."""
        return self._endpoint.broker_url.url

    publish = awaited(operations.publish)
    publish_many = awaited(operations.publish_many)
    publish_topic = awaited(operations.publish_topic)
    ack = awaited(operations.ack)
    nack = awaited(operations.nack)
    release = awaited(operations.release)
    reject = awaited(operations.reject)
    extend = awaited(operations.extend)

    configure = awaited(operations.configure)
    settings = awaited(operations.settings)
    stats = awaited(operations.stats)
    queues = awaited(operations.queues)
    consumers = awaited(operations.consumers)
    browse = awaited(operations.browse)
    peek = awaited(operations.peek)
    bind = awaited(operations.bind)
    unbind = awaited(operations.unbind)
    pause = awaited(operations.pause)
    resume = awaited(operations.resume)
    purge = awaited(operations.purge)
    delete = awaited(operations.delete)
    redrive = awaited(operations.redrive)
    compact = awaited(operations.compact)
    readers = awaited(operations.readers)
    release_reader = awaited(operations.release_reader)

    async def receive(
        self,
        queue: str,
        max_messages: int = 1,
        wait: Duration = 0,
        lease: Duration | None = None,
        *,
        ack: Held | None = None,
    ) -> list[AsyncMessage]:
        """Lease up to `max_messages`, returning as soon as there are any, or after `wait`.

        `ack` names earlier messages to ack first, in the same round trip. If that fails, its error
        is raised, and nothing is received.
        """
        receiving = operations.receive(AsyncMessage, self, queue, max_messages, wait, lease, ack)
        return await self._run(receiving)

    async def take(self, queue: str, id: str, lease: Duration | None = None) -> AsyncMessage:
        """Lease one waiting message, out of turn. Raises `NotFound`."""
        return await self._run(operations.take(AsyncMessage, self, queue, id, lease))

    def subscribe(
        self, queue: str, prefetch: int = 10, lease: Duration | None = None
    ) -> AsyncSubscription:
        """Have messages pushed, with at most `prefetch` unsettled at a time."""
        self._check_open()
        unpack = partial(AsyncMessage._unpack, client=self)
        stream = SubscriptionStream(self._endpoint, queue, prefetch, lease, unpack)
        self._streams.add(stream)
        return AsyncSubscription(stream)

    async def close(self) -> None:
        for closing in [stream.close() for stream in list(self._streams)]:
            await wait_closed_async(closing)
        self._closed = True
        pools, self._pools = self._pools, {}
        for loop, pool in pools.items():
            if loop is asyncio.get_running_loop():
                pool.close()
            elif loop.is_running():
                loop.call_soon_threadsafe(pool.close)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await self._pool().connect()
        except OSError as failure:
            raise unreachable(self._endpoint, failure) from None
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, operation: Operation[T]) -> T:
        return await self._pool().run(operation)

    def _check_open(self) -> None:
        if self._closed:
            raise HeadraceError("this client is closed")

    def _pool(self) -> AsyncPool:
        loop = asyncio.get_running_loop()
        if (pool := self._pools.get(loop)) is None:
            self._check_open()
            for finished in [each for each in list(self._pools) if each.is_closed()]:
                self._pools.pop(finished, None)
            pool = self._pools[loop] = AsyncPool(self._endpoint)
        return pool
