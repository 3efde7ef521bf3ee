"""One run of a handler on one message."""

import asyncio
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from headrace.client.message import LeasedMessage
from headrace.worker.middleware import Middleware


class Attempt:
    """Made by the thread that will run it. Whoever ends it first settles its message."""

    __slots__ = ("_ended", "began", "message", "middleware", "task", "thread")

    def __init__(self, message: LeasedMessage, middleware: Middleware | None) -> None:
        self.message = message
        self.middleware = middleware
        self.began = time.monotonic()
        self.thread = threading.get_ident()
        self.task: asyncio.Task[Any] | None = None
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

    def whereabouts(self) -> TracebackType | None:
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
