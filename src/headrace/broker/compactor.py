"""Snapshots and compaction: what keeps disk use and restart time in step with live data.

A snapshot says which extents are still referred to, and all others before it are dropped. So
nothing is counted on the hot path. To free an extent that a few survivors hold on to, they are
copied forward, and another snapshot is taken.

A snapshot needs room even on a full disk, so `SnapshotSize` tells the store how much to keep.
"""

import asyncio
from bisect import bisect_right
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain

import structlog

from headrace.broker import block_copying
from headrace.broker.block_copying import Copy
from headrace.broker.engine import Engine
from headrace.broker.futures import detach
from headrace.broker.loop_scheduler import TimeSlicer
from headrace.broker.message_loader import MessageLoader
from headrace.core import snapshot
from headrace.core.entities import Queue
from headrace.core.index import aliases
from headrace.core.index.page import IndexPage
from headrace.core.index.run import Run
from headrace.core.rules import annotating, frozen_views, staging
from headrace.core.rules.publishing import BLOCK_BYTES
from headrace.core.sharding import stage_registry
from headrace.core.state import State
from headrace.errors import Damaged
from headrace.journal.store import Extent, Fenced, StoreError, Unreadable

log = structlog.get_logger()

_NOTE_BYTES = 150  # An estimate: the index does not know a note's size.
_LONG_NOTE_BYTES = 4500  # The estimate on a full disk, where copying too much would fill it.
_BYTES_PER_RECORD = 500  # Replaying a record takes as long as reading this much.

# What each takes in a snapshot, beside what is measured. They err on the high side.
_QUEUE_BYTES = 150
_PAGE_BYTES = 100
_LEASE_BYTES = 60
_LEASE_NAME_BYTES = 150
_OUTCOME_BYTES = 100
_DEDUP_ID_BYTES = 41
_ALIAS_BYTES = 28
_PACED_KEY_BYTES = 18

_PAGES_PER_STEP = 256
_REST_FACTOR = 25  # So that estimates take a 25th of the time, however large the state.


class Compactor:
    """Decides when a snapshot or a compaction is worth its cost, and carries it out."""

    def __init__(self, engine: Engine, loader: MessageLoader, max_replay_records: int) -> None:
        self._engine = engine
        self._max_replay_records = max_replay_records
        self._store = engine.store
        self._loader = loader
        self._lock = asyncio.Lock()
        self._requested: set[asyncio.Task[None]] = set()
        self._pace = TimeSlicer(engine.clock).pace
        self._records_in_snapshot = 0
        self._unfreeable_bytes = 0  # They seemed dead, yet the last compaction could not free them.
        self._pinning_views: set[int] = set()  # Those open then, which may have been the cause.

    def disk_bytes(self) -> int:
        return sum(extent.size_bytes for extent in self._store.extents())

    def live_bytes(self) -> int:
        state = self._engine.state
        return sum(each.index.size_bytes for each in state.generations.values()) + 4 * state.depth

    async def run_once(self) -> None:
        """Do whatever is due. Each step waits until it is worth its cost."""
        async with self._lock:
            await self._engine.scheduler.admit(used_ms=0)
            self._release_abandoned(urgently=not self._store.has_room())
            if self._wasteful():
                usage = await self._snapshot()
                if self._wasteful():
                    await self._compact(usage, below_share=0.5)
            elif self._is_slow_to_replay():
                await self._snapshot()

    async def compact(self) -> None:
        """Free all that can be freed. It goes on even if the caller leaves."""
        task = asyncio.create_task(self._compact_all())
        self._requested.add(task)
        task.add_done_callback(self._finish)
        await detach(task)  # From Python 3.14, `shield` would log a failure a second time.

    def cancel(self) -> None:
        for task in self._requested:
            task.cancel()

    def _finish(self, task: asyncio.Task[None]) -> None:
        """Its caller may have left, so a failure goes to the log too."""
        self._requested.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, Fenced):
            is_expected = isinstance(error, OSError | StoreError)
            log.error(
                "could not compact", cause=str(error), exc_info=None if is_expected else error
            )

    async def _compact_all(self) -> None:
        async with self._lock:
            await self._engine.scheduler.admit(used_ms=0)
            self._release_abandoned(urgently=True)
            self._store.begin_extent()
            await self._compact(await self._snapshot(), below_share=0.9)

    def _release_abandoned(self, urgently: bool) -> None:
        self._engine.apply(staging.expire)
        self._engine.apply(stage_registry.expire)
        self._engine.apply(frozen_views.expire, urgently)
        if not self._pinning_views <= self._engine.state.frozen_views.keys():
            self._unfreeable_bytes, self._pinning_views = 0, set()

    def _is_slow_to_replay(self) -> bool:
        """The larger a snapshot is, the more it must save to be worth writing."""
        store, frame_builder = self._store, self._engine.frame_builder
        tail_records = frame_builder.record_count - self._records_in_snapshot
        tail_bytes = frame_builder.replay_point.address - self._engine.snapshot_point.address
        if tail_records > max(self._max_replay_records, store.snapshot_bytes // _BYTES_PER_RECORD):
            return True
        replay_bytes = tail_bytes + tail_records * _BYTES_PER_RECORD
        return replay_bytes > 4 * max(store.extent_bytes, store.snapshot_bytes)

    def _wasteful(self) -> bool:
        live_bytes = self.live_bytes()
        dead_bytes = max(0, self.disk_bytes() - live_bytes)
        self._unfreeable_bytes = min(self._unfreeable_bytes, dead_bytes)
        extent_bytes = self._store.extent_bytes
        if not self._store.has_room():
            return dead_bytes > self._unfreeable_bytes + extent_bytes // 16
        return dead_bytes > max(live_bytes, 2 * self._unfreeable_bytes) + 2 * extent_bytes

    async def _compact(self, usage: dict[Extent, int], below_share: float) -> None:
        """In several rounds, if there is no room to copy all of the survivors at once."""
        sparse = {
            each: used for each, used in usage.items() if used < below_share * each.size_bytes
        }
        try:
            while chosen := _cheapest(sparse, self._store.compaction_room_bytes()):
                await self._evacuate(sorted(chosen))
                await self._snapshot()
                for extent in chosen:
                    del sparse[extent]
        finally:
            self._unfreeable_bytes = max(0, self.disk_bytes() - self.live_bytes())
            self._pinning_views = set(self._engine.state.frozen_views)

    async def _snapshot(self) -> dict[Extent, int]:
        """Returns the live bytes of each extent that only survivors keep from being dropped."""
        engine = self._engine
        if not self._store.has_room():
            self._store.begin_extent()
        async for queue, page in self._pages():
            if not engine.step_runner.paused:  # That rule may be walking through the pages.
                queue.index.repack(page)
        await engine.scheduler.admit(used_ms=0)
        frozen = engine.apply(snapshot.freeze)
        replay_point, record_count = (
            engine.frame_builder.replay_point,
            engine.frame_builder.record_count,
        )
        await engine.committer.synced(force_frame=True)

        extents = self._store.extents()
        usage = await self._measure_usage(frozen, extents)
        await self._store.write_snapshot(replay_point, self._encode(frozen), usage)
        engine.snapshot_point, self._records_in_snapshot = replay_point, record_count

        behind = [extent for extent in extents[:-1] if extent.stop <= replay_point.address]
        await self._loader.finish_reads()
        await self._store.drop([extent for extent in behind if extent not in usage])
        return {extent: usage[extent] for extent in behind if extent in usage}

    async def _measure_usage(
        self, frozen: snapshot.FrozenState, extents: list[Extent]
    ) -> dict[Extent, int]:
        starts = [extent.start for extent in extents]
        usage: Counter[int] = Counter()
        note_bytes = _NOTE_BYTES if self._store.has_room() else _LONG_NOTE_BYTES
        viewed = chain.from_iterable(view.pages for view in frozen.frozen_views)
        for page in chain(viewed, (page for _, _, page in frozen.pages)):
            notes = set()
            for address, note, size_bytes in page.footprint():
                usage[bisect_right(starts, address)] += size_bytes
                notes.add(note)
            for note in notes - {0}:
                usage[bisect_right(starts, note)] += note_bytes
            await self._pace()
        for note in frozen.claim_notes:
            usage[bisect_right(starts, note)] += note_bytes
        return {extents[after - 1]: used for after, used in usage.items()}

    async def _encode(self, frozen: snapshot.FrozenState) -> AsyncIterator[bytes]:
        for part in frozen.encode():
            yield part
            await self._pace()

    async def _evacuate(self, sparse: list[Extent]) -> None:
        copies: list[Copy] = []
        runs_copied = bytes_copied = 0
        async for queue, runs in self._survivors(sparse):
            if not self._store.has_room(to_compact=True):
                break
            with _skipping_bad_reads():
                copies.append(
                    await block_copying.copy(self._loader, queue, runs, self._engine.frame_builder)
                )
                runs_copied += len(runs)
                bytes_copied += sum(map(len, copies[-1].blocks.values()))
            if runs_copied >= block_copying.MAX_RUNS or bytes_copied >= BLOCK_BYTES:
                await self._adopt(copies)  # Small queues share a sync.
                copies, runs_copied, bytes_copied = [], 0, 0
        await self._adopt(copies)

    async def _survivors(self, sparse: list[Extent]) -> AsyncIterator[tuple[Queue, list[Run]]]:
        def is_sparse(address: int) -> bool:
            index = bisect_right(sparse, address, key=lambda extent: extent.start)
            return bool(address and index) and address < sparse[index - 1].stop

        async for queue, page in self._pages():
            if any(is_sparse(address) or is_sparse(note) for address, note, _ in page.footprint()):
                origins = [(run, run.origin) for run in page.live_runs()]
                runs = [run for run, at in origins if is_sparse(at.address) or is_sparse(at.note)]
                if any(run.origin.note for run in runs):
                    await self._engine.committer.synced()  # A note may not be on disk yet.
                for one_block in block_copying.split_into_blocks(runs):
                    yield queue, one_block

    async def _adopt(self, copies: list[Copy]) -> None:
        """The index points at the copies only after they have been synced and read back."""
        await self._engine.committer.synced()
        for copy in copies:
            with _skipping_bad_reads():
                for address, block in copy.blocks.items():
                    if await self._loader.blocks.read(address) != block:
                        raise Damaged(f"a copy in {self._store.describe(address)} reads back wrong")
                await self._engine.scheduler.admit(used_ms=0)
                if copy.record.queue in self._engine.state.generations:
                    self._engine.apply(State.commit, copy.record)
            await self._pace()

    async def _pages(self) -> AsyncIterator[tuple[Queue, IndexPage]]:
        """Every page that exists now and is still there when its turn comes."""
        for queue in list(self._engine.state.generations.values()):
            position, end = 0, queue.index.next_position
            while position < end and (page := queue.index.page_from(position)):
                position = page.positions[-1] + 1
                yield queue, page
                await self._pace()


def _cheapest(usage: dict[Extent, int], room_bytes: int) -> list[Extent]:
    """The extents with the fewest live bytes, as many as there is room to copy."""
    extents = sorted(usage, key=usage.__getitem__)
    return extents[: bisect_right(list(accumulate(usage[each] for each in extents)), room_bytes)]


@contextmanager
def _skipping_bad_reads() -> Iterator[None]:
    try:
        yield
    except Damaged as damage:
        log.error("left damaged messages in place", cause=str(damage))
    except Unreadable as failure:
        log.error("left unreadable messages in place", cause=str(failure))


class SnapshotSize:
    """Estimates the size of the next snapshot from the index, now and then, for the store."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._record_count = -1  # At the last estimate.
        self._due_ms = 0

    async def update(self) -> None:
        engine = self._engine
        began_ms = engine.clock().monotonic_ms
        if engine.frame_builder.record_count != self._record_count and began_ms >= self._due_ms:
            self._record_count = engine.frame_builder.record_count
            engine.store.expect_snapshot(await self._estimate())
            self._due_ms = began_ms + _REST_FACTOR * (engine.clock().monotonic_ms - began_ms)

    async def _estimate(self) -> int:
        state, slicer = self._engine.state, TimeSlicer(self._engine.clock)
        total = _DEDUP_ID_BYTES * state.dedup_ids.count + _LEASE_BYTES * len(state.leases)
        total += _OUTCOME_BYTES * len(state.outcomes.latest) + state.schedule_bytes
        total += _LEASE_NAME_BYTES * len(state.named_leases)
        for queue in list(state.generations.values()):
            total += _QUEUE_BYTES + len(queue.name) + sum(map(len, queue.patterns))
            total += annotating.count_characters(queue.annotations)
            total += _PACED_KEY_BYTES * queue.key_pace.count_keys() if queue.key_pace else 0
            for first in range(0, len(queue.index.pages) or 1, _PAGES_PER_STEP):
                total += sum(map(_page_bytes, queue.index.pages[first : first + _PAGES_PER_STEP]))
                await slicer.pace()
        return total


def _page_bytes(page: IndexPage) -> int:
    columns = [page.sizes, page.run_starts, *page.columns.values()]
    if not isinstance(page.positions, range):
        columns.append(page.positions)
    packed_bytes = sum(len(column) * column.itemsize for column in columns)
    alias_bytes = _ALIAS_BYTES * page.live * sum(pair[0] in page.columns for pair in aliases.PAIRS)
    return _PAGE_BYTES + len(page.codes) + len(page.origins) + packed_bytes + alias_bytes
