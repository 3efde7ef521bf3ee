"""A data folder as it was at one instant, read-only, even if a broker goes on using it.

Every file is held open, so compaction cannot take it away. Only the newest segment still changes,
and that is read at once.
"""

import errno
from bisect import bisect_right
from contextlib import closing, suppress
from functools import partial

from headrace.errors import Damaged, NotFound, Unavailable
from headrace.journal import file_header, segment, snapshot_file
from headrace.journal.disk import Disk, File

_TRIES = 100
_PAGE_BYTES = 4096
_TRIES_PER_PAGE = 3
# A bad sector, and on Linux a file system's own failed checksum and its EUCLEAN.
_MEDIA_ERRORS = (errno.EIO, errno.EBADMSG, 117)


class _BadSectorTolerantFile:
    """A file whose bad sectors read as zeros, so that what lies around them can be saved."""

    def __init__(self, file: File, path: str, problems: set[str]) -> None:
        self._file, self._path, self._problems = file, path, problems

    def size(self) -> int:
        return self._file.size()

    def close(self) -> None:
        self._file.close()

    def read_all(self) -> bytes:
        return self.read(0, self.size())

    def read(self, offset: int, length: int, tries: int = _TRIES_PER_PAGE) -> bytes:
        try:
            return self._file.read(offset, length)
        except OSError as error:
            if error.errno not in _MEDIA_ERRORS:
                raise OSError(error.errno, error.strerror, self._path) from error
            stop = min(offset + length, self.size())
            middle = max(offset + _PAGE_BYTES, (offset + stop) // 2) // _PAGE_BYTES * _PAGE_BYTES
            if middle < stop:
                return self.read(offset, middle - offset) + self.read(middle, stop - middle)
            if tries > 1:
                return self.read(offset, length, tries - 1)
            self._problems.add(f"cannot read all of {self._path}: {error.strerror}")
            return bytes(max(0, stop - offset))


class ReadOnlyFolder:
    """The snapshot and segments of a data folder, as they were when `take` was called."""

    def __init__(self, disk: Disk) -> None:
        self.disk = disk
        self.snapshot: _BadSectorTolerantFile | None = None
        self.starts: list[int] = []  # Of the segments.
        self.unreadable: set[str] = set()
        self._segments: dict[int, _BadSectorTolerantFile] = {}
        self._newest = b""

    async def take(self) -> None:
        for _ in range(_TRIES):
            self.close()
            self.snapshot = await self.disk.run(partial(self._open, snapshot_file.NAME))
            await self.disk.run(self._open_segments)
            # Only a newer snapshot frees what this one needs.
            if await self.disk.run(self._snapshot_is_current):
                break
        else:
            raise Unavailable(f"the snapshot in {self.disk.path} keeps changing; try again")
        self.starts = sorted(self._segments)
        if self.starts:
            await self._read_newest(self.starts[-1])
        elif not self.snapshot:
            raise NotFound(f"{self.disk.path} is not a data folder: it has no journal")

    def stored_version(self) -> int:
        """The version that a copy of its data must have. The newest files have the highest."""
        headers = [self._newest[: file_header.SIZE]] if self.starts else []
        if self.snapshot:
            headers.append(self.snapshot.read(0, file_header.SIZE))
        return max(map(file_header.version_of, headers))

    async def segment(self, start: int) -> bytes:
        if start == self.starts[-1]:
            return self._newest
        return await self.disk.run(self._segments[start].read_all)

    def read_now(self, address: int, length: int) -> None:
        """Those who read a view have no reason to hurry."""

    async def read(self, address: int, length: int) -> bytes:
        if (start := self._start_for(address)) is None:
            return b""
        offset, file = segment.offset_of(address, start), self._segments[start]
        return file.read(offset, min(length, file.size()))

    def describe(self, address: int) -> str:
        if (start := self._start_for(address)) is None:
            return "a segment that is missing or cut short"
        return f"{self.path(segment.name(start))} at offset {segment.offset_of(address, start)}"

    def path(self, name: str) -> str:
        return str(self.disk.path / name)

    def close(self) -> None:
        for file in (self.snapshot, *self._segments.values()):
            if file:
                file.close()
        self.snapshot, self._segments = None, {}

    def _start_for(self, address: int) -> int | None:
        if index := bisect_right(self.starts, address):
            start = self.starts[index - 1]
            if segment.offset_of(address, start) < self._segments[start].size():
                return start
        return None

    def _open(self, name: str) -> _BadSectorTolerantFile | None:
        with suppress(FileNotFoundError):
            return _BadSectorTolerantFile(
                self.disk.open_to_read(name), self.path(name), self.unreadable
            )
        return None

    def _list(self) -> list[int]:
        return [start for start in map(segment.start_of, self.disk.names()) if start is not None]

    def _open_segments(self) -> None:
        newest = max(self._list(), default=0)  # A listing may skip a file that is made meanwhile.
        for start in self._list():
            if start <= newest and (file := self._open(segment.name(start))):
                self._segments[start] = file

    def _snapshot_is_current(self) -> bool:
        if (current := self._open(snapshot_file.NAME)) is None:
            return True
        with closing(current):
            header = current.read(0, file_header.SIZE)
        return self.snapshot is not None and self.snapshot.read(0, file_header.SIZE) == header

    async def _read_newest(self, start: int) -> None:
        """A read can overtake the writer and see a later frame without an earlier one.

        So the first only finds how far the writer has come. All before that is whole in the second.
        """
        file = self._segments[start]
        written = len((await self.disk.run(file.read_all)).rstrip(b"\0"))
        data = await self.disk.run(partial(file.read, 0, written))
        data = data.ljust(file.size(), b"\0")
        if max(await self.disk.run(self._list)) > start:  # Its successor is not in this view.
            with suppress(Damaged):
                _, _, salt = segment.decode_header(data, self.path(segment.name(start)))
                data = segment.without_seal(data, salt)
        self._newest = data
