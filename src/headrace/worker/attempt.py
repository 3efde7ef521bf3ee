"""One run of a handler on one message, and the `around_message` generators that wrap it."""

import asyncio
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from contextvars import Context, Token, copy_context
from types import FrameType, TracebackType
from typing import Any

from headrace.client.message import LeasedMessage

Around = Callable[[Any], AbstractContextManager[object]]


class Middleware:
    """A context manager around a handler, which another thread can leave if the handler hangs.

    A context variable can be reset only in the context that set it, and a hung thread never leaves
    its own. So the generators have a context to themselves, and values are copied to and from it.
    """

    def __init__(self, generators: list[Around], message: object) -> None:
        self._generators = generators
        self._message = message
        self._context = copy_context()
        self._left = threading.Lock()
        self._stack: ExitStack | None = None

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
                stack.enter_context(around(self._message))
            return stack.pop_all()

    def _take_stack(self) -> ExitStack | None:
        return self._stack if self._stack and self._left.acquire(blocking=False) else None


def _set_all(values: Context) -> list[Token[Any]]:
    return [variable.set(value) for variable, value in values.items()]


class Attempt:
    """One run of a handler, made on the thread that will run it.

    The runner and the timeout both try to end it. The first to do so settles its message.
    """

    __slots__ = (
        "_ended",
        "began",
        "blocked_by",
        "blocked_seconds",
        "message",
        "middleware",
        "task",
        "thread",
    )

    def __init__(self, message: LeasedMessage, middleware: Middleware | None) -> None:
        self.message = message
        self.middleware = middleware
        self.began = time.monotonic()
        self.thread = threading.get_ident()
        self.task: asyncio.Task[Any] | None = None
        self.blocked_seconds = 0.0  # For which other code kept it off the event loop.
        self.blocked_by: str | None = None  # The queue whose handler did that, if it is known.
        self._ended = threading.Lock()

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


def stack_of(thread: int) -> TracebackType | None:
    frames = []
    frame = sys._current_frames().get(thread)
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
