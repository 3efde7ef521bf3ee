"""Runs the core's rules: it recovers the state, gives it the time, and commits its records.

Most rules end within microseconds. One that may be long is written in steps, and `StepRunner` gives
the event loop a turn between parts of it.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

from headrace.broker.clock import Clock
from headrace.broker.committer import Committer
from headrace.broker.futures import MaybeFuture, try_set_exception, try_set_result
from headrace.broker.latency_histograms import Histogram
from headrace.broker.loop_scheduler import Scheduler, TimeSlicer
from headrace.broker.publish_batcher import PublishBatcher
from headrace.core import records, snapshot
from headrace.core.rules import schedules, settling, timers
from headrace.core.rules.planning import BrokenInvariant
from headrace.core.settings import Limits, Settings
from headrace.core.state import State
from headrace.core.steps import Steps
from headrace.errors import HeadraceError
from headrace.journal.frame_builder import FrameBuilder, records_of
from headrace.journal.store import ReplayPoint, Store
from headrace.wire.sharding import Placement

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_SLEEP_MS = 1000  # The wall clock can step, so it is read this often.


class Engine:
    """One state and its journal. Every change to the state goes through `apply`, or a seal."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        seed: int,
        defaults: Settings,
        limits: Limits,
        placement: Placement | None,
        syncs: Histogram,
        scheduler: Scheduler,
        check_accepting: Callable[[], None],
    ) -> None:
        self.store = store
        self.clock = clock
        self.frame_builder = FrameBuilder()
        self.state = State(self.frame_builder, clock(), seed, defaults, limits, placement)
        self.committer = Committer(store, self.frame_builder, self._prepare, self._set_alarm, syncs)
        self.publish_batcher = PublishBatcher(self.state, check_accepting)
        self.scheduler = scheduler
        self.step_runner = StepRunner(scheduler, self.committer, self._abandon)
        self.before_seal: list[Callable[[], None]] = []
        self.snapshot_point = ReplayPoint()
        self.recovered_share = 0.0
        self._check_accepting = check_accepting
        self._broken: Exception | None = None
        self._store_waits = 0
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at_ms = 0

    async def recover(self) -> None:
        """Restore the snapshot and replay the rest, with pauses to answer health checks."""
        replay_point = self.snapshot_point = await self.store.open()
        tail_bytes = max([0, *(each.stop - replay_point.address for each in self.store.extents())])
        total_bytes, slicer = max(1, self.store.snapshot_bytes + tail_bytes), TimeSlicer(self.clock)
        async for part in self.store.read_snapshot():
            snapshot.restore(self.state, part)
            self.recovered_share += len(part) / total_bytes
            await slicer.pace()
        address, sequence, skip = replay_point
        async for frame in self.store.replay(replay_point):
            for record in list(records_of(frame))[skip:]:
                self.state.apply(records.decode(record))
                self.frame_builder.record_count += 1
                await slicer.pace()
            self.recovered_share += (frame.end - frame.address) / total_bytes
            address, sequence, skip = frame.end, frame.sequence + 1, 0
        self.frame_builder.begin(address, sequence)
        self._store_waits = self.store.waits  # A restart makes no lease longer.
        self.apply(settling.release_orphans)
        self.apply(timers.restart_rates)

    def apply(self, rule: Callable[Concatenate[State, P], T], *args: P.args, **kw: P.kwargs) -> T:
        """Run a rule now. Its result must not leave the broker before the next sync."""
        if self.step_runner.paused:
            self.step_runner.finish()
        self.state.now = self.clock()
        self.committer.wake()
        frame_builder = self.frame_builder
        written = frame_builder.size_bytes
        try:
            self.publish_batcher.flush()  # What arrived first takes effect first.
            written = frame_builder.size_bytes
            return rule(self.state, *args, **kw)
        except HeadraceError:
            raise
        except Exception as error:
            if isinstance(error, BrokenInvariant) or frame_builder.size_bytes != written:
                self._abandon(error)
            raise

    def run(self, steps: Steps[T]) -> MaybeFuture[T]:
        """Apply a rule that comes in steps. If it outlasts a turn, the result is a future."""
        result: MaybeFuture[T] = self.apply(self.step_runner.begin, steps)
        return result

    def _abandon(self, cause: Exception) -> None:
        """Stop the broker at the next seal, since a rule that is half done must never be synced."""
        self._broken = cause

    def stop_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None

    def _prepare(self) -> None:
        """Add to the open frame all that should share its sync."""
        if self._broken:
            raise self._broken
        self.state.now = self.clock()
        self.publish_batcher.flush()
        if self._store_waits != (waits := self.store.waits):
            self._store_waits = waits
            settling.renew_after_wait(self.state)
        if timers.is_due(self.state):
            timers.advance(self.state)
        if self.state.schedule_alarms.lowest <= self.state.now.wall_ms:
            schedules.fire_due(self.state, self._check_accepting)
        for step in self.before_seal:
            step()

    def _set_alarm(self) -> None:
        """Wake the committer when the next timer is due."""
        state = self.state
        wait_ms = 0 if state.consumers.dirty_queues else timers.next_alarm_ms(state)
        at_ms = state.now.monotonic_ms + min(wait_ms, _LONGEST_SLEEP_MS)
        if self._alarm is None or at_ms < self._alarm_at_ms:
            self.stop_alarm()
            wait_ms = max(0, at_ms - self.clock().monotonic_ms)  # The sync took some of it.
            self._alarm = asyncio.get_running_loop().call_later(wait_ms / 1000, self._on_alarm)
            self._alarm_at_ms = at_ms

    def _on_alarm(self) -> None:
        self._alarm = None
        self.committer.wake()


class StepRunner:
    """Runs one long rule at a time, with a turn of the event loop after each part of it.

    The rule stays atomic. Its frame is not sealed until it has ended, and the scheduler begins no
    other request meanwhile. Whatever applies a rule without asking the scheduler finishes this one
    first.
    """

    def __init__(
        self, scheduler: Scheduler, committer: Committer, abandon: Callable[[Exception], None]
    ) -> None:
        """`abandon` is told if a rule fails when it is half done."""
        self.paused: tuple[Steps[Any], asyncio.Future[Any]] | None = None
        self._scheduler = scheduler
        self._committer = committer
        self._abandon = abandon

    def begin(self, _: State, steps: Steps[Any]) -> Any:
        """Do the first turn's work. Returns the result, or else a future that is durable."""
        try:
            self._scheduler.advance(steps)
        except StopIteration as end:
            return end.value
        loop = asyncio.get_running_loop()
        self.paused = steps, (answer := loop.create_future())
        self._committer.postponed = loop.create_future()
        self._scheduler.run_exclusively(self._resume)
        return answer

    def finish(self) -> None:
        while self.paused:
            self._resume()

    def _resume(self) -> bool:
        """Returns whether the rule has ended."""
        if not self.paused:
            return True
        (steps, answer), committer = self.paused, self._committer
        try:
            self._scheduler.advance(steps)
        except StopIteration as end:
            committer.after_sync(partial(try_set_result, answer, end.value))
        except HeadraceError as refusal:
            committer.after_sync(partial(try_set_exception, answer, refusal))
        except Exception as error:
            self._abandon(error)
        else:
            return False
        assert committer.postponed
        try_set_result(committer.postponed, None)
        self.paused = committer.postponed = None
        return True
