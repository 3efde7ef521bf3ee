"""The threads or tasks that run one handler.

Each of these runners takes a message, calls the handler and settles the message. They are started,
watched and drained from the background loop, which no handler can block. A runner that passes the
timeout and cannot be cancelled is abandoned: its message is nacked, and a new one takes its place.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Coroutine
from contextlib import nullcontext, suppress
from contextvars import Context
from typing import Any

from headrace.client import background_loop
from headrace.client.async_client import AsyncClient
from headrace.client.message import LeasedMessage
from headrace.client.subscription import wait_closed_async
from headrace.client.subscription_stream import SubscriptionStream
from headrace.errors import InvalidArgument
from headrace.worker import process
from headrace.worker.attempt import Around, Attempt, Middleware
from headrace.worker.failure_log import Failure, FailureLog, log_safely
from headrace.worker.handler import Handler, Invoker, LoopBlocked
from headrace.worker.settling import AckBatcher, AsyncMessage, Message, SubscriptionClient
from headrace.worker.stuck_handlers import StuckHandlers

_NO_MIDDLEWARE = nullcontext()
_POLL_SECONDS = 0.01
_CANCEL_SECONDS = 1.0  # For a cancelled task to end, before it is abandoned.
_SIGNAL_SECONDS = 0.25  # For the worker to hear a signal that has already killed a child.
_REPORT_SECONDS = 3.0  # For middleware and logs to see a timeout, before the nack goes anyway.


class HandlerPool:
    """Serves one queue. It is made on the worker's event loop, where its tasks run."""

    def __init__(
        self,
        handler: Handler,
        default_concurrency: int,
        generators: list[Around],
        client: AsyncClient,
        stuck_handlers: StuckHandlers,
    ) -> None:
        self._size = default_concurrency if handler.concurrency is None else handler.concurrency
        prefetch = self._size if handler.prefetch is None else handler.prefetch
        if not 1 <= self._size <= prefetch:
            raise InvalidArgument("concurrency must be at least 1, and prefetch at least that")
        self._handler = handler
        self._generators = generators
        self._stuck_handlers = stuck_handlers
        self._loop = asyncio.get_running_loop()
        self.invoker = Invoker(handler, stuck_handlers)
        self._pid = background_loop.pid
        self._message_class = AsyncMessage if handler.is_async else Message
        self.stream = SubscriptionStream(
            client._endpoint, handler.queue, prefetch, handler.lease, self._unpack
        )
        self.stream.also_renew = lambda: list(self._running)
        self.stream.buffer.on_take = self._begin
        self._client = SubscriptionClient(self.stream, client)
        self._ack_batcher = AckBatcher(self._client)
        self._failures = FailureLog(handler.queue, self._client)
        self._stopping = threading.Event()
        self._running: dict[LeasedMessage, Attempt] = {}
        self._runners: set[asyncio.Future[None]] = set()  # Abandoned ones too, until they return.
        self._watchers: set[asyncio.Task[None]] = set()

    # For any thread

    def begin_no_more(self) -> None:
        self.stream.buffer.close()
        self._stopping.set()

    def attempts(self) -> list[Attempt]:
        return list(self._running.values())

    # On the background loop

    async def start(self, context: Context) -> None:
        """Async handlers see the variables of this context."""
        self._context = context
        await asyncio.wrap_future(self.stream.start())
        self.stream.buffer.check()
        fields = {"queue": self._handler.queue, "concurrency": self._size}
        await _log(logging.INFO, "working", **fields)
        for _ in range(self._size):
            self._add_runner()
        if self._handler.timeout is not None:
            self._watch(self._enforce_timeout(self._handler.timeout))

    async def until_idle(self) -> None:
        """Until no message is in hand, and the broker has heard how each one ended."""
        while self.stream.buffer.has_more or self._running:
            await asyncio.sleep(_POLL_SECONDS)
        await wait_closed_async(self._ack_batcher.flush())

    async def drain(self, timeout: float) -> None:
        self.begin_no_more()
        self.stream.suspend()
        deadline = time.monotonic() + timeout
        while self._running and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        if unfinished := self.attempts():
            await _log(logging.WARNING, "left messages unfinished", count=len(unfinished))
        for attempt in self.attempts():
            # Left to the connection's end, it would count as a message that killed its worker.
            if attempt.end() and not attempt.message._settled:
                self._ack_batcher.release(attempt.message)
            self._cancel(attempt)
        self._running.clear()
        for watcher in self._watchers:
            watcher.cancel()
        await wait_closed_async(self._ack_batcher.flush())
        await wait_closed_async(self.stream.close())

    def _unpack(self, packed: bytes) -> list[Any]:
        return self._message_class._unpack(packed, self._client)

    def _add_runner(self) -> None:
        def start_task() -> None:
            self._keep(asyncio.create_task(self._work_async(), context=self._context.copy()))

        if self.stream.buffer.closed:
            return
        if self._handler.is_async:
            self._loop.call_soon_threadsafe(start_task)
        else:
            self._keep(asyncio.wrap_future(background_loop.start_thread(self._work)))

    def _keep(self, runner: asyncio.Future[None]) -> None:
        def ended(_: object) -> None:
            self._runners.discard(runner)
            if runner.cancelled():  # By a handler, which was not waiting at the time.
                self._add_runner()
            elif error := runner.exception():
                self._stuck_handlers.fail(error)

        self._runners.add(runner)
        runner.add_done_callback(ended)

    def _watch(self, work: Coroutine[Any, Any, None]) -> None:
        self._watchers.add(watcher := asyncio.create_task(work))
        watcher.add_done_callback(self._watchers.discard)

    async def _enforce_timeout(self, timeout: float) -> None:
        while True:
            now = time.monotonic()
            next_check = now + timeout
            for attempt in self.attempts():
                due = attempt.began + timeout + (_CANCEL_SECONDS if attempt.task else 0)
                if due > now:
                    next_check = min(next_check, due)
                elif attempt.end():
                    self._watch(self._abandon(attempt))
            await asyncio.sleep(max(_POLL_SECONDS, next_check - now))

    async def _abandon(self, attempt: Attempt) -> None:
        error = self.invoker.timeout_error(attempt).with_traceback(attempt.current_traceback())
        failure = Failure(error, is_excused=isinstance(error, LoopBlocked))

        def report() -> None:
            self._failures.raised(attempt.message, failure)
            if attempt.middleware:
                try:
                    attempt.middleware.abort(error)
                except BaseException as other:
                    log_safely(logging.WARNING, "around_message failed at a timeout", other)

        await asyncio.wait([background_loop.in_thread(report)], timeout=_REPORT_SECONDS)
        self._settle(attempt, failure)
        if attempt.task:
            self._cancel(attempt)
            self._stuck_handlers.check_loop(attempt)
        self._stuck_handlers.check_stuck(
            self._handler.queue, len(self._runners) + 1 - self._size, self._size
        )
        try:
            self._add_runner()
        except RuntimeError as no_thread:
            self._stuck_handlers.fail(no_thread)

    def _cancel(self, attempt: Attempt) -> None:
        if attempt.task:
            with suppress(RuntimeError):  # Its loop has closed.
                self._loop.call_soon_threadsafe(attempt.task.cancel)

    # On a runner. Each returns if its attempt was ended for it, since it has then been replaced.

    def _work(self) -> None:
        while attempt := self._attempt_at(self.stream.get(None)):
            error = None
            try:
                with attempt.middleware or _NO_MIDDLEWARE:
                    self.invoker.call(attempt)
            except BaseException as raised:
                error = raised
            if background_loop.pid != self._pid:
                process.exit_forked_child(error)
            if not self._finish(attempt, error):
                return

    async def _work_async(self) -> None:
        while attempt := self._attempt_at(await self.stream.get_async(None)):
            attempt.move_to_current_task()
            error = None
            try:
                with attempt.middleware or _NO_MIDDLEWARE:
                    await self.invoker.call_async(attempt)
            except BaseException as raised:
                error = raised
            if background_loop.pid != self._pid:
                process.exit_forked_child(error)
            if attempt.has_ended:
                return
            if error is None and not _needs_a_thread(attempt.message):
                in_time = self._finish(attempt, None)
            else:  # Logging may block, and so may the wait for the handler's own call.
                in_time = await background_loop.in_thread(self._finish, attempt, error)
            if not in_time:
                return
            await asyncio.sleep(0)  # A handler that never waits must not starve the others.

    def _begin(self, message: LeasedMessage) -> None:
        middleware = Middleware(self._generators, message) if self._generators else None
        self._running[message] = Attempt(message, middleware)

    def _attempt_at(self, message: LeasedMessage | None) -> Attempt | None:
        return None if message is None else self._running.get(message)

    def _finish(self, attempt: Attempt, error: BaseException | None) -> bool:
        """The timeout still applies, since an exception's text and the log are the app's code."""
        message, failure = attempt.message, None
        if settlement := message._settlement:
            refused = settlement.done.exception()  # This waits, if the handler did not.
            if error is None and not (settlement.is_ack or message._settled):
                error = refused  # A handler that meant no ack never gets one.
        if error is not None and not attempt.has_ended:
            self._failures.raised(message, failure := Failure(error, self._is_excused(error)))
        elif message._refusal is not None:
            self._failures.refused(message, message._refusal)
        if in_time := attempt.end():
            self._settle(attempt, failure)
        return in_time

    def _is_excused(self, error: BaseException) -> bool:
        if process.tells_of_a_stopped_child(error):
            return self._stopping.wait(_SIGNAL_SECONDS)
        return isinstance(error, LoopBlocked)

    def _settle(self, attempt: Attempt, failure: Failure | None) -> None:
        message = attempt.message
        if not message._settled:
            if not failure:
                self._ack_batcher.ack(message)
            elif failure.is_excused:
                self._ack_batcher.release(message)
            else:
                self._ack_batcher.nack(message, failure.nack_text)
        self._running.pop(message, None)


def _needs_a_thread(message: LeasedMessage) -> bool:
    """Whether there is a refusal to log, or a call by the handler that has not gone through."""
    if (settlement := message._settlement) and not (settlement.done.done() and message._settled):
        return True
    return message._refusal is not None


async def _log(level: int, event: str, **fields: object) -> None:
    """The application's log handlers may block, and the background loop must not."""
    await asyncio.wait([background_loop.in_thread(log_safely, level, event, **fields)], timeout=1)
