"""Waiting out a lack of disk space or of file descriptors.

Neither says that anything stored is wrong, so the work is tried again. A failed sync is never a
shortage, whatever its error: the system may have dropped the data and would not say so twice.
"""

import asyncio
import errno
from collections.abc import Callable
from typing import TypeVar

import structlog

from headrace.journal.disk import Disk
from headrace.journal.store import Shortage, WaitAbandoned

log = structlog.get_logger()

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 0.25
_EVENTS: dict[Shortage, str] = {
    "disk_full": "waiting for room on the disk",
    "no_descriptors": "waiting for a file descriptor",
}


class NoRoom(OSError):
    """A write, and not a sync, found the disk full and the reserve used up."""


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def shortage_in(error: OSError) -> Shortage | None:
    if isinstance(error, NoRoom):
        return "disk_full"
    # Only opening a file gives these.
    return "no_descriptors" if error.errno in (errno.EMFILE, errno.ENFILE) else None


class Retrier:
    """Runs work on the disk's threads, again and again for as long as a shortage stops it."""

    def __init__(self, disk: Disk, free_descriptors: Callable[[], None]) -> None:
        self.waits = 0  # How many have ended.
        self.is_stopping = False
        self._disk = disk
        self._free_descriptors = free_descriptors
        self._shortages: dict[object, Shortage] = {}  # By the work that waits.

    @property
    def shortage(self) -> Shortage | None:
        return min(self._shortages.values(), default=None)

    async def run(self, work: Callable[[], T]) -> T:
        """The work must be safe to repeat from its beginning."""
        pause_seconds = _FIRST_PAUSE_SECONDS
        try:
            while True:
                try:
                    return await self._disk.run(work)
                except OSError as error:
                    if (shortage := shortage_in(error)) is None:
                        raise
                    if self.is_stopping and pause_seconds == _LONGEST_PAUSE_SECONDS:
                        raise WaitAbandoned(f"{self._disk.path}: {error.strerror}") from error
                    self._note(work, shortage, error)
                await asyncio.sleep(pause_seconds)
                pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)
        finally:
            if self._shortages.pop(work, None):
                self.waits += 1

    def _note(self, work: object, shortage: Shortage, error: OSError) -> None:
        if self._shortages.get(work) != shortage and not self.is_stopping:
            log.warning(_EVENTS[shortage], data_dir=str(self._disk.path), cause=error.strerror)
        self._shortages[work] = shortage
        if shortage == "no_descriptors":
            self._free_descriptors()
