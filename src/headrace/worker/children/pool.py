"""A handler pool whose runners each keep a child, and have it run the handler.

A runner takes a message only while it has a child that has started. So children that cannot start
spend no attempts, and the pool subscribes only once one has.
"""

import asyncio
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable

from headrace.backoff import Backoff
from headrace.client.async_client import AsyncClient
from headrace.errors import HeadraceError
from headrace.worker.attempt import Attempt
from headrace.worker.children.child_process import ChildProcess
from headrace.worker.children.fork_server import ForkServer
from headrace.worker.failure_log import FailedInChild
from headrace.worker.handler import Handler
from headrace.worker.handler_pool import SIGNAL_SECONDS, HandlerPool
from headrace.worker.safe_logging import log_safely
from headrace.worker.stuck_handlers import StuckHandlers

_RESTART_BACKOFF = Backoff(first_seconds=0.1, longest_seconds=5.0)
_IDLE_CHECK_SECONDS = 0.5
_KILL_SECONDS = 10.0  # For a runner to see its timed-out child die, before it is abandoned.


class ChildPool(HandlerPool):
    def __init__(
        self,
        handler: Handler,
        default_concurrency: int,
        client: AsyncClient,
        stuck_handlers: StuckHandlers,
        server: ForkServer,
        shutdown_seconds: float,
        stop_worker: Callable[[], None],
    ) -> None:
        # The generators run in each child, and so none is needed here.
        super().__init__(handler, default_concurrency, client, stuck_handlers, lambda _: [])
        self._server = server
        self._shutdown_seconds = shutdown_seconds
        self._stop_worker = stop_worker
        self._children: set[ChildProcess] = set()
        self._has_ever_started = False
        self._failing_runners: set[int] = set()  # Those whose latest child did not start.
        self._deaths: Counter[str] = Counter()
        self._counting = threading.Lock()

    # For any thread

    @property
    def is_ready(self) -> bool:
        return super().is_ready and len(self._failing_runners) < self.size

    def has_moving_slot(self) -> bool:
        """A child's hooks may take long, so they count as moving unless they keep failing."""
        in_hooks = sum(not child.is_serving for child in list(self._children))
        return super().has_moving_slot() or in_hooks > len(self._failing_runners)

    def child_deaths(self) -> dict[str, int]:
        with self._counting:
            return dict(self._deaths)

    # On the background loop

    async def until_children_exit(self) -> None:
        """Call after the drain."""
        if self._runners:
            await asyncio.wait(self._runners, timeout=self._shutdown_seconds)

    async def _subscribe(self) -> None:
        """The first runner to ask for a message does it."""

    def _time_out(self, attempt: Attempt) -> None:
        """The runner nacks the message once the child is dead, so that no two runs overlap."""
        for child in list(self._children):
            child.time_out(attempt)
        if time.monotonic() > attempt.deadline + _KILL_SECONDS:
            super()._time_out(attempt)

    def _cancel(self, attempt: Attempt) -> None:
        for child in list(self._children):
            child.kill_if_at(attempt)

    # On a runner

    def _work(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                child = ChildProcess(self._server, self.queue, self._client)
            except OSError as error:
                self._note_failed_start(FailedInChild(f"{type(error).__name__}: {error}"))
                pause = _RESTART_BACKOFF.after(pause)
                continue
            self._children.add(child)
            try:
                if self._has_started(child) and not self._work_with(child):
                    return
            finally:
                child.close(self._shutdown_seconds)
                self._children.discard(child)
            pause = 0.0 if child.message_count else _RESTART_BACKOFF.after(pause)

    def _has_started(self, child: ChildProcess) -> bool:
        if failure := child.wait_until_started(self._stopping):
            self._note_failed_start(failure)
        elif child.is_serving:
            self._has_ever_started = True
            self._failing_runners.discard(threading.get_ident())
        return child.is_serving

    def _note_failed_start(self, failure: FailedInChild) -> None:
        """A first start that fails stops the worker, as a failure of its own `on_startup` does."""
        if self._stopping.is_set():
            return
        if self._server.has_gone:
            raise HeadraceError("the process that forks the worker's children has gone")
        event = "a child process could not start"
        log_safely(logging.ERROR, event, failure, queue=self.queue, error=failure.summary)
        if not self._has_ever_started:
            raise HeadraceError(f"{event} for {self.queue!r}: {failure.summary}") from failure
        self._count_death("failed_start")
        self._failing_runners.add(threading.get_ident())
        if len(self._failing_runners) >= self.size:
            self.stream.suspend()  # Another worker may be able to do them.

    def _work_with(self, child: ChildProcess) -> bool:
        """Until the child or the pool ends. False if this runner has been replaced."""
        limit = self._handler.max_messages_per_process or math.inf
        try:
            while child.is_serving and child.message_count < limit:
                if attempt := self._attempt_at(self.stream.get(_IDLE_CHECK_SECONDS)):
                    if not self._make(attempt, child):
                        return False
                elif self.stream.buffer.closed:
                    return False
                elif death := child.death_while_idle():
                    fields = {"queue": self.queue, "error": death.summary}
                    log_safely(logging.WARNING, "an idle child process died", **fields)
            return True
        finally:
            if child.cause_of_death:
                self._count_death(child.cause_of_death)

    def _make(self, attempt: Attempt, child: ChildProcess) -> bool:
        if self._has_earlier_run(attempt) and not self._wait_for_earlier_run(attempt).result():
            return False
        error = child.run(attempt)
        if child.stops_worker:
            self._stop_worker()
        return self._finish(attempt, error)

    def _is_excused(self, error: BaseException) -> bool:
        if not isinstance(error, FailedInChild):
            return False
        return error.is_excused or (error.tells_of_a_stop and self._stopping.wait(SIGNAL_SECONDS))

    def _count_death(self, cause: str) -> None:
        with self._counting:
            self._deaths[cause] += 1
