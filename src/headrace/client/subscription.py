"""Messages pushed by the broker, up to a prefetch, across reconnects."""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

from headrace.client.message import AsyncMessage, Message
from headrace.client.subscription_stream import SubscriptionStream
from headrace.client.values import Duration, seconds

CLOSE_SECONDS = 5.0


class Subscription:
    """Iterate over it. Leaving the loop gives back the messages that were prefetched."""

    def __init__(self, stream: SubscriptionStream[Message]) -> None:
        self._stream = stream
        stream.start().result()
        stream.buffer.check()

    def get(self, timeout: Duration | None = None) -> Message | None:
        """The next message, or None if the time runs out or the subscription is closed."""
        return self._stream.get(None if timeout is None else seconds(timeout, "timeout"))

    def close(self) -> None:
        """Messages that were taken and not settled are redelivered, with an attempt spent."""
        wait_closed(self._stream.close())

    def __next__(self) -> Message:
        if (message := self.get()) is None:
            raise StopIteration
        return message

    def __iter__(self) -> Iterator[Message]:
        try:
            while (message := self.get()) is not None:
                yield message
        finally:
            if not sys.is_finalizing():
                wait_closed(self._stream.suspend())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSubscription:
    """A `Subscription` for `async for`. `async with` waits until the broker has accepted it."""

    def __init__(self, stream: SubscriptionStream[AsyncMessage]) -> None:
        self._stream = stream
        self._started = stream.start()

    async def get(self, timeout: Duration | None = None) -> AsyncMessage | None:
        return await self._stream.get_async(
            None if timeout is None else seconds(timeout, "timeout")
        )

    async def close(self) -> None:
        await wait_closed_async(self._stream.close())

    async def __anext__(self) -> AsyncMessage:
        if (message := await self.get()) is None:
            raise StopAsyncIteration
        return message

    async def __aiter__(self) -> AsyncIterator[AsyncMessage]:
        try:
            while (message := await self.get()) is not None:
                yield message
        finally:
            self._stream.suspend()

    async def __aenter__(self) -> Self:
        await asyncio.wrap_future(self._started)
        self._stream.buffer.check()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def wait_closed(done: Future[None]) -> None:
    with suppress(TimeoutError):
        done.result(CLOSE_SECONDS)


async def wait_closed_async(done: Future[None]) -> None:
    await asyncio.wait([asyncio.wrap_future(done)], timeout=CLOSE_SECONDS)
