"""Messages that have been pushed and not yet taken, between the background thread and the app."""

import asyncio
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from headrace.client.message import LeasedMessage

M = TypeVar("M", bound=LeasedMessage)


class PrefetchBuffer(Generic[M]):
    def __init__(self) -> None:
        self.closed = False
        self.on_take: Callable[[M], None] | None = None  # So that a message is never nowhere.
        self._error: Exception | None = None
        self._messages: deque[M] = deque()
        self._lock = threading.RLock()
        self._waiters: dict[Callable[[], object], None] = {}
        self._visited_at = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._messages)

    @property
    def has_more(self) -> bool:
        with self._lock:
            return bool(self._messages) and not self.closed

    @property
    def awaited(self) -> bool:
        return bool(self._waiters) and not self.closed

    @property
    def neglected_for(self) -> float:
        """Seconds since the app last came for a message."""
        return 0 if self._waiters else time.monotonic() - self._visited_at

    def visit(self) -> None:
        self._visited_at = time.monotonic()

    def put(self, messages: list[M]) -> None:
        with self._lock:
            self._messages += messages
            self._wake()

    def waiting(self) -> list[M]:
        with self._lock:
            return list(self._messages)

    def remove(self, receipts: Collection[str] | None = None) -> list[M]:
        """Take these out, or all."""
        with self._lock:
            messages, self._messages = list(self._messages), deque()
            if receipts is None:
                return messages
            self._messages += [each for each in messages if each.receipt not in receipts]
            return [each for each in messages if each.receipt in receipts]

    def close(self, error: Exception | None = None) -> None:
        with self._lock:
            self.closed, self._error = True, self._error or error
            self._wake()

    def check(self) -> None:
        """Raise the error that closed the inbox, if one did."""
        if self._error:
            raise self._error

    def poll(self) -> M | None:
        with self._lock:
            self.visit()
            self.check()
            if not self._messages or self.closed:
                return None
            message = self._messages.popleft()
            if self.on_take:
                self.on_take(message)
            return message

    def get(self, timeout: float | None, ask: Callable[[], None]) -> M | None:
        """None if the time runs out or the inbox is closed. Calls `ask` whenever it must wait."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while (message := self.poll()) is None and not self.closed:
            # It wakes a thread sooner than an Event. gevent may replace it after we are imported.
            news: queue.SimpleQueue[None] = queue.SimpleQueue()
            self._watch(wake := partial(news.put, None))
            try:
                ask()
                news.get(timeout=None if deadline is None else max(0, deadline - time.monotonic()))
            except queue.Empty:
                break
            finally:
                self._stop_watching(wake)
        return message

    async def get_async(self, timeout: float | None, ask: Callable[[], None]) -> M | None:
        if (message := self.poll()) is not None:
            return message
        loop = asyncio.get_running_loop()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while (message := self.poll()) is None and not self.closed:
                    news = asyncio.Event()
                    self._watch(wake := partial(loop.call_soon_threadsafe, news.set))
                    try:
                        ask()
                        await news.wait()
                    finally:
                        self._stop_watching(wake)
        return message

    def _watch(self, wake: Callable[[], object]) -> None:
        with self._lock:
            self._waiters[wake] = None
            if self._messages or self.closed:
                wake()

    def _stop_watching(self, wake: Callable[[], object]) -> None:
        with self._lock:
            del self._waiters[wake]
            self.visit()

    def _wake(self) -> None:
        for wake in list(self._waiters):
            wake()
