"""Keeping enough of the disk free that a full broker can still be drained."""

import errno
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from headrace.journal.disk import Disk

T = TypeVar("T")

RESERVE_NAME = "reserve"
_RESERVE_BYTES = 16 * 2**20


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


class Space:
    """Publishes stop at `min_free_bytes`. A reserve file covers a disk filled by others."""

    def __init__(self, disk: Disk, min_free_bytes: int) -> None:
        self.snapshot_bytes = 0  # The next snapshot is written before this one goes.
        self._disk = disk
        self._min_free_bytes = min_free_bytes
        self._free_bytes = 0
        self._reserved = False

    def has_room(self, to_compact: bool) -> bool:
        floor_bytes = self._min_free_bytes // 2 if to_compact else self._min_free_bytes
        return self._reserved and self._free_bytes > floor_bytes + self.snapshot_bytes

    def room_bytes(self) -> int:
        spare_bytes = self._free_bytes - self._min_free_bytes - self.snapshot_bytes
        return max(0, spare_bytes) if self._reserved else 0

    def spend(self, size_bytes: int) -> None:
        self._free_bytes -= size_bytes

    def measure(self) -> None:
        """Blocks. Also restores the reserve, once there is room for it."""
        if not self._reserved and (
            RESERVE_NAME in self._disk.names()  # An earlier run has already paid for it.
            or self._disk.free_bytes() > _RESERVE_BYTES + self._min_free_bytes
        ):
            try:
                with closing(self._disk.open(RESERVE_NAME, create=True)) as reserve:
                    reserve.allocate(_RESERVE_BYTES)
                self._reserved = True
            except OSError as error:
                if not is_full(error):
                    raise
        self._free_bytes = self._disk.free_bytes()

    def insist(self, write: Callable[[], T]) -> T:
        """If a write finds the disk full, give up the reserve and try once more. Not for syncs."""
        try:
            return write()
        except OSError as error:
            if not is_full(error):
                raise
        self._reserved = False
        self._disk.remove(RESERVE_NAME)
        self._disk.sync_folder()  # Some file systems free the blocks only now.
        return write()
