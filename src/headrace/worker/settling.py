"""How a worker's messages are settled: by the worker in batches, or by a handler's own call."""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import wraps
from typing import Any

from headrace.client import background_loop, message
from headrace.client.message import LeasedMessage, Settlement
from headrace.client.operations import settling
from headrace.client.protocol import Operation
from headrace.errors import HeadraceError
from headrace.worker.retries import Retries
from headrace.worker.subscription_client import SubscriptionClient

_Verb = Callable[..., Operation[None]]  # It takes one or many messages, and then its options.

log = logging.getLogger("headrace")

_BATCH_SECONDS = 0.05  # The longest that one batch's replies hold up the next batch.
_SHORTEST_DELAY_SECONDS = 0.001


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
        self._add(message, settling.ack)

    def nack(self, message: LeasedMessage, error: str) -> None:
        self._add(message, settling.nack, error)

    def retry(self, message: LeasedMessage, error: str, retries: Retries) -> None:
        """Nack it by settings of its own, which may make that a reject."""
        self._add(message, *retries.after_failure(message, error))

    def release(self, message: LeasedMessage) -> None:
        self._add(message, settling.release)

    def defer(self, message: LeasedMessage) -> None:
        """A release that the broker counts, in the message's `deferrals`."""
        self._add(message, settling.release, _SHORTEST_DELAY_SECONDS)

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
                asyncio.create_task(self._run(verb(messages, *options), len(messages)))
                for (verb, *options), messages in by_outcome.items()
            ]
            if calls:  # Nothing renews the outcomes that wait, and a reply may be behind a push.
                _, late = await asyncio.wait(calls, timeout=_BATCH_SECONDS)
                for call in late:
                    self._unanswered.add(call)
                    call.add_done_callback(self._unanswered.discard)

    async def _run(self, operation: Operation[None], message_count: int) -> None:
        try:
            await self._client.run(operation, message_count=message_count)
        except HeadraceError as error:
            log.warning("could not settle, so the work may be done again: %s", error)


def failed_call(message: LeasedMessage) -> BaseException | None:
    """Why the handler's own call did not settle the message. It waits, if the handler did not."""
    if not (settlement := message._settlement):
        return None
    error = settlement.done.exception()
    # Only a handler that meant a plain ack gets one from the worker.
    return None if settlement.is_plain_ack or message._settled else error


def note_failed_call(message: LeasedMessage, error: BaseException) -> None:
    """For a call that was made on a copy of the message, in a child."""
    message._delivery.settlements[message._index] = Settlement(_failed(error), is_plain_ack=False)


def _failed(error: BaseException) -> Future[None]:
    done: Future[None] = Future()
    done.set_exception(error)
    return done


def _start(verb: _Verb, message: LeasedMessage, /, *args: Any, **kwargs: Any) -> Future[None]:
    """Send a handler's call, and note it on the message, so that the worker does not undo it."""
    delivery = message._delivery
    try:
        done: Future[None] = delivery.client.start(verb(message, *args, **kwargs), message)
    except Exception as bad_argument:
        done = _failed(bad_argument)
    if verb not in (settling.extend, settling.progress):
        is_plain_ack = verb is settling.ack and not (args or kwargs)
        delivery.settlements[message._index] = Settlement(done, is_plain_ack)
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
        call = asyncio.wrap_future(done)
        # If the handler is cancelled, asyncio would log a later refusal as one that nobody saw.
        call.add_done_callback(lambda _: call.cancelled() or call.exception())
        await asyncio.wait([call])  # From Python 3.14, `shield` would log it all the same.
        call.result()

    @wraps(original)
    def method(self: LeasedMessage, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, None]:
        return wait(_start(verb, self, *args, **kwargs))

    # Libraries such as asgiref ask whether it is a coroutine function.
    if mark := getattr(inspect, "markcoroutinefunction", None):
        return mark(method)
    vars(method)["_is_coroutine"] = vars(asyncio.coroutines)["_is_coroutine"]  # Python 3.11.
    return method


class Message(message.Message):
    """What a plain handler is given. Its client has the `start` of a `SubscriptionClient`."""

    __slots__ = ()

    ack = _blocking(settling.ack)
    nack = _blocking(settling.nack)
    release = _blocking(settling.release)
    reject = _blocking(settling.reject)
    extend = _blocking(settling.extend)
    progress = _blocking(settling.progress)


class AsyncMessage(message.AsyncMessage):
    """What an async handler is given. A call takes effect whether or not it is awaited.

    Plain code under a wrapper such as `sync_to_async` gets one of these, and cannot await.
    """

    __slots__ = ()

    ack = _awaitable(settling.ack)
    nack = _awaitable(settling.nack)
    release = _awaitable(settling.release)
    reject = _awaitable(settling.reject)
    extend = _awaitable(settling.extend)
    progress = _awaitable(settling.progress)
