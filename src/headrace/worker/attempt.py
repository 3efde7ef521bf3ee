"""One run of a handler, and the `around_message` generators that wrap it."""

import asyncio
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import Context, Token, copy_context
from types import FrameType, TracebackType
from typing import Any

from headrace.client.message import LeasedMessage

Around = Callable[[Any], AbstractContextManager[object]]
GeneratorsFor = Callable[[Any], list[Around]]
"""Chooses those that wrap one call of a handler, by what the handler is to be given."""


class Middleware:
    """A context manager around a handler, which another thread can leave if the handler hangs.

    A context variable can be reset only in the context that set it, and a hung thread never leaves
    its own. So the generators have a context to themselves, and values are copied to and from it.
    """

    def __init__(self, generators: list[Around], argument: object) -> None:
        self._generators = generators
        self._argument = argument
        self._context = copy_context()
        self._left = threading.Lock()
        self._stack: ExitStack | None = None

    @classmethod
    def of(cls, generators_for: GeneratorsFor, argument: object) -> "Middleware | None":
        return cls(generators, argument) if (generators := generators_for(argument)) else None

    def __enter__(self) -> None:
        stack = self._context.run(self._enter_all)
        self._tokens = _set_all(self._context)
        self._stack = stack

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        if not (stack := self._take_stack()):
            return False
        try:
            self._context.run(_set_all, copy_context())
            return self._context.run(stack.__exit__, kind, error, traceback)
        finally:
            for token in self._tokens:
                with suppress(ValueError):  # The garbage collector is closing a stuck coroutine.
                    token.var.reset(token)
            _set_all(self._context)

    def abort(self, error: BaseException) -> None:
        """Raise the error in each generator, in place of the handler."""
        if stack := self._take_stack():
            self._context.run(stack.__exit__, type(error), error, error.__traceback__)

    def _enter_all(self) -> ExitStack:
        with ExitStack() as stack:
            for around in self._generators:
                stack.enter_context(around(self._argument))
            return stack.pop_all()

    def _take_stack(self) -> ExitStack | None:
        return self._stack if self._stack and self._left.acquire(blocking=False) else None


def _set_all(values: Context) -> list[Token[Any]]:
    return [variable.set(value) for variable, value in values.items()]


class Attempt:
    """One run of a handler, made on the thread that will run it.

    The runner and the timeout both try to end it. The first to do so settles its messages.
    """

    __slots__ = (
        "_deadline",
        "_ended",
        "_limit",
        "_paused_at",
        "_pauses",
        "argument",
        "began_at",
        "blocked_by",
        "blocked_seconds",
        "message",
        "messages",
        "middleware",
        "task",
        "thread",
        "timeout",
    )

    def __init__(
        self,
        messages: list[LeasedMessage],
        argument: object,
        middleware: Middleware | None,
        timeout: float | None,
    ) -> None:
        self.messages = messages
        self.message = messages[0]
        self.argument = argument  # What the handler is given: the message, or a list of its own.
        self.began_at = time.monotonic()
        self.middleware = middleware
        self.timeout = timeout
        self.thread = threading.get_ident()
        self.task: asyncio.Task[Any] | None = None
        self.blocked_seconds = 0.0  # For which other code kept it off the event loop.
        self.blocked_by: str | None = None  # The queue whose handler did that, if it is known.
        self._ended = threading.Lock()
        self._deadline = math.inf if timeout is None else self.began_at + timeout
        self._paused_at: float | None = None
        self._pauses = 0  # Several of a batch's acks may wait at once.
        self._limit: asyncio.Timeout | None = None

    @property
    def deadline(self) -> float:
        """When it times out. While the timeout is paused, this recedes."""
        paused_at = self._paused_at
        return self._deadline + (0 if paused_at is None else time.monotonic() - paused_at)

    @property
    def is_paused(self) -> bool:
        return self._paused_at is not None

    def time_limit(self) -> asyncio.Timeout:
        """For its task to enter. It follows the deadline."""
        self._limit = asyncio.timeout_at(self._deadline_on_loop())
        return self._limit

    @contextmanager
    def timeout_paused(self) -> Iterator[None]:
        """Enter it on the background loop."""
        self._pauses += 1
        self._set_paused_at(time.monotonic())
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._set_paused_at(None)

    def move_to_current_task(self) -> None:
        self.thread, self.task = threading.get_ident(), asyncio.current_task()

    def end(self) -> bool:
        """True for the first caller only."""
        return self._ended.acquire(blocking=False)

    @property
    def has_ended(self) -> bool:
        return self._ended.locked()

    @property
    def holds_loop(self) -> bool:
        return self.task is not None and asyncio.current_task(self.task.get_loop()) is self.task

    def current_traceback(self) -> TracebackType | None:
        """Where it is at this moment. Safe from any thread."""
        if self.task is None or self.holds_loop:
            return stack_of(self.thread)
        return _as_traceback(list(_awaiting(self.task.get_coro()))[::-1])

    def _set_paused_at(self, now: float | None) -> None:
        self._deadline, self._paused_at = self.deadline, now
        if self.task:
            with suppress(RuntimeError):  # Its loop has closed.
                self.task.get_loop().call_soon_threadsafe(self._move_time_limit)

    def _move_time_limit(self) -> None:
        if self._limit:
            with suppress(RuntimeError):  # The task has left it.
                self._limit.reschedule(self._deadline_on_loop())

    def _deadline_on_loop(self) -> float | None:
        if self.is_paused or self._deadline == math.inf:
            return None
        return asyncio.get_running_loop().time() + self._deadline - time.monotonic()


def stack_of(thread: int) -> TracebackType | None:
    return stack_at(sys._current_frames().get(thread))


def stack_at(frame: FrameType | None) -> TracebackType | None:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return _as_traceback(frames)


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _as_traceback(innermost_first: list[FrameType]) -> TracebackType | None:
    traceback = None
    for frame in innermost_first:
        traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno or 0)
    return traceback
