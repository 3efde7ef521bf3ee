"""Estimating the size of the next snapshot, so that the store can keep room for it."""

from headrace.broker.engine import Engine
from headrace.broker.pacer import TimeSlicer
from headrace.core.index.page import IndexPage

# What each takes in a snapshot, beside what is measured. They err on the high side.
_QUEUE_BYTES = 150
_PAGE_BYTES = 100
_LEASE_BYTES = 60
_OUTCOME_BYTES = 100
_DEDUP_ID_BYTES = 41

_PAGES_PER_STEP = 256
_REST_FACTOR = 25  # So that estimates take a 25th of the time, however large the state.


class SnapshotSize:
    """Walks the index now and then, and tells the store what it found."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._record_count = -1  # At the last estimate.
        self._due_ms = 0

    async def update(self) -> None:
        engine = self._engine
        began_ms = engine.clock().monotonic_ms
        if engine.group.record_count != self._record_count and began_ms >= self._due_ms:
            self._record_count = engine.group.record_count
            engine.store.expect_snapshot(await self._estimate())
            self._due_ms = began_ms + _REST_FACTOR * (engine.clock().monotonic_ms - began_ms)

    async def _estimate(self) -> int:
        state, slicer = self._engine.state, TimeSlicer(self._engine.clock)
        total = _DEDUP_ID_BYTES * state.dedup_ids.count + _LEASE_BYTES * len(state.leases)
        total += _OUTCOME_BYTES * len(state.outcomes.latest)
        for queue in list(state.generations.values()):
            total += _QUEUE_BYTES + len(queue.name) + sum(map(len, queue.patterns))
            for first in range(0, len(queue.table.pages) or 1, _PAGES_PER_STEP):
                total += sum(map(_page_bytes, queue.table.pages[first : first + _PAGES_PER_STEP]))
                await slicer.pace()
        return total


def _page_bytes(page: IndexPage) -> int:
    columns = [page.sizes, page.run_starts, *page.extras.values()]
    if not isinstance(page.positions, range):
        columns.append(page.positions)
    packed_bytes = sum(len(column) * column.itemsize for column in columns)
    return _PAGE_BYTES + len(page.codes) + len(page.origins) + packed_bytes
