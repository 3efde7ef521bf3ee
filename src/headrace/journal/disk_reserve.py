"""Coping with a full disk: keeping a reserve, and waiting out a shortage when that is used up.

A full broker must still be drained and compacted, which takes room. So publishes stop at
`min_free_bytes`, and a reserve file covers a disk that others fill. The reserve has a fixed part
for the journal, and a part that follows the size of the next snapshot. It is given up only as fast
as it is needed, since another process may take whatever comes free.

A shortage is a lack of disk space or of file descriptors. Neither says that anything stored is
wrong, so the work is tried again. A failed sync is never a shortage, whatever its error, because
the system may have dropped the data and would not say so twice.
"""

import asyncio
import errno
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

import structlog

from headrace.backoff import Backoff
from headrace.journal.disk import Disk, File
from headrace.journal.store import Shortage, WaitAbandoned
from headrace.wire.units import format_size

log = structlog.get_logger()

T = TypeVar("T")

_BACKOFF = Backoff(first_seconds=0.005, longest_seconds=0.25)
_EVENTS: dict[Shortage, str] = {
    "disk_full": "waiting for room on the disk",
    "no_descriptors": "waiting for a file descriptor",
}

RESERVE_NAME = "reserve"
_RESERVE_BYTES = 16 * 2**20  # The fixed part.


class NoRoom(OSError):
    """A write, and not a sync, found the disk full and the reserve used up."""


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def shortage_in(error: OSError) -> Shortage | None:
    if isinstance(error, NoRoom):
        return "disk_full"
    # Only opening a file gives these.
    return "no_descriptors" if error.errno in (errno.EMFILE, errno.ENFILE) else None


class ShortageRetrier:
    """Runs work on the disk's threads, again and again for as long as a shortage stops it."""

    def __init__(self, disk: Disk, free_descriptors: Callable[[], None]) -> None:
        self.waits = 0  # How many have ended.
        self.is_stopping = False
        self._disk = disk
        self._free_descriptors = free_descriptors
        self._shortages: dict[object, Shortage] = {}  # By the work that waits.

    @property
    def shortage(self) -> Shortage | None:
        return min(self._shortages.values()) if self._shortages else None

    async def run(self, work: Callable[[], T]) -> T:
        """The work must be safe to repeat from its beginning."""
        pause_seconds = _BACKOFF.first_seconds
        try:
            while True:
                try:
                    return await self._disk.run(work)
                except OSError as error:
                    if (shortage := shortage_in(error)) is None:
                        raise
                    if self.is_stopping and pause_seconds == _BACKOFF.longest_seconds:
                        raise WaitAbandoned(f"{self._disk.path}: {error.strerror}") from error
                    self._note(work, shortage, error)
                await asyncio.sleep(pause_seconds)
                pause_seconds = _BACKOFF.after(pause_seconds)
        finally:
            if self._shortages.pop(work, None):
                self.waits += 1

    def _note(self, work: object, shortage: Shortage, error: OSError) -> None:
        if self._shortages.get(work) != shortage and not self.is_stopping:
            log.warning(_EVENTS[shortage], data_dir=str(self._disk.path), cause=error.strerror)
        self._shortages[work] = shortage
        if shortage == "no_descriptors":
            self._free_descriptors()


class DiskSpace:
    """The room on one disk. Whatever changes the reserve blocks, and may be on any thread."""

    def __init__(self, disk: Disk, min_free_bytes: int) -> None:
        self.snapshot_bytes = 0
        self.next_snapshot_bytes: int | None = None  # An estimate, once there is one.
        self._disk = disk
        self._min_free_bytes = min_free_bytes
        self._free_bytes = 0
        self._held_bytes = 0  # By the reserve.
        self._is_whole = False
        self._resizing = threading.Lock()
        self._step_bytes = _RESERVE_BYTES // 16  # The reserve ignores smaller changes.
        self._piece_bytes = _RESERVE_BYTES // 1024  # The least that it gives up.
        self._last_bytes = _RESERVE_BYTES // 4  # What compaction leaves for acks.

    def has_room(self) -> bool:
        """Whether publishes may go on."""
        return self._is_whole and self._free_bytes > self._min_free_bytes

    def describe_lack(self) -> str:
        """Which limit refuses publishes, while there is no room."""
        if self._min_free_bytes and self._free_bytes <= self._min_free_bytes:
            return f"less than its min_free_disk of {format_size(self._min_free_bytes)} is free"
        return "it has no room beyond the reserve that it keeps for draining"

    def room_bytes(self) -> int:
        return self._free_bytes - self._min_free_bytes if self.has_room() else 0

    def compaction_room_bytes(self) -> int:
        """The room for copies of live messages: half of what snapshots and acks do not need."""
        left_bytes = self._free_bytes + self._held_bytes - self._for_snapshots() - self._last_bytes
        return max(0, left_bytes // 2)

    def spend(self, size_bytes: int) -> None:
        self._free_bytes -= size_bytes

    def measure(self) -> None:
        """Read the free space, and bring the reserve as near to its proper size as will fit."""
        with self._resizing:
            try:
                with closing(self._disk.open(RESERVE_NAME, create=True)) as reserve:
                    self._resize(reserve)
            except OSError as error:
                if is_full(error):
                    self._is_whole = False
                elif not shortage_in(error):
                    raise
            self._free_bytes = self._disk.free_bytes()

    def retry_with_reserve(
        self, write: Callable[[], T], size_bytes: int = 0, keep_bytes: int = 0
    ) -> T:
        """Repeat a write, but never a sync, with more of the reserve until it fits.

        Raises `NoRoom` once only `keep_bytes` of the reserve are left.
        """
        piece_bytes = self._piece_bytes
        while True:
            try:
                return write()
            except OSError as error:
                if not is_full(error):
                    raise
                if not self._release(size_bytes + piece_bytes, keep_bytes):
                    raise NoRoom(*error.args) from error
            size_bytes, piece_bytes = 0, 2 * piece_bytes

    def kept_from_snapshot(self) -> int:
        """What a snapshot that begins now leaves of the reserve, for acks that come meanwhile."""
        return min(self._last_bytes, self._held_bytes // 4)

    def borrow(self, write: Callable[[], T], size_bytes: int = 0, keep_bytes: int = 0) -> T:
        """Like `retry_with_reserve`, for a snapshot, which fails rather than waits."""
        try:
            return self.retry_with_reserve(write, size_bytes, keep_bytes)
        except NoRoom as error:
            raise OSError(*error.args) from None

    def _release(self, size_bytes: int, keep_bytes: int) -> bool:
        """Shorten the reserve. Returns False if it has nothing left to give."""
        with self._resizing, suppress(FileNotFoundError):
            self._is_whole, self._free_bytes, self._held_bytes = False, 0, 0
            with closing(self._disk.open(RESERVE_NAME)) as reserve:
                before = self._held_bytes = reserve.size()
                if before > keep_bytes:
                    self._held_bytes = max(keep_bytes, before - size_bytes)
                    reserve.truncate(self._held_bytes)
                    reserve.sync()  # Some file systems free the blocks only now.
                    self._free_bytes = before - self._held_bytes
                    return True
        return False

    def _resize(self, reserve: File) -> None:
        size_bytes, wanted = reserve.size(), _RESERVE_BYTES + self._for_snapshots()
        if self.next_snapshot_bytes is None:
            wanted = max(wanted, size_bytes)  # The last run knew better.
        affordable = size_bytes + max(0, self._disk.free_bytes() - self._step_bytes)
        target = min(wanted, affordable)
        if target < size_bytes:
            reserve.truncate(target)
        elif target > min(size_bytes, self._held_bytes):  # One that was copied may have holes.
            reserve.allocate(target)
        self._held_bytes, self._is_whole = target, target == wanted

    def _for_snapshots(self) -> int:
        """Room for a compaction's two snapshots. Each is written before the older one goes."""
        next_bytes = self.next_snapshot_bytes or 0
        size_bytes = next_bytes + max(0, next_bytes - self.snapshot_bytes)
        return size_bytes - size_bytes % self._step_bytes
