"""The threads or tasks that run one handler."""

import asyncio
import inspect
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from headrace.client import background
from headrace.client.async_client import AsyncClient
from headrace.client.blocking_client import Client
from headrace.client.feed import Feed
from headrace.client.message import AsyncMessage, LeasedMessage, Message
from headrace.client.settler import Settler
from headrace.client.subscription import await_parting_async
from headrace.client.values import Duration
from headrace.errors import InvalidArgument

log = logging.getLogger("headrace")

_NO_HOOKS = nullcontext()

Around = Callable[[Any], AbstractContextManager[object]]


@dataclass(frozen=True, slots=True)
class Handler:
    queue: str
    function: Callable[[Any], Any]
    concurrency: int | None
    prefetch: int | None
    timeout: float | None
    lease: Duration | None

    @property
    def is_async(self) -> bool:
        candidates = (self.function, type(self.function).__call__)
        return any(map(inspect.iscoroutinefunction, candidates))


class Crew:
    def __init__(
        self,
        handler: Handler,
        default_concurrency: int,
        around: list[Around],
        client: Client,
        async_client: AsyncClient,
        stop_worker: Callable[[], None],
    ) -> None:
        self._size = default_concurrency if handler.concurrency is None else handler.concurrency
        prefetch = self._size if handler.prefetch is None else handler.prefetch
        if not 1 <= self._size <= prefetch:
            raise InvalidArgument("concurrency must be at least 1, and prefetch at least that")
        self._handler = handler
        self._around = around
        self._stop_worker = stop_worker
        unpack: Callable[[bytes], list[Any]] = partial(Message._unpack, client=client)
        if handler.is_async:
            unpack = partial(AsyncMessage._unpack, client=async_client)
        self._feed = Feed(async_client._endpoint, handler.queue, prefetch, handler.lease, unpack)
        self._feed.also_renew = lambda: list(self._running)
        self._settler = Settler(async_client)
        # When each began. Whoever removes a message, its hand or the watchdog, settles it.
        self._running: dict[LeasedMessage, float] = {}
        self._hands: list[asyncio.Future[None]] = []
        self._watchdog: Future[None] | None = None

    async def start(self) -> None:
        await asyncio.wrap_future(self._feed.start())
        self._feed.inbox.check()
        if self._handler.is_async:
            self._hands = [asyncio.create_task(self._work_async()) for _ in range(self._size)]
        else:
            self._hands = [_in_thread(self._work) for _ in range(self._size)]
            if self._handler.timeout is not None:
                self._watchdog = background.submit(self._watch(self._handler.timeout))
        for hand in self._hands:
            hand.add_done_callback(lambda _: self._stop_worker())
        log.info("working", extra={"queue": self._handler.queue, "concurrency": self._size})

    def begin_no_more(self) -> None:
        """Safe from any thread."""
        self._feed.inbox.close()

    async def drain(self, timeout: float) -> None:
        self.begin_no_more()
        self._feed.suspend()
        finished: set[asyncio.Future[None]] = set()
        if self._hands:
            finished, unfinished = await asyncio.wait(self._hands, timeout=timeout)
            if unfinished:
                log.warning("left messages unfinished", extra={"count": len(self._running)})
            self._running.clear()
            for hand in unfinished:
                hand.cancel()
        if self._watchdog:
            self._watchdog.cancel()
        await await_parting_async(self._settler.flush())
        await await_parting_async(self._feed.close())
        for hand in finished:
            hand.result()

    def _work(self) -> None:
        while (message := self._feed.get(None)) is not None:
            self._running[message] = time.monotonic()
            try:
                with self._hooks(message):
                    self._call(message)
            except Exception as error:
                self._fail(message, f"{type(error).__name__}: {error}", error)
            else:
                self._succeed(message)

    def _call(self, message: LeasedMessage) -> None:
        try:
            result = self._handler.function(message)
        except asyncio.CancelledError:  # From a loop of its own: a thread has no other.
            raise RuntimeError("the handler was cancelled") from None
        if result is not None:
            _check_ran(result)

    async def _work_async(self) -> None:
        while (message := await self._feed.get_async(None)) is not None:
            self._running[message] = time.monotonic()
            try:
                with self._hooks(message):
                    await self._call_async(message)
            except Exception as error:
                self._fail(message, f"{type(error).__name__}: {error}", error)
            else:
                self._succeed(message)
            await asyncio.sleep(0)  # A handler that never waits must not starve the others.

    async def _call_async(self, message: LeasedMessage) -> None:
        try:
            async with asyncio.timeout(self._handler.timeout) as limit:
                await self._handler.function(message)
        except TimeoutError:
            if limit.expired():
                raise TimeoutError(self._overran()) from None
            raise
        except asyncio.CancelledError:
            if message in self._running:  # Something it awaited was cancelled, not it.
                raise RuntimeError("the handler was cancelled") from None
            raise

    def _succeed(self, message: LeasedMessage) -> None:
        if self._running.pop(message, None) and not message._settled:
            self._settler.ack(message)

    def _hooks(self, message: LeasedMessage) -> AbstractContextManager[object]:
        if not self._around:
            return _NO_HOOKS
        with ExitStack() as hooks:
            for around in self._around:
                hooks.enter_context(around(message))
            return hooks.pop_all()

    def _fail(self, message: LeasedMessage, text: str, error: Exception | None = None) -> None:
        if self._running.pop(message, None):
            fields = {"queue": message.queue, "id": message.id, "attempt": message.attempt}
            log.warning("handler failed", extra={**fields, "error": text}, exc_info=error)
            if not message._settled:
                self._settler.nack(message, text)

    async def _watch(self, timeout: float) -> None:
        """A thread cannot be stopped, so one that overruns loses its message and carries on."""
        while True:
            now = time.monotonic()
            for message, began in self._running.copy().items():
                if now - began >= timeout:
                    self._fail(message, f"TimeoutError: {self._overran()}")
            oldest = min(self._running.copy().values(), default=now)
            await asyncio.sleep(max(0.01, oldest + timeout - now))

    def _overran(self) -> str:
        return f"the handler ran past its timeout of {self._handler.timeout:g} s"


def _check_ran(result: object) -> None:
    """Calling some kinds of function runs none of their code, which must not pass for success."""
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError("the handler returned a coroutine; make it `async def`")
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("the handler returned a generator; a handler must not yield")


def _in_thread(work: Callable[[], None]) -> "asyncio.Future[None]":
    """On a daemon thread, so that a stuck handler cannot keep the process from exiting."""
    outcome: Future[None] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    threading.Thread(target=run, name="headrace-handler", daemon=True).start()
    return asyncio.wrap_future(outcome)
