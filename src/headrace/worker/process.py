"""The event loop of `Worker.run`, and the bounds on how long its process takes to end."""

import asyncio
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any

from headrace.client import background_loop
from headrace.client.subscription import PARTING_SECONDS
from headrace.worker import children, signals
from headrace.worker.failure_log import log_safely

_GRACE_SECONDS = 2.0  # For a step that takes no time unless a handler has left something running.


class Process:
    """Once it has been told to end, it exits by force when a step takes longer than is allowed."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._status: int | None = None
        self._patient_until = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def run(self, work: Coroutine[Any, Any, None], survive_exits: Callable[[], bool]) -> None:
        """Like `asyncio.run`, but it waits for no executor, and not for ever for any task."""
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        main = loop.create_task(work)
        try:
            while not main.done():
                try:
                    loop.run_until_complete(main)
                except (SystemExit, KeyboardInterrupt) as error:
                    # If a handler's subtask raises these, asyncio raises them here too.
                    if main.done() or not survive_exits():
                        raise
                    log_safely(logging.WARNING, "a task tried to exit", error)
        except BaseException:
            if self._status == 0:
                self._status = 1
            raise
        finally:
            try:
                self.allow(self._seconds_left() + _GRACE_SECONDS)
                loop.run_until_complete(self._end_tasks(main))
            finally:
                asyncio.set_event_loop(None)
                loop.close()
                self._bound_exit()

    def end(self, status: int, drain_timeout: float) -> None:
        """Safe from any thread. Unless the worker has failed, no step is cut before the timeout."""
        if self._status is None:
            self._status = status
            self._patient_until = 0 if status else time.monotonic() + drain_timeout
            self.allow(drain_timeout + 2 * PARTING_SECONDS + _GRACE_SECONDS)

    def allow(self, seconds: float = 0) -> None:
        """Begin a step that may take this long. Safe from any thread."""
        if self._status is not None:
            limit = max(seconds, self._seconds_left())
            background_loop.loop().call_soon_threadsafe(self._set_timer, limit)

    async def _end_tasks(self, main: asyncio.Task[None]) -> None:
        if not main.done():
            main.cancel()
            await asyncio.wait([main])
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=self._seconds_left())
        await asyncio.get_running_loop().shutdown_asyncgens()

    def _bound_exit(self) -> None:
        """The code after `run` takes as long as it likes, but not Python's wait for threads."""

        def exiting() -> None:
            if os.getpid() == self._pid:
                signals.make_fatal()
                self.allow()

        self.allow(math.inf)
        if self._status is not None:
            # `atexit` is too late: its functions run after that wait.
            threading._register_atexit(exiting)  # type: ignore[attr-defined]

    def _seconds_left(self) -> float:
        return max(_GRACE_SECONDS, self._patient_until - time.monotonic())

    def _set_timer(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        if seconds < math.inf:
            self._timer = background_loop.loop().call_later(seconds, self._force_exit)

    def _force_exit(self) -> None:
        def exit(_: object = None) -> None:
            os._exit(self._status or 0)

        def last_words() -> None:
            children.terminate()
            log_safely(logging.WARNING, "exiting without waiting for what is still running")
            sys.stdout.flush()

        background_loop.loop().call_later(1, exit)  # A stuck thread may hold the log's lock.
        background_loop.in_thread(last_words).add_done_callback(exit)
