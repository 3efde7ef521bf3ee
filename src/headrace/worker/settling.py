"""How a worker's messages are settled: by the worker in batches, or by a handler's own call.

Both use the connection that delivered the message. So a worker that can receive can also settle,
even when the broker takes no more connections or the process has no descriptor to spare.
"""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar

from headrace.client import background_loop, message, operations
from headrace.client.async_client import AsyncClient
from headrace.client.message import LeasedMessage, Settlement
from headrace.client.protocol import Command, Operation, just
from headrace.client.subscription_stream import SubscriptionStream
from headrace.errors import HeadraceError, Unavailable

T = TypeVar("T")
_Verb = Callable[..., Operation[None]]  # It takes one or many messages, and then its options.

log = logging.getLogger("headrace")

_BATCH_SECONDS = 0.05  # The longest that one batch's replies hold up the next batch.


class SubscriptionClient:
    """Runs operations on a subscription's connection, or on a pool while it has none."""

    def __init__(self, stream: SubscriptionStream[Any], fallback: AsyncClient) -> None:
        self._stream = stream
        self._fallback = fallback

    async def run(self, operation: Operation[T]) -> T:
        """Call this on the background loop."""
        try:
            command = next(operation)
            while True:
                try:
                    reply = await self._execute(command)
                except HeadraceError as error:
                    command = operation.throw(error)
                else:
                    command = operation.send(reply)
        except StopIteration as finished:
            result: T = finished.value
            return result

    async def _execute(self, command: Command) -> Any:
        if sent := self._stream.send(command.words):
            with suppress(OSError, Unavailable):
                if isinstance(reply := await sent, Exception):
                    raise reply
                return reply
        return await self._fallback._run(just(command))


class AckBatcher:
    """Takes outcomes from any thread, and sends those that arrive together as one command."""

    def __init__(self, client: SubscriptionClient) -> None:
        self._client = client
        # Each has a verb and its options. There are never more than a prefetch of them.
        self._outcomes: deque[tuple[LeasedMessage, tuple[Any, ...]]] = deque()
        self._scheduled = False
        self._sending = asyncio.Lock()
        self._unanswered: set[asyncio.Task[None]] = set()

    def ack(self, message: LeasedMessage) -> None:
        self._add(message, operations.ack)

    def nack(self, message: LeasedMessage, error: str) -> None:
        self._add(message, operations.nack, error)

    def release(self, message: LeasedMessage) -> None:
        self._add(message, operations.release)

    def flush(self) -> Future[None]:
        """The future is done once the broker has answered for every outcome so far."""
        return background_loop.submit(self._flush())

    def _add(self, message: LeasedMessage, *outcome: Any) -> None:
        self._outcomes.append((message, outcome))
        if not self._scheduled:
            self._scheduled = True
            background_loop.submit(self._send())

    async def _flush(self) -> None:
        await self._send()
        if self._unanswered:
            await asyncio.wait(self._unanswered)

    async def _send(self) -> None:
        async with self._sending:
            self._scheduled = False
            by_outcome: dict[tuple[Any, ...], list[LeasedMessage]] = {}
            while self._outcomes:
                message, outcome = self._outcomes.popleft()
                by_outcome.setdefault(outcome, []).append(message)
            calls = [
                asyncio.create_task(self._run(verb(messages, *options)))
                for (verb, *options), messages in by_outcome.items()
            ]
            if calls:  # Nothing renews the outcomes that wait, and a reply may be behind a push.
                _, late = await asyncio.wait(calls, timeout=_BATCH_SECONDS)
                for call in late:
                    self._unanswered.add(call)
                    call.add_done_callback(self._unanswered.discard)

    async def _run(self, operation: Operation[None]) -> None:
        try:
            await self._client.run(operation)
        except HeadraceError as error:
            log.warning("could not settle, so the work may be done again: %s", error)


def _start(verb: _Verb, message: LeasedMessage, /, *args: Any, **kwargs: Any) -> Future[None]:
    """Send a handler's call, and note it on the message, so that the worker does not undo it."""
    delivery = message._delivery
    try:
        done = background_loop.submit(delivery.client.run(verb(message, *args, **kwargs)))
    except Exception as bad_argument:
        done = Future()
        done.set_exception(bad_argument)
    if verb is not operations.extend:
        delivery.settlements[message._index] = Settlement(done, is_ack=verb is operations.ack)
    return done


def _blocking(verb: _Verb) -> Any:
    @wraps(getattr(message.Message, verb.__name__))
    def method(self: LeasedMessage, /, *args: Any, **kwargs: Any) -> None:
        _start(verb, self, *args, **kwargs).result()

    return method


def _awaitable(verb: _Verb) -> Any:
    original = getattr(message.AsyncMessage, verb.__name__)

    @wraps(original)  # Python's warning of a forgotten `await` then names the method.
    async def wait(done: Future[None]) -> None:
        await asyncio.shield(asyncio.wrap_future(done))

    @wraps(original)
    def method(self: LeasedMessage, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, None]:
        return wait(_start(verb, self, *args, **kwargs))

    # Libraries such as asgiref ask whether it is a coroutine function.
    if mark := getattr(inspect, "markcoroutinefunction", None):
        return mark(method)
    vars(method)["_is_coroutine"] = vars(asyncio.coroutines)["_is_coroutine"]  # Python 3.11.
    return method


class Message(message.Message):
    """What a plain handler is given. Its client is a `SubscriptionClient`."""

    __slots__ = ()

    ack = _blocking(operations.ack)
    nack = _blocking(operations.nack)
    release = _blocking(operations.release)
    reject = _blocking(operations.reject)
    extend = _blocking(operations.extend)


class AsyncMessage(message.AsyncMessage):
    """What an async handler is given. A call takes effect whether or not it is awaited.

    Plain code under a wrapper such as `sync_to_async` gets one of these, and cannot await.
    """

    __slots__ = ()

    ack = _awaitable(operations.ack)
    nack = _awaitable(operations.nack)
    release = _awaitable(operations.release)
    reject = _awaitable(operations.reject)
    extend = _awaitable(operations.extend)
