"""A disk that a test can watch, fill and break, and ways to damage what is on one."""

import errno
import os
from contextlib import suppress

from headrace.journal.disk import Disk, File


class Hardware:
    """Pass `mount` as a broker's disk. What is set here outlasts that broker."""

    def __init__(self):
        self.syncs = 0
        self.before_sync = lambda name: None
        self.capacity_bytes = 2**40

    def mount(self, path):
        self.path = path
        return _Disk(path, self)

    def used_bytes(self):
        total = 0
        for path in self.path.iterdir():
            with suppress(FileNotFoundError):  # Compaction goes on meanwhile.
                total += path.stat().st_size
        return total

    def leave_free(self, size_bytes):
        self.capacity_bytes = self.used_bytes() + size_bytes

    def fail_next_sync(self, of="", number=errno.EIO):
        def fail(name):
            if of in name:
                self.before_sync = lambda name: None
                raise OSError(number, os.strerror(number))

        self.before_sync = fail


class _Disk(Disk):
    def __init__(self, path, hardware):
        super().__init__(path)
        self.hardware = hardware

    def open(self, name, create=False):
        return _File(super().open(name, create)._descriptor, name, self)

    def free_bytes(self):
        return max(0, self.hardware.capacity_bytes - self.hardware.used_bytes())


class _File(File):
    def __init__(self, descriptor, name, disk):
        super().__init__(descriptor)
        self._name, self._disk = name, disk

    def write(self, offset, data):
        if offset + len(data) - self.size() > self._disk.free_bytes():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        super().write(offset, data)

    def sync(self):
        self._disk.hardware.before_sync(self._name)
        self._disk.hardware.syncs += 1
        super().sync()


def segments(folder):
    return sorted(folder.glob("*.journal"))


def flip_bit(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 0x10]), offset)


def damage(folder, text):
    """Flip a bit where the journal holds this text. Returns the file."""
    [path] = [each for each in segments(folder) if text in each.read_bytes()]
    flip_bit(path, path.read_bytes().index(text))
    return path
