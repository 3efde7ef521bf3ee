"""The threads or tasks that run one handler.

Each of these runners takes a message or a batch, calls the handler and settles what it took. They
are started, watched and drained from the background loop, which no handler can block. A runner that
passes the timeout and cannot be cancelled is abandoned: its messages are nacked, and a new one
takes its place.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from contextvars import Context
from functools import partial
from itertools import takewhile
from operator import is_not
from typing import Any

from headrace.client import background_loop
from headrace.client.async_client import AsyncClient
from headrace.client.message import LeasedMessage
from headrace.client.subscription import wait_closed_async
from headrace.client.subscription_stream import SubscriptionStream
from headrace.errors import InvalidArgument
from headrace.worker import process
from headrace.worker.attempt import Attempt, GeneratorsFor, Middleware
from headrace.worker.batching import BatchBuffer
from headrace.worker.failure_log import Failure, FailureLog
from headrace.worker.handler import Handler, Invoker, LoopBlocked
from headrace.worker.safe_logging import log_safely
from headrace.worker.settling import AckBatcher, AsyncMessage, Message, failed_call
from headrace.worker.stuck_handlers import StuckHandlers
from headrace.worker.subscription_client import SubscriptionClient

_NO_MIDDLEWARE = nullcontext()
_POLL_SECONDS = 0.01
_QUIET_DRAIN_SECONDS = 2
_STILL_DRAINING = "waiting for handlers; a second signal would cost their messages an attempt"
_CANCEL_SECONDS = 1.0  # For a cancelled task to end, before it is abandoned.
SIGNAL_SECONDS = 0.25  # For the worker to hear a signal that has already killed a child.
_REPORT_SECONDS = 3.0  # For middleware and logs to see a timeout, before the nack goes anyway.
_BETWEEN_ATTEMPTS_SECONDS = 1.0


class HandlerPool:
    """Serves one queue. It is made on the worker's event loop, where its tasks run."""

    def __init__(
        self,
        handler: Handler,
        default_concurrency: int,
        client: AsyncClient,
        stuck_handlers: StuckHandlers,
        generators_for: GeneratorsFor,
    ) -> None:
        concurrency = handler.processes or handler.concurrency
        self.size = default_concurrency if concurrency is None else concurrency
        capacity = self.size * (handler.batch or 1)
        prefetch = capacity if handler.prefetch is None else handler.prefetch
        if not 1 <= self.size <= prefetch:
            raise InvalidArgument("concurrency must be at least 1, and prefetch at least that")
        if handler.batch and prefetch < handler.batch:
            raise InvalidArgument("prefetch must be at least batch, or no batch could fill")
        self.queue = handler.queue
        self.runs_tasks = handler.is_async and not handler.processes
        self.on_duration: Callable[[float], None] | None = None
        self._handler = handler
        self._stuck_handlers = stuck_handlers
        self._loop = asyncio.get_running_loop()
        self.invoker = Invoker(handler, stuck_handlers)
        self._pid = background_loop.pid
        self._generators_for = generators_for
        self._message_class = AsyncMessage if self.runs_tasks else Message
        batches = None
        if handler.batch:
            batches = BatchBuffer(handler.batch, handler.linger, self._begin_batch)
        self.stream = SubscriptionStream(
            client._endpoint, handler.queue, prefetch, handler.lease, self._unpack, batches
        )
        self.stream.also_renew = lambda: list(self._running)
        self.stream.buffer.on_take = self._begin
        self._client = SubscriptionClient(self.stream, client, self._attempt_at)
        self._ack_batcher = AckBatcher(self._client)
        self._failures = FailureLog(handler, self._client)
        self._stopping = threading.Event()
        self._running: dict[LeasedMessage, Attempt] = {}
        self._runners: set[asyncio.Future[None]] = set()  # Abandoned ones too, until they return.
        self._watchers: set[asyncio.Task[None]] = set()

    # For any thread

    def begin_no_more(self) -> None:
        self.stream.buffer.close()
        self._stopping.set()

    def attempts(self) -> list[Attempt]:
        attempts = list(self._running.values())
        return list(dict.fromkeys(attempts)) if self._handler.batch else attempts

    @property
    def is_ready(self) -> bool:
        return self.stream.is_connected

    def has_moving_slot(self) -> bool:
        """Whether some runner waits for a message, or is within its timeout."""
        if self.stream.buffer.unpolled_seconds < _BETWEEN_ATTEMPTS_SECONDS:
            return True
        return any(each.deadline > time.monotonic() for each in self.attempts())

    def outcomes(self) -> dict[str, int]:
        """How many messages have ended in each way."""
        return dict(self._client.outcomes)

    def child_deaths(self) -> dict[str, int]:
        """By cause."""
        return {}

    # On the background loop

    async def start(self, context: Context) -> None:
        """Async handlers see the variables of this context."""
        self._context = context
        await self._subscribe()
        fields = {"queue": self.queue, "concurrency": self.size}
        await _log(logging.INFO, "working", **fields)
        for _ in range(self.size):
            self._add_runner()
        if self._handler.timeout is not None:
            self._watch(self._enforce_timeout(self._handler.timeout))

    async def until_idle(self) -> None:
        """Until no handler is at work, and the broker has heard how each message ended.

        An ack that waits for room does not count, since that may take a pool which is now paused.
        """
        while self.stream.buffer.has_more or not all(each.is_paused for each in self.attempts()):
            await asyncio.sleep(_POLL_SECONDS)
        await wait_closed_async(self._ack_batcher.flush())

    async def drain(self, timeout: float) -> None:
        self.begin_no_more()
        self.stream.suspend()
        deadline = time.monotonic() + timeout
        quiet_until = time.monotonic() + _QUIET_DRAIN_SECONDS
        if quiet_until < deadline and await self._running_at(quiet_until):
            await _log(logging.INFO, _STILL_DRAINING, queue=self.queue, drain_timeout=timeout)
        if unfinished := await self._running_at(deadline):
            await _log(logging.WARNING, "left messages unfinished", count=unfinished)
        for attempt in self.attempts():
            # Left to the connection's end, they would count as messages that killed their worker.
            for message in attempt.messages if attempt.end() else []:
                if not message._settled:
                    self._ack_batcher.release(message)
            self._cancel(attempt)
        self._running.clear()
        for watcher in self._watchers:
            watcher.cancel()
        await wait_closed_async(self._ack_batcher.flush())
        await wait_closed_async(self.stream.close())

    async def until_children_exit(self) -> None:
        """A pool of threads or tasks has none."""

    async def _running_at(self, deadline: float) -> int:
        """How many handlers are running at that time. Returns sooner if none is."""
        while self._running and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        return len(self._running)

    async def _subscribe(self) -> None:
        await asyncio.wrap_future(self.stream.start())
        self.stream.buffer.check()

    def _unpack(self, packed: bytes) -> list[Any]:
        return self._message_class._unpack(packed, self._client)

    def _add_runner(self) -> None:
        def start_task() -> None:
            self._keep(asyncio.create_task(self._work_async(), context=self._context.copy()))

        if self.stream.buffer.closed:
            return
        if self.runs_tasks:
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
                due = attempt.deadline + (_CANCEL_SECONDS if attempt.task else 0)
                if due > now:
                    next_check = min(next_check, due)
                else:
                    next_check = now
                    self._time_out(attempt)
            await asyncio.sleep(max(_POLL_SECONDS, next_check - now))

    def _time_out(self, attempt: Attempt) -> None:
        if attempt.end():
            self._watch(self._abandon(attempt))

    async def _abandon(self, attempt: Attempt) -> None:
        error = self.invoker.timeout_error(attempt).with_traceback(attempt.current_traceback())
        failure = Failure(error, is_excused=isinstance(error, LoopBlocked))

        def report() -> None:
            self._failures.raised(attempt.messages, failure)
            if attempt.middleware:
                try:
                    attempt.middleware.abort(error)
                except BaseException as other:
                    log_safely(logging.WARNING, "around_message failed at a timeout", other)

        await asyncio.wait([background_loop.in_thread(report)], timeout=_REPORT_SECONDS)
        self._settle(attempt, dict.fromkeys(attempt.messages, failure))
        if attempt.task:
            self._cancel(attempt)
            self._stuck_handlers.check_loop(attempt)
        self._stuck_handlers.check_stuck(self.queue, len(self._runners) + 1 - self.size, self.size)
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
            if self._has_earlier_run(attempt) and not self._wait_for_earlier_run(attempt).result():
                return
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
            if self._has_earlier_run(attempt) and not await asyncio.wrap_future(
                self._wait_for_earlier_run(attempt)
            ):
                return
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
            if error is None and not _needs_review(attempt):
                in_time = self._finish(attempt, None)
            else:  # Logging may block, and so may the wait for the handler's own call.
                in_time = await background_loop.in_thread(self._finish, attempt, error)
            if not in_time:
                return
            await asyncio.sleep(0)  # A handler that never waits must not starve the others.

    def _has_earlier_run(self, attempt: Attempt) -> bool:
        """A message comes again if its lease is lost, although its handler may still be at work."""
        if len(self._running) == 1 or (attempt.message.deliveries == 1 and not self._handler.batch):
            return False
        if not (ids := {each.id for each in attempt.messages if each.deliveries > 1}):
            return False
        earlier = takewhile(partial(is_not, attempt), self.attempts())
        return any(message.id in ids for each in earlier for message in each.messages)

    def _wait_for_earlier_run(self, attempt: Attempt) -> Future[bool]:
        """The future says whether the attempt may still begin."""

        async def wait() -> bool:
            with attempt.timeout_paused():
                while not attempt.has_ended and self._has_earlier_run(attempt):
                    await asyncio.sleep(_POLL_SECONDS)
            return not attempt.has_ended

        return background_loop.submit(wait())

    def _begin(self, message: LeasedMessage) -> None:
        middleware = Middleware.of(self._generators_for, message)
        timeout_for = self._handler.timeout_for
        timeout = timeout_for(message) if timeout_for else self._handler.timeout
        self._running[message] = Attempt([message], message, middleware, timeout)

    def _begin_batch(self, messages: list[LeasedMessage]) -> None:
        argument = list(messages)  # The handler may change it.
        middleware = Middleware.of(self._generators_for, argument)
        attempt = Attempt(messages, argument, middleware, self._handler.timeout)
        self._running.update(dict.fromkeys(messages, attempt))

    def _attempt_at(self, message: LeasedMessage | None) -> Attempt | None:
        return None if message is None else self._running.get(message)

    def _finish(self, attempt: Attempt, error: BaseException | None) -> bool:
        """The timeout still applies, since an exception's text and the log are the app's code."""
        went_well = error is None and not _needs_review(attempt)
        failures = {} if went_well else self._review(attempt, error)
        if in_time := attempt.end():
            self._settle(attempt, failures)
        return in_time

    def _review(
        self, attempt: Attempt, error: BaseException | None
    ) -> dict[LeasedMessage, Failure]:
        """Log what went wrong, and say which messages have failed. It may block."""
        failed_calls = [(each, failed_call(each)) for each in attempt.messages]
        failures = {}
        if error is not None and not attempt.has_ended:
            failure = Failure(error, self._is_excused(error))
            self._failures.raised(attempt.messages, failure)
            failures = dict.fromkeys(attempt.messages, failure)
            if len(attempt.messages) == 1:
                return failures  # That record tells of its refusal too.
        for message, refused in failed_calls:
            if refused is not None and not (message in failures or attempt.has_ended):
                failures[message] = Failure(refused, self._is_excused(refused))
                self._failures.raised([message], failures[message])
            elif message._refusal is not None:
                self._failures.refused(message, message._refusal)
        return failures

    def _is_excused(self, error: BaseException) -> bool:
        if process.tells_of_a_stopped_child(error):
            return self._stopping.wait(SIGNAL_SECONDS)
        return isinstance(error, LoopBlocked)

    def _settle(self, attempt: Attempt, failures: dict[LeasedMessage, Failure]) -> None:
        if self.on_duration:
            self.on_duration(time.monotonic() - attempt.began_at)
        for message in attempt.messages:
            if message._settled:
                pass
            elif message in failures:
                self._settle_failed(message, failures[message], len(attempt.messages) > 1)
            else:
                self._ack_batcher.ack(message)
            self._running.pop(message, None)

    def _settle_failed(self, message: LeasedMessage, failure: Failure, in_batch: bool) -> None:
        if failure.is_excused:
            self._ack_batcher.release(message)
        elif in_batch and self._failures.may_be_last_attempt(message):
            self._ack_batcher.defer(message)  # Only one that fails alone is dead-lettered.
        elif retries_for := self._handler.retries_for:
            self._ack_batcher.retry(message, failure.nack_text, retries_for(message))
        else:
            self._ack_batcher.nack(message, failure.nack_text)


def _needs_review(attempt: Attempt) -> bool:
    """Whether there is a refusal to log, or a call by the handler that has not gone through."""
    for message in attempt.messages:
        if not (message._delivery.settlements or message._delivery.refusals):
            continue  # This is the usual case, and quicker to see.
        settlement = message._settlement
        if message._refusal or (settlement and not (settlement.done.done() and message._settled)):
            return True
    return False


async def _log(level: int, event: str, **fields: object) -> None:
    """The application's log handlers may block, and the background loop must not."""
    await asyncio.wait([background_loop.in_thread(log_safely, level, event, **fields)], timeout=1)
