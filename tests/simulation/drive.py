"""A drive and its page cache, which promise no more than POSIX does.

Until a file is synced, each sector written to it may be lost or torn, in any order, and room that
it grew into may hold a deleted file's bytes. Until the folder is synced, each of its changes may
be lost, and removed files still take their room, as does the end cut off a file until that is
synced. A failed sync drops what it could not write, yet leaves it in the cache.
"""

import asyncio
import errno
import os
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from headrace.journal.disk import Disk

SECTOR_BYTES = 512
STEPS = ("create", "write", "truncate", "sync", "rename", "remove", "sync_folder")


class Halted(BaseException):
    """The process is dead. Code that is still unwinding can do nothing more."""


def os_error(number):
    return OSError(number, os.strerror(number))


class Inode:
    def __init__(self, data=b""):
        self.cached = bytearray(data)
        self.durable = bytearray(data)
        self.unsynced = []  # Of (offset, data), or (length, None) for a truncation.
        self.allocated_bytes = 0
        self.unfreed_bytes = 0  # Once allocated, and since cut off.

    @property
    def used_bytes(self):
        return max(len(self.cached), self.allocated_bytes) + self.unfreed_bytes


class Drive:
    def __init__(self, random, skipped_sync=None):
        """`skipped_sync` is the file and line of a sync call that is to do nothing."""
        self.random = random
        self.files = {}
        self.capacity_bytes = 2**40
        self.sync_seconds = 0.0002
        self.before_step = lambda step, name: None
        self.before_use = lambda use: None  # Before a file is opened, or its content read.
        self.seen = Counter()
        self._skipped_sync = skipped_sync
        self._durable_files = {}
        self._unsynced_changes = []  # Each maps names to inodes, or to None, and is atomic.
        self._unfreed = []
        self._stale = b""
        self._folder_is_durable = False

    def mount(self):
        for inode in self.files.values():
            inode.unfreed_bytes = 0
        return Mount(self)

    def contents(self):
        return {name: bytes(inode.cached) for name, inode in self.files.items()}

    def holding(self, contents):
        self.files = {name: Inode(data) for name, data in contents.items()}
        self._durable_files, self._folder_is_durable = dict(self.files), True
        return self

    def used_bytes(self):
        return sum(inode.used_bytes for inode in (*self.files.values(), *self._unfreed))

    def free_bytes(self):
        return max(0, self.capacity_bytes - self.used_bytes())

    def has_unsynced_journal(self):
        journal = [inode for name, inode in self.files.items() if name.endswith(".journal")]
        return any(inode.cached != inode.durable for inode in journal)

    def cut_power(self):
        share = self.random.choice([0, 0.5, 0.5, 0.9, 1])
        self._write_back_folder(share)
        if not self._folder_is_durable and self.random.random() < 0.5:
            self._durable_files = {}
        self.files = dict(self._durable_files)
        for inode in self.files.values():
            self.write_back(inode, self.random.choice([0, 0.5, 0.9, share]))
            inode.cached = bytearray(inode.durable)

    def change_folder(self, change):
        for name, inode in change.items():
            if (old := self.files.pop(name, None)) and old not in change.values():
                self._unfreed.append(old)
                self._stale = bytes(old.durable) or self._stale
            if inode:
                self.files[name] = inode
        self._unsynced_changes.append(change)

    def sync_folder(self):
        self._write_back_folder(1)

    def sync_parents(self):
        self._folder_is_durable = True

    def sync_is_skipped(self):
        caller = sys._getframe(2)
        return (caller.f_code.co_filename, caller.f_lineno) == self._skipped_sync

    def write_back(self, inode, share):
        """Make this share of what is unsynced durable, and forget the rest."""
        pieces, inode.unsynced, inode.unfreed_bytes = inode.unsynced, [], 0
        if share < 1:
            pieces = [each for each in self._sectors(pieces) if self.random.random() < share]
            self.random.shuffle(pieces)
            self.seen["torn files"] += bool(pieces)
        filler = self._stale if share < 1 and self.random.random() < 0.5 else b""
        for offset, data in pieces:
            store(inode.durable, offset, data, filler)

    def _sectors(self, pieces):
        for offset, data in pieces:
            if data is None:
                yield offset, None
            while data:
                length = SECTOR_BYTES - offset % SECTOR_BYTES
                sector = data[:length]
                if self.random.random() < 0.2:
                    sector = sector[: self.random.randrange(len(sector))]
                yield offset, sector
                offset, data = offset + length, data[length:]

    def _write_back_folder(self, share):
        for change in self._unsynced_changes:
            if share == 1 or self.random.random() < share:
                merged = self._durable_files | change
                self._durable_files = {name: inode for name, inode in merged.items() if inode}
            else:
                self.seen["lost folder changes"] += 1
        self._unsynced_changes, self._unfreed = [], []


def store(content, offset, data, filler=b""):
    if (start := len(content)) < offset:
        content += filler[start:offset].ljust(offset - start, b"\0")
    if data is None:
        del content[offset:]
    else:
        content[offset : offset + len(data)] = data


class Mount(Disk):
    """The drive, as one process has it."""

    def __init__(self, drive):
        self.is_broker = False  # Only a broker's process runs short of things.
        self.path = Path("/simulated")
        self.drive = drive
        self.alive = True
        self._busy_seconds = 0.0
        self._on_threads = []

    def step(self, step, name=""):
        if self.alive:
            self.drive.before_step(step, name)
        if not self.alive:
            raise Halted

    def use(self, use):
        if self.is_broker:
            self.drive.before_use(use)

    def spend_sync(self):
        self._busy_seconds += self.drive.sync_seconds

    async def run(self, work):
        """As on a thread, the work goes ahead even if its caller is cancelled."""
        loop = asyncio.get_running_loop()
        result = loop.create_future()

        def perform():
            if perform not in self._on_threads:
                return
            self._on_threads.remove(perform)
            try:
                outcome = result.set_result, work()
            except BaseException as error:
                outcome = result.set_exception, error
            loop.call_later(self._latency(), lambda: result.done() or outcome[0](outcome[1]))

        self._on_threads.append(perform)
        loop.call_later(self._latency(), perform)
        return await result

    def _latency(self):
        return self.drive.random.expovariate(1 / self.drive.sync_seconds)

    def timer_seconds(self):
        return self._busy_seconds

    def _make_folders(self):
        self.step("create")

    def sync_parents(self):
        self.step("sync_folder")
        if not self.drive.sync_is_skipped():
            self.drive.sync_parents()

    def names(self):
        self.use("open")
        return sorted(self.drive.files)

    def open(self, name, create=False):
        self.use("open")
        if create and name not in self.drive.files:
            self.step("create", name)
            self.drive.change_folder({name: Inode()})
        return self.open_to_read(name)

    def open_to_read(self, name):
        if name not in self.drive.files:
            raise os_error(errno.ENOENT)
        return OpenFile(self, name)

    def rename(self, old, new):
        self.step("rename", new)
        self.drive.change_folder({old: None, new: self.drive.files[old]})

    def remove(self, name):
        self.step("remove", name)
        if name in self.drive.files:
            self.drive.change_folder({name: None})

    def sync_folder(self):
        self.use("open")
        self.step("sync_folder")
        if not self.drive.sync_is_skipped():
            self.drive.sync_folder()

    def free_bytes(self):
        return self.drive.free_bytes()

    def close(self):
        for perform in list(self._on_threads):
            perform()


class OpenFile:
    def __init__(self, mount, name):
        self._mount, self._drive, self._name = mount, mount.drive, name
        self._open_inode = mount.drive.files[name]

    @property
    def _inode(self):
        if self._open_inode is None:
            raise os_error(errno.EBADF)
        return self._open_inode

    def size(self):
        return max(len(self._inode.cached), self._inode.allocated_bytes)

    def read(self, offset, length):
        self._mount.use("read")
        return bytes(self._inode.cached[offset : offset + length])

    def read_all(self):
        return bytes(self._inode.cached)

    def read_cached(self, offset, length):
        with suppress(OSError):
            return self.read(offset, length) if self._drive.random.random() < 0.8 else None

    def write(self, offset, data):
        inode, data, was_alive = self._inode, bytes(data), self._mount.alive
        try:
            self._mount.step("write", self._name)
        except (OSError, Halted):
            if was_alive:
                self._write(inode, offset, data[: self._drive.random.randrange(len(data) + 1)])
            raise
        self._write(inode, offset, data)

    def _write(self, inode, offset, data):
        fitting = data[: max(0, inode.used_bytes + self._drive.free_bytes() - offset)]
        if fitting:
            store(inode.cached, offset, fitting)
            inode.unsynced.append((offset, fitting))
        if len(fitting) < len(data):
            self._drive.seen["writes to a full disk"] += 1
            raise os_error(errno.ENOSPC)

    def begin_sync(self, offset, length):
        """Any unsynced sector may reach the drive in any case."""

    def allocate(self, length):
        self._mount.step("write", self._name)
        if length > self._inode.used_bytes + self._drive.free_bytes():
            raise os_error(errno.ENOSPC)
        self._inode.allocated_bytes = length

    def truncate(self, length):
        self._mount.step("truncate", self._name)
        if allocated := self._inode.allocated_bytes:
            self._inode.unfreed_bytes += allocated - length
            self._inode.allocated_bytes = length
            return
        store(self._inode.cached, length, None)
        self._inode.unsynced.append((length, None))

    def sync(self):
        inode = self._inode
        try:
            self._mount.step("sync", self._name)
        except OSError:
            self._drive.write_back(inode, self._drive.random.choice([0, 0.5]))
            raise
        self._mount.spend_sync()
        if not self._drive.sync_is_skipped():
            self._drive.write_back(inode, 1)

    def try_lock(self):
        return True

    def close(self):
        self._open_inode = None
