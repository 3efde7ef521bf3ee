"""The data folder, its files and its lock. All I/O passes here, so that a test can replace it."""

import asyncio
import ctypes
import fcntl
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TypeVar

from headrace.fsync import sync_data
from headrace.journal.store import StoreError
from headrace.wire.sections import Bytes

T = TypeVar("T")

_NO_WAIT: int | None = getattr(os, "RWF_NOWAIT", None)
_SYNC_FILE_RANGE_WRITE = 2
if _sync_file_range := getattr(ctypes.CDLL(None), "sync_file_range", None):  # Only Linux has it.
    _sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]

LOCK_NAME = "lock"


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Readable(Protocol):
    def size(self) -> int: ...
    def read(self, offset: int, length: int) -> bytes: ...


class File:
    """An open file, read and written by offset. Every method blocks."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, offset: int, length: int) -> bytes:
        """Returns fewer bytes only at the file's end. It loops, as `pread` may stop short."""
        data = os.pread(self._descriptor, length, offset)
        while 0 < len(data) < length and (
            more := os.pread(self._descriptor, length - len(data), offset + len(data))
        ):
            data += more
        return data

    def read_all(self) -> bytes:
        return self.read(0, self.size())

    def read_cached(self, offset: int, length: int) -> bytearray | None:
        """Read from the page cache, or return None if that would wait for the disk."""
        if _NO_WAIT is None:
            return None
        buffer = bytearray(length)
        try:
            count = os.preadv(self._descriptor, [buffer], offset, _NO_WAIT)
        except OSError:
            return None
        return buffer if count == length else None

    def write(self, offset: int, data: Bytes) -> None:
        done = os.pwrite(self._descriptor, data, offset)
        while done < len(data):
            done += os.pwrite(self._descriptor, memoryview(data)[done:], offset + done)

    def begin_sync(self, offset: int, length: int) -> None:
        """Have the drive start on these bytes. This promises nothing, and `sync` reports errors."""
        if _sync_file_range:
            _sync_file_range(self._descriptor, offset, length, _SYNC_FILE_RANGE_WRITE)

    def allocate(self, length: int) -> None:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._descriptor, 0, length)
        else:
            self.write(size := self.size(), bytes(max(0, length - size)))

    def truncate(self, length: int) -> None:
        os.ftruncate(self._descriptor, length)

    def sync(self) -> None:
        sync_data(self._descriptor)

    def try_lock(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def close(self) -> None:
        # Work that was cancelled may still be on its thread, and must not reach a reused number.
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)


class Disk:
    """One folder, and the threads for work on it. Every method but `run` blocks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._threads = ThreadPoolExecutor(8, thread_name_prefix="disk")

    async def run(self, work: Callable[[], T]) -> T:
        """Do blocking work off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def timer_seconds(self) -> float:
        """For measuring how long the disk takes."""
        return time.perf_counter()

    def make_folder(self) -> None:
        self._make_folders()
        self.sync_parents()

    def _make_folders(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def sync_parents(self) -> None:
        """Sync each parent in which this run, or one that died, may have made a folder."""
        device = self.path.stat().st_dev
        for parent in self.path.resolve().parents:
            if os.access(parent, os.R_OK | os.W_OK) and parent.stat().st_dev == device:
                _sync_folder(parent)

    def names(self) -> list[str]:
        return sorted(entry.name for entry in self.path.iterdir())

    def open(self, name: str, create: bool = False) -> File:
        return File(os.open(self.path / name, os.O_RDWR | (os.O_CREAT if create else 0), 0o600))

    def open_to_read(self, name: str) -> File:
        return File(os.open(self.path / name, os.O_RDONLY))

    def rename(self, old: str, new: str) -> None:
        (self.path / old).replace(self.path / new)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def sync_folder(self) -> None:
        _sync_folder(self.path)

    def free_bytes(self) -> int:
        status = os.statvfs(self.path)
        return status.f_bavail * status.f_frsize

    def close(self) -> None:
        self._threads.shutdown()


def take_lock(file: File, folder: Path, advice: str) -> None:
    """Keep any second process out of a data folder, until the lock file is closed."""
    if not file.try_lock():
        owner = file.read(0, 10).decode(errors="replace").strip() or "unknown"
        raise StoreError(
            f"the data folder {folder} is locked by another broker (process {owner}); {advice}"
        )
    with suppress(OSError):  # Only a courtesy, so a full or read-only disk must not stop us.
        file.write(0, f"{os.getpid():<10}".encode())
