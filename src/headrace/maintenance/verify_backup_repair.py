"""Verify, backup and repair. None changes the folder that it reads."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
)
from dataclasses import dataclass

import msgspec

from headrace.broker.clock import Clock
from headrace.journal import disk, segment, snapshot_file
from headrace.journal.disk import Disk
from headrace.journal.file_store import FileStore
from headrace.journal.folder_view import ReadOnlyFolder
from headrace.maintenance import new_folder
from headrace.maintenance.inspection import Inspection, Report
from headrace.maintenance.store_rebuild import rebuild

REPORT_NAME = "repair.json"


@dataclass(frozen=True, slots=True)
class Maintenance:
    """A data folder, and the commands that can be run on it."""

    source: Disk
    clock: Clock
    seed: int
    companions: Sequence[str] = ()  # Files beside the journal that a new folder needs too.

    async def verify(self) -> Report:
        async with self.inspected() as inspection:
            return inspection.report

    async def backup(self, target: Disk) -> Report:
        """The copy has all that was confirmed before the call. Damage is copied, and reported."""
        async with self.inspected() as inspection, self._filling(target):
            folder = inspection.folder
            for start in folder.starts:
                data = await folder.segment(start)
                if start == folder.starts[-1] and inspection.torn_tail:
                    data = data[: inspection.torn_tail.offset]
                await new_folder.write(target, segment.name(start), [data])
            if folder.snapshot:
                chunks = new_folder.chunks_of(folder.snapshot)
                await new_folder.write(target, snapshot_file.NAME, chunks)
            return inspection.report

    async def repair(self, target: Disk) -> Report:
        with self.locked("stop it before a repair"), ExitStack() as stack:
            async with self.inspected(with_tail=True) as inspection, self._filling(target):
                store = stack.enter_context(closing(FileStore(target)))
                store.stop_waiting()  # A command should fail on a full disk.
                store.require_version(inspection.folder.stored_version())
                await rebuild(inspection.state, inspection.loader, store)
                text = msgspec.json.format(msgspec.json.encode(inspection.report))
                await new_folder.write(target, REPORT_NAME, [text, b"\n"])
                return inspection.report

    @contextmanager
    def locked(self, advice: str) -> Iterator[None]:
        with ExitStack() as stack:
            if disk.LOCK_NAME in self.source.names():
                file = stack.enter_context(closing(self.source.open_to_read(disk.LOCK_NAME)))
                disk.take_lock(file, self.source.path, advice)
            yield

    @asynccontextmanager
    async def inspected(self, with_tail: bool = False) -> AsyncIterator[Inspection]:
        with closing(ReadOnlyFolder(self.source)) as folder:
            await folder.take()
            inspection = Inspection(folder, self.clock, self.seed)
            await inspection.run(with_tail)
            yield inspection

    def _filling(self, target: Disk) -> AbstractAsyncContextManager[None]:
        return new_folder.filling(target, self.source, self.companions)
