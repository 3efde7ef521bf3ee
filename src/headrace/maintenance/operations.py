"""Verify, backup and repair. None changes the folder that it reads."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, closing
from dataclasses import dataclass

import msgspec

from headrace.broker import copying
from headrace.broker.clock import Clock
from headrace.core import records, snapshot
from headrace.core.ranges import RangeMap
from headrace.journal import lock, segment, snapshot_file
from headrace.journal.disk import Disk
from headrace.journal.file_store import FileStore
from headrace.journal.group import Group
from headrace.journal.image import Image
from headrace.journal.store import Store
from headrace.maintenance import new_folder
from headrace.maintenance.inspection import Inspection
from headrace.maintenance.report import Report

REPORT_NAME = "repair.json"

_FRAME_BYTES = 8 * 2**20


@dataclass(frozen=True, slots=True)
class Maintenance:
    source: Disk
    clock: Clock
    seed: int
    companions: Sequence[str] = ()  # Files beside the journal that a new folder needs too.

    async def verify(self) -> Report:
        async with self._inspected() as inspection:
            return inspection.report

    async def backup(self, target: Disk) -> Report:
        """The copy has all that was confirmed before the call. Damage is copied, and reported."""
        async with self._inspected() as inspection, self._filling(target):
            image = inspection.image
            for start in image.starts:
                data = await image.segment(start)
                if start == image.starts[-1] and inspection.torn_tail:
                    data = data[: inspection.torn_tail.offset]
                await new_folder.write(target, segment.name(start), [data])
            if image.snapshot:
                chunks = new_folder.chunks_of(image.snapshot)
                await new_folder.write(target, snapshot_file.NAME, chunks)
            return inspection.report

    async def repair(self, target: Disk) -> Report:
        with ExitStack() as stack:
            if lock.NAME in self.source.names():
                file = stack.enter_context(closing(self.source.open_to_read(lock.NAME)))
                lock.take(file, self.source.path, "stop it before a repair")
            async with self._inspected(with_tail=True) as inspection, self._filling(target):
                await _rebuild(inspection, stack.enter_context(closing(FileStore(target))))
                text = msgspec.json.format(msgspec.json.encode(inspection.report))
                await new_folder.write(target, REPORT_NAME, [text, b"\n"])
                return inspection.report

    @asynccontextmanager
    async def _inspected(self, with_tail: bool = False) -> AsyncIterator[Inspection]:
        with closing(Image(self.source)) as image:
            await image.take()
            inspection = Inspection(image, self.clock, self.seed)
            await inspection.run(with_tail)
            yield inspection

    def _filling(self, target: Disk) -> AbstractAsyncContextManager[None]:
        return new_folder.filling(target, self.source, self.companions)


async def _rebuild(inspection: Inspection, store: Store) -> None:
    """Write what a compaction of everything would leave, so that it can be salvaged in its turn."""
    state, loader, group = inspection.state, inspection.loader, Group()
    async for _ in store.replay(await store.open()):
        pass
    await store.append(group.seal())
    store.begin_extent()  # Without its first extent, a journal shows that it needs its snapshot.
    for queue in state.queues.values():
        group.add_record(records.encode(records.QueueCreated(queue.generation, queue.name)))
    state.output = group
    for queue in state.generations.values():
        for page in queue.table.pages:
            for runs in copying.blockfuls(list(page.live_runs())):
                state.commit((await copying.copy(loader, queue, runs, group)).record)
                if group.size_bytes > _FRAME_BYTES:
                    await store.append(group.seal())
    for claim in [reader.claim for reader in state.readers.values() if reader.claim]:
        notes = {note: 0 for _, _, note in claim.rejects.spans}
        for note in notes.keys() - {0}:
            notes[note] = group.add_block((await loader.blocks.get(note)).encode())
        claim.rejects = RangeMap((low, high, notes[old]) for low, high, old in claim.rejects.spans)

    async def parts() -> AsyncIterator[bytes]:
        for part in snapshot.freeze(state).encode():
            yield part

    await store.append(group.seal())
    mark = group.mark
    await store.append(group.seal())  # A snapshot's mark is always at a frame.
    first, *needed = store.extents()
    await store.write_snapshot(mark, parts(), needed)
    await store.drop([first])
