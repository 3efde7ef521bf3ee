"""What runs inside a child: the hooks, and then the handler on each piece of work.

The main thread runs all of the application's code. A plain handler is called outside the event
loop, and a coroutine on it. Once the loop is in use it also runs between messages, so that the
connections and tasks which the hooks began stay alive.
"""

import asyncio
import faulthandler
import logging
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import Context, copy_context
from types import FrameType, TracebackType
from typing import Any, NamedTuple, NoReturn

from headrace import errors
from headrace.client import background_loop
from headrace.client.blocking_client import Client
from headrace.client.message import LeasedMessage
from headrace.client.protocol import Operation, pack
from headrace.worker import hooks, process, tracing
from headrace.worker.attempt import Attempt, GeneratorsFor, Middleware, stack_at
from headrace.worker.children.channel import Call, Channel, Done, Raised, Reply, Work, is_readable
from headrace.worker.children.fork_server import STACK_SEPARATOR, TIMEOUT_SIGNAL, Inheritance
from headrace.worker.failure_log import Failure
from headrace.worker.handler import Handler
from headrace.worker.safe_logging import log_safely
from headrace.worker.settling import AsyncMessage, Message, failed_call

_BUSY_SECONDS = 0.001  # Work that comes this soon is not worth starting the loop to wait for.


class Application(NamedTuple):
    """What a child needs of its copy of the worker."""

    startup: list[hooks.Hook]
    shutdown: list[hooks.Hook]
    generators_for: GeneratorsFor
    client: Callable[[], Client]
    is_stopping: Callable[[], bool]


class HandlerHost:
    def __init__(self, handler: Handler, application: Application, given: Inheritance) -> None:
        self._handler = handler
        self._application = application
        self._given = given
        self._pid = os.getpid()
        self._channel = Channel(given.channel)
        self._calls = _RelayedCalls(self._channel, application.client)
        self._loop = asyncio.new_event_loop()
        self._uses_loop = False
        self._message_class = AsyncMessage if handler.is_async else Message
        self._delivered: list[Any] = []  # The messages of the latest delivery.
        self._attempt: Attempt | None = None

    def run(self) -> None:
        process.ignore_stop_signals()
        asyncio.set_event_loop(self._loop)
        context = copy_context()
        if error := self._run_on_loop(hooks.call_all(self._application.startup), context):
            self._channel.send(Done(_describe(error)))
            return
        self._uses_loop = bool(asyncio.all_tasks(self._loop))
        self._report_stack_at_death()  # After the hooks, which may point `faulthandler` elsewhere.
        self._channel.send(Done())
        while isinstance(work := self._next_work(), Work):
            self._channel.send(context.run(self._do, work))
        if error := self._run_on_loop(hooks.call_all(self._application.shutdown), context):
            log_safely(logging.ERROR, "on_shutdown failed in a child process", error)
        tracing.flush()
        logging.shutdown()

    def _next_work(self) -> object:
        if self._uses_loop and not is_readable(self._channel, _BUSY_SECONDS):
            self._run_on_loop(self._until_readable())
        return self._channel.receive()

    async def _until_readable(self) -> None:
        readable = asyncio.Event()
        self._loop.add_reader(self._channel, readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(self._channel)

    def _do(self, work: Work) -> Done:
        self._given.works_begun[0] += 1
        messages = self._calls.messages = self._unpack(work)
        argument = list(messages) if self._handler.batch else messages[0]
        middleware = Middleware.of(self._application.generators_for, argument)
        attempt = self._attempt = Attempt(messages, argument, middleware, timeout=None)
        done = Done()
        try:
            with middleware or nullcontext():
                if coroutine := self._handler.call(attempt):
                    self._await(attempt, coroutine)
        except BaseException as error:
            self._exit_if_forked(error)
            done.raised = _describe(error)
        self._exit_if_forked(None)
        self._calls.finish()
        self._attempt = None
        for position, message in enumerate(messages):
            if refusal := failed_call(message):
                done.failed_calls[position] = _describe(refusal)
            elif message._settled:
                done.settled.append(position)
        done.stops_worker = self._application.is_stopping()
        process.flush_output()  # A later crash would lose it.
        return done

    def _unpack(self, work: Work) -> list[LeasedMessage]:
        messages = []
        for packed, start, stop in work.ranges:
            if packed is not None:
                self._delivered = self._message_class._unpack(packed, self._calls)
            messages += self._delivered[start:stop]
        return messages

    def _await(self, attempt: Attempt, coroutine: Coroutine[Any, Any, object]) -> None:
        async def run() -> None:
            attempt.move_to_current_task()
            try:
                result = await coroutine
                while isinstance(result, Coroutine):
                    result = await result
            except asyncio.CancelledError as error:
                raise RuntimeError("the handler was cancelled") from error

        self._uses_loop = True
        if (error := self._run_on_loop(run())) is not None:
            raise error

    def _run_on_loop(
        self, work: Coroutine[Any, Any, None], context: Context | None = None
    ) -> BaseException | None:
        """Returns what the work raised, since a task would not pass on every kind as it is."""

        async def run() -> BaseException | None:
            try:
                await work
            except BaseException as error:
                return error
            return None

        task = self._loop.create_task(run(), context=context)
        while not task.done():
            try:
                self._loop.run_until_complete(task)
            except (SystemExit, KeyboardInterrupt) as error:
                log_safely(logging.WARNING, "a task tried to exit", error)
        return task.result()

    def _exit_if_forked(self, error: BaseException | None) -> None:
        if background_loop.pid != self._pid:
            process.exit_forked_child(error)

    def _report_stack_at_death(self) -> None:
        """`faulthandler` writes even from C code. If Python then gets to run, it says more."""
        pipe = self._given.stack_pipe
        faulthandler.enable(pipe, all_threads=False)
        signal.signal(TIMEOUT_SIGNAL, self._time_out)
        faulthandler.register(TIMEOUT_SIGNAL, pipe, all_threads=False, chain=True)

    def _time_out(self, number: int, frame: FrameType | None) -> NoReturn:
        """The handler never runs again. If anything here hangs, the fork server kills the child."""
        with suppress(BaseException):
            if attempt := self._attempt:
                is_suspended = attempt.task and not attempt.holds_loop
                stack = attempt.current_traceback() if is_suspended else stack_at(frame)
                error = TimeoutError("the handler ran past its timeout")
                error.__traceback__ = _within_handler(stack)
                text = Failure(error, is_excused=False).traceback
                os.write(self._given.stack_pipe, STACK_SEPARATOR + _encoded(text))
                if attempt.middleware:
                    attempt.middleware.abort(error)
        process.exit_forked_child(SystemExit(1))


class _RelayedCalls:
    """The client of a child's messages. It has the worker make each call that a handler asks for.

    One thread makes them, in order, so that a call takes effect whether or not it is awaited.
    """

    def __init__(self, channel: Channel, own_client: Callable[[], Client]) -> None:
        self.messages: list[LeasedMessage] = []  # Those of the work in hand.
        self._channel = channel
        self._own_client = own_client
        self._pid = os.getpid()
        self._thread = ThreadPoolExecutor(1, "headrace-calls")
        self._was_used = False
        self._exchanging = threading.Lock()

    def start(self, operation: Operation[None], message: LeasedMessage) -> Future[None]:
        if background_loop.pid != self._pid:  # The handler has forked, and the channel is not ours.
            return background_loop.start_thread(lambda: self._own_client()._run(operation))
        self._was_used = True
        return self._thread.submit(self._relay, operation, message)

    def finish(self) -> None:
        """Wait for the calls that were started. The worker hears of no later one."""
        if self._was_used:
            self._was_used = False
            self._thread.submit(lambda: None).result()
        with self._exchanging:  # A thread that the handler left behind may be making a call.
            self.messages = []

    def _relay(self, operation: Operation[None], message: LeasedMessage) -> None:
        with self._exchanging:
            if message in self.messages:
                self._exchange(operation, message)
                return
        self._own_client()._run(operation)

    def _exchange(self, operation: Operation[None], message: LeasedMessage) -> None:
        command = next(operation)
        request = b"".join(pack(command.words))
        self._channel.send(Call(self.messages.index(message), request, command.once))
        if not isinstance(reply := self._channel.receive(), Reply):
            raise errors.Unavailable("the worker has gone")
        if reply.error is None:
            next(operation, None)
            return
        message._delivery.settled[message._index] = reply.is_settled
        error = errors.from_code(*reply.error)
        if isinstance(error, errors.LeaseLost):
            error.receipts, error.ids = [message.receipt], [message.id]
        raise error


def _within_handler(stack: TracebackType | None) -> TracebackType | None:
    """The frames from this module outwards only tell how the child was started."""
    inner = stack
    while stack:
        if stack.tb_frame.f_code.co_filename == __file__:
            inner = stack.tb_next
        stack = stack.tb_next
    return inner


def _describe(error: BaseException) -> Raised:
    failure = Failure(error, is_excused=False)
    texts = (failure.summary, failure.traceback, failure.for_log)
    summary, traceback, for_log = (_encoded(each).decode() for each in texts)
    return Raised(summary, traceback, for_log, process.tells_of_a_stopped_child(error))


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
