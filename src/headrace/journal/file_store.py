"""The store that keeps the journal in a local folder, as segment files and one snapshot."""

import asyncio
import secrets
from bisect import bisect_right
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import count, pairwise
from operator import attrgetter
from typing import TypeVar

import structlog

from headrace.errors import Damaged
from headrace.journal import disk, file_header, segment, snapshot_file
from headrace.journal.disk import Disk, File
from headrace.journal.disk_reserve import DiskSpace, NoRoom, ShortageRetrier, is_full, shortage_in
from headrace.journal.segment import SegmentScan
from headrace.journal.store import Extent, Frame, ReplayPoint, Shortage, StoreError
from headrace.wire.options import BASE_LEVEL
from headrace.wire.sections import Bytes

log = structlog.get_logger()

T = TypeVar("T")

_FIX_THE_DISK = "fix the disk, then start the broker again"
_UNFINISHED = ".new"
_TAIL_DRAFT = "torn" + _UNFINISHED
_DRAFTS = (".journal" + _UNFINISHED, snapshot_file.NAME + _UNFINISHED, _TAIL_DRAFT)
_SMALL_FRAME_BYTES = 64 * 2**10
_BEGUN_TOGETHER_BYTES = 2**20
_ZEROS = bytes(2**20)
_QUICK_SYNC_SECONDS = 0.002
_QUICK_FRAME_BYTES = 2**20
_OPEN_FOR_READING = 64
_WINDOWS_PER_SEGMENT = 32

_start_of = attrgetter("start")


class FileStore:
    """A `Store` in which each extent is a segment file.

    A new file is written under a draft name, synced and renamed, and then the folder is synced. So
    a crash leaves either no file or a whole one, and only the end of the last segment can be torn.
    """

    advice_if_damaged = "start from a backup, or salvage the rest with `headrace repair`"

    def __init__(
        self,
        disk: Disk,
        segment_bytes: int = 64 * 2**20,
        min_free_bytes: int = 256 * 2**20,
        random_bits: Callable[[int], int] = secrets.randbits,
    ) -> None:
        self.extent_bytes = segment_bytes
        self._disk = disk
        self._random_bits = random_bits
        self._space = DiskSpace(disk, min_free_bytes)
        self._retrier = ShortageRetrier(disk, self._close_readers)
        self._lock: File | None = None
        self._extents: list[Extent] = []
        self._readers: dict[int, File] = {}  # By start, least recently opened first.
        self._has_snapshot = False
        self._version = BASE_LEVEL  # Of the files that are written from now on.
        # The last segment, which is being written.
        self._file: File | None = None
        self._salt = 0
        self._segment_version = BASE_LEVEL
        self._file_bytes = 0
        self._rotate = False
        self._sync_seconds = 0.0  # A moving average.

    @property
    def advice_if_full(self) -> str:
        return (
            f"the broker's disk is nearly full: {self._space.describe_lack()}; consume or purge "
            "messages, or free some space. Messages give back their space only when most or all "
            "of those in the same journal segment have gone"
        )

    @property
    def snapshot_bytes(self) -> int:
        return self._space.snapshot_bytes

    @property
    def shortage(self) -> Shortage | None:
        return self._retrier.shortage

    @property
    def waits(self) -> int:
        return self._retrier.waits

    def stop_waiting(self) -> None:
        self._retrier.is_stopping = True

    # Recovery

    async def open(self) -> ReplayPoint:
        with self._failing("use {} as the data folder", "choose another with --data-dir"):
            await self._retrier.run(self._take_folder)
            return await self._retrier.run(self._open)

    def _take_folder(self) -> None:
        self._disk.make_folder()
        self._lock = self._create(disk.LOCK_NAME)
        disk.take_lock(
            self._lock, self._disk.path, "stop it, or choose another folder with --data-dir"
        )

    def _open(self) -> ReplayPoint:
        self._extents.clear()
        for name in self._disk.names():
            if (start := segment.start_of(name)) is not None:
                with closing(self._disk.open(name)) as file:
                    self._extents.append(Extent(start, start + file.size() - file_header.SIZE))
            elif name == snapshot_file.NAME:
                self._has_snapshot = True
            elif name.endswith(_DRAFTS):
                self._disk.remove(name)
        for index, (extent, following) in enumerate(pairwise(self.extents())):
            self._extents[index] = Extent(extent.start, min(extent.stop, following.start))
        # The last run may have died between a rename and its sync.
        self._disk.sync_folder()
        if not self._has_snapshot:
            if not self._extents:
                self._extents.append(self._begin_segment(0, 1))
            return ReplayPoint()
        with closing(self._disk.open(snapshot_file.NAME)) as file:
            self._space.snapshot_bytes = file.size()
            return snapshot_file.read_replay_point(file, self._path(snapshot_file.NAME))

    async def read_snapshot(self) -> AsyncIterator[Bytes]:
        if not self._has_snapshot:
            return
        needed: list[Extent] = []
        with closing(await self._recovering(partial(self._disk.open, snapshot_file.NAME))) as file:
            chunks = snapshot_file.read_chunks(file, self._path(snapshot_file.NAME), needed)
            while parts := await self._recovering(lambda: next(chunks, None)):
                for part in parts:
                    yield part
        present = dict(self._extents)
        for start, _ in needed:
            if start not in present:
                raise Damaged(f"{self._path(segment.name(start))} is missing")

    async def replay(self, replay_point: ReplayPoint) -> AsyncIterator[Frame]:
        first = self._index_of(replay_point.address)
        address, sequence = replay_point.address, replay_point.sequence
        window_bytes = self.extent_bytes // _WINDOWS_PER_SEGMENT
        for index in range(max(first, 0), len(self._extents)):
            start = self._extents[index].start
            if start > address:
                raise Damaged(f"{self._path(segment.name(address))} is missing")
            name = segment.name(start)
            with closing(await self._recovering(partial(self._disk.open, name))) as file:
                scan = await self._recovering(
                    partial(
                        SegmentScan, file, self._path(name), address, start, sequence, window_bytes
                    )
                )
                while frames := await self._recovering(scan.next_frames):
                    for frame in frames:
                        yield frame
            address, sequence, salt, rest = scan.address, scan.sequence, scan.salt, scan.rest
            self._extents[index] = Extent(start, address)

            is_last = index == len(self._extents) - 1
            has_gap = not is_last and self._extents[index + 1].start != address
            if (is_last or has_gap) and rest.startswith(segment.encode_seal(salt)):
                raise Damaged(f"{self._path(segment.name(address))} is missing")
            if (
                has_gap
                or (self._has_snapshot and sequence == replay_point.sequence)
                or (is_last and segment.find_later_frame(rest, 0, salt, sequence) is not None)
            ):
                raise Damaged(
                    f"{self._path(name)} is damaged or cut short at offset {scan.offset}, in data "
                    "that had been synced"
                )
            if is_last:
                await self._recovering(partial(self._keep_tail, name, scan))
                await self._recovering(partial(self._resume, name, scan))
                self._salt = salt
                return
            self._salt = salt
        raise Damaged(f"every journal file is missing from {self._disk.path}")

    async def _recovering(self, work: Callable[[], T]) -> T:
        with self._failing("recover the journal in {}", _FIX_THE_DISK):
            return await self._retrier.run(work)

    def _keep_tail(self, name: str, scan: SegmentScan) -> None:
        if not (torn := scan.rest.rstrip(b"\0")):
            return
        try:
            kept_as = _copy_torn_tail(self._disk, self._space, f"{name}.torn-{scan.offset}", torn)
        except NoRoom:
            # A whole frame may be a confirmed one that was damaged, so its copy is worth a wait.
            # Half of one may be what filled the disk, and cutting it lets the broker be drained.
            if not segment.is_cut_short(scan.rest, scan.salt):
                raise
            log.warning("cut an unconfirmed tail, with no room for a copy", bytes=len(torn))
        else:
            log.warning("cut an unconfirmed tail", bytes=len(torn), kept_as=self._path(kept_as))

    def _resume(self, name: str, scan: SegmentScan) -> None:
        """Make the last segment end cleanly and durably at its last whole frame."""
        end = scan.offset
        if end == file_header.SIZE and len(self._extents) > 1:
            # The last run may have died between making this segment and sealing the one before.
            self._close_segment()
            self._file = self._disk.open(segment.name(self._extents[-2].start))
            self._seal(self._extents[-2])
        self._close_segment()
        self._file = self._disk.open(name)
        self._space.retry_with_reserve(partial(self._file.truncate, end))
        # After a failed sync, Linux may show this frame from a cache that it will never write.
        self._put(self._file, end - len(scan.last_frame), scan.last_frame)
        self._file.sync()
        self._file_bytes, self._segment_version = end, scan.version
        self.require_version(scan.version)
        self._space.measure()

    # Writing

    async def append(self, frame: Frame) -> None:
        try:
            start, stop = self._extents[-1]
            if self._segment_version < self._version or (
                stop > start and (self._rotate or stop - start >= self.extent_bytes)
            ):
                await self._rotate_at(frame)
                start = frame.address
            self._rotate = False
            offset = segment.offset_of(frame.address, start)
            if not self._write_if_quick(frame, offset):
                await self._retrier.run(partial(self._write, frame, offset))
        except OSError as error:
            advice = f"nothing more was confirmed, so {_FIX_THE_DISK}"
            raise self._failure(error, "write the journal in {}", advice) from error
        self._extents[-1] = Extent(start, frame.end)

    def _write_if_quick(self, frame: Frame, offset: int) -> bool:
        """Write on the event loop, if that beats a thread. Every reply waits for it anyway."""
        is_large = frame.end - frame.address >= _QUICK_FRAME_BYTES
        if is_large or self._sync_seconds >= _QUICK_SYNC_SECONDS:
            return False
        try:
            self._write(frame, offset)
        except OSError as error:
            if not shortage_in(error):
                raise
            return False
        return True

    async def _rotate_at(self, frame: Frame) -> None:
        """An empty segment has the name that the new one needs, so it is replaced."""
        if is_empty := not self._extents[-1].size_bytes:
            self._close_segment()
        begin = partial(self._begin_segment, frame.address, frame.sequence)
        extent = await self._retrier.run(begin)
        if not is_empty:
            self._extents.append(extent)

    def require_version(self, version: int) -> None:
        """The next frame begins a segment of this version. Every recovery reads the last one."""
        self._version = max(self._version, version)

    async def check_owner(self) -> None:
        """Nobody can take the folder's lock away."""

    def _write(self, frame: Frame, offset: int) -> None:
        file = self._file
        assert file is not None
        began = self._disk.timer_seconds()
        size_bytes = frame.end - frame.address
        if size_bytes < _SMALL_FRAME_BYTES:
            self._put(file, offset, segment.encode_frame(frame, self._salt))
        else:
            self._put_in_pieces(file, offset, frame)
        self._space.spend(size_bytes)
        end = offset + size_bytes
        if end > self._file_bytes:
            self._file_bytes = end
            # A sync that need not grow the file takes half the time, so write zeros ahead.
            ahead = min(len(_ZEROS), self.extent_bytes - end)
            if size_bytes < _SMALL_FRAME_BYTES and ahead > 0 and self.has_room():
                self._write_zeros(file, ahead)
        file.sync()
        # Capped, so that it takes several slow syncs to move them to a thread, and not one hiccup.
        seconds = min(self._disk.timer_seconds() - began, 4 * _QUICK_SYNC_SECONDS)
        self._sync_seconds += (seconds - self._sync_seconds) / 16

    def _put_in_pieces(self, file: File, offset: int, frame: Frame) -> None:
        """They are not joined first, and the drive works on some while the next are handed over."""
        begun = offset
        for piece in [segment.encode_frame_header(frame, self._salt), *frame.pieces]:
            if offset - begun >= _BEGUN_TOGETHER_BYTES:
                file.begin_sync(begun, offset - begun)
                begun = offset
            self._put(file, offset, piece)
            offset += len(piece)

    def _write_zeros(self, file: File, length: int) -> None:
        """Zeros ahead only save time, so they are not worth any of the reserve."""
        try:
            file.write(self._file_bytes, _ZEROS[:length])
        except OSError as error:
            if not is_full(error):
                raise
        self._file_bytes += length

    def _create(self, name: str) -> File:
        return self._space.retry_with_reserve(partial(self._disk.open, name, create=True))

    def _put(self, file: File, offset: int, data: Bytes) -> None:
        self._space.retry_with_reserve(partial(file.write, offset, data), len(data))

    def _begin_segment(self, start: int, sequence: int) -> Extent:
        name, salt, version = segment.name(start), self._random_bits(32), self._version
        with closing(self._create(name + _UNFINISHED)) as file:
            self._put(file, 0, segment.encode_header(start, sequence, salt, version))
            file.sync()
        self._space.retry_with_reserve(partial(self._disk.rename, name + _UNFINISHED, name))
        self._disk.sync_folder()
        if self._file:
            self._seal(self._extents[-1])
        self._close_segment()
        self._file, self._salt, self._file_bytes = self._disk.open(name), salt, file_header.SIZE
        if self._segment_version < version:
            log.warning("raised the stored version", version=version)
        self._segment_version = version
        return Extent(start, start)

    def _seal(self, extent: Extent) -> None:
        assert self._file is not None
        end = segment.offset_of(extent.stop, extent.start)
        self._put(self._file, end, segment.encode_seal(self._salt))
        self._file.sync()

    def _close_segment(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def begin_extent(self) -> None:
        self._rotate = True

    async def write_snapshot(
        self, replay_point: ReplayPoint, parts: AsyncIterable[bytes], needed: Iterable[Extent]
    ) -> None:
        try:
            await self._replace_snapshot(replay_point, parts, needed)
        except OSError:
            await self.check_room()  # The reserve takes back what the draft had, before others can.
            raise

    async def _replace_snapshot(
        self, replay_point: ReplayPoint, parts: AsyncIterable[bytes], needed: Iterable[Extent]
    ) -> None:
        draft = snapshot_file.NAME + _UNFINISHED
        borrow = partial(self._space.borrow, keep_bytes=self._space.kept_from_snapshot())
        create = partial(self._disk.open, draft, create=True)
        file: File = await self._retrier.run(partial(borrow, create))
        size = 0

        def append(data: bytes) -> None:
            nonlocal size
            borrow(partial(file.write, size, data), len(data))
            size += len(data)
            file.sync()  # Chunk by chunk, because the journal's syncs would wait for a large one.

        async def write(data: bytes) -> None:
            await self._retrier.run(partial(append, data))

        def sync_folder() -> None:
            self._disk.sync_folder()

        try:
            await write(snapshot_file.encode_header(replay_point, self._version))
            async for chunk in snapshot_file.in_chunks(parts):
                await write(snapshot_file.encode_chunk(chunk))
            await write(snapshot_file.encode_closing(needed))
            rename = partial(self._disk.rename, draft, snapshot_file.NAME)
            await self._retrier.run(partial(borrow, rename))
            await self._retrier.run(sync_folder)
        except OSError:
            await self._disk.run(partial(self._disk.remove, draft))
            raise
        finally:
            file.close()
        self._space.snapshot_bytes = self._space.next_snapshot_bytes = size

    def expect_snapshot(self, size_bytes: int) -> None:
        self._space.next_snapshot_bytes = size_bytes

    async def drop(self, extents: list[Extent]) -> None:
        gone = set(extents)
        self._extents[:] = [extent for extent in self._extents if extent not in gone]
        for start, _ in extents:
            if reader := self._readers.pop(start, None):
                reader.close()
            began = self._disk.timer_seconds()
            await self._disk.run(partial(self._disk.remove, segment.name(start)))
            # Syncs wait while a file's blocks are freed, so they get as long again to catch up.
            await asyncio.sleep(self._disk.timer_seconds() - began)
        await self.check_room()

    # Reading

    async def read(self, address: int, length: int) -> bytes | bytearray:
        try:
            return await self._read(address, length)
        except OSError as error:
            if not (shortage_in(error) and self._readers):
                raise
        self._close_readers()
        return await self._read(address, length)

    def read_now(self, address: int, length: int) -> bytearray | None:
        start, stop = self._extents[self._index_of(address)]
        if address >= stop or start not in self._readers:
            return None
        offset = segment.offset_of(address, start)
        return self._readers[start].read_cached(offset, min(length, stop - address))

    async def _read(self, address: int, length: int) -> bytes | bytearray:
        start, stop = self._extents[self._index_of(address)]
        offset, length = segment.offset_of(address, start), max(0, min(length, stop - address))
        name = segment.name(start)
        if start not in self._readers:
            if len(self._readers) == _OPEN_FOR_READING:
                self._readers.pop(next(iter(self._readers))).close()
            self._readers[start] = self._disk.open(name)
        if (data := self.read_now(address, length)) is not None:
            return data

        def read_from_disk() -> bytes:
            with closing(self._disk.open(name)) as file:  # The shared one may close meanwhile.
                return file.read(offset, length)

        return await self._disk.run(read_from_disk)

    def _close_readers(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def describe(self, address: int) -> str:
        start = self._extents[self._index_of(address)].start
        return f"{self._path(segment.name(start))} at offset {segment.offset_of(address, start)}"

    def extents(self) -> list[Extent]:
        return list(self._extents)

    def has_room(self, to_compact: bool = False) -> bool:
        return self.compaction_room_bytes() > 0 if to_compact else self._space.has_room()

    def room_bytes(self) -> int:
        return self._space.room_bytes()

    def compaction_room_bytes(self) -> int:
        return self._space.compaction_room_bytes()

    async def check_room(self) -> None:
        with self._failing("keep a reserve in {}", _FIX_THE_DISK):
            await self._disk.run(self._space.measure)

    def close(self) -> None:
        self._disk.close()
        self._close_segment()
        self._close_readers()
        if self._lock:
            self._lock.close()
            self._lock = None

    @contextmanager
    def _failing(self, action: str, advice: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(error, action, advice) from error

    def _failure(self, error: OSError, action: str, advice: str) -> StoreError:
        return StoreError(f"cannot {action.format(self._disk.path)}: {error.strerror}; {advice}")

    def _index_of(self, address: int) -> int:
        return bisect_right(self._extents, address, key=_start_of) - 1

    def _path(self, name: str) -> str:
        return str(self._disk.path / name)


def _copy_torn_tail(disk: Disk, space: DiskSpace, name: str, tail: bytes) -> str:
    """Keep the interrupted write that recovery cuts off, and return the name of the copy.

    However often this fails or is repeated, there is only one copy.
    """
    others = _other_tails(disk, name, tail)
    # The frame written in a torn one's place can tear too.
    names = (f"{name}.{number}" if number > 1 else name for number in count(1))
    kept_as = next(each for each in names if each not in others)
    create = partial(disk.open, _TAIL_DRAFT, create=True)
    try:
        with closing(space.retry_with_reserve(create)) as draft:
            space.retry_with_reserve(lambda: draft.write(0, tail), len(tail))
            draft.sync()
        space.retry_with_reserve(lambda: disk.rename(_TAIL_DRAFT, kept_as))
    except OSError:
        disk.remove(_TAIL_DRAFT)
        raise
    disk.sync_folder()
    return kept_as


def _other_tails(disk: Disk, name: str, tail: bytes) -> set[str]:
    """The names of other tails that were torn at the same offset.

    This also removes the partial copies that the first release named with `+`.
    """
    others = set()
    for each in disk.names():
        if each.startswith(name) and not each[len(name) :][:1].isdigit():
            with closing(disk.open_to_read(each)) as file:
                kept = file.read(0, len(tail) + 1)
            if not kept or (each.endswith("+") and tail.startswith(kept)):
                disk.remove(each)
            elif kept != tail:
                others.add(each)
    return others
