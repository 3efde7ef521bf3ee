"""A real file system that is small enough to fill. It needs Linux, and no privileges."""

import errno
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support import require, unavailable

_MOUNT = 'mount -t tmpfs -o size="$1" tmpfs "$2" && echo mounted && read _'


class SmallDisk:
    def __init__(self, holder_pid, mount_point):
        self.path = Path(f"/proc/{holder_pid}/root{mount_point}")
        # A prefix for commands that resolve links, as SQLite does, and so would miss that path.
        self.entering = ["nsenter", f"--target={holder_pid}", "-U", "-m", "--preserve-credentials"]
        self._filler = self.path / "filler"

    def fill(self):
        """Take all that is free, as another writer would."""
        with self._filler.open("ab", buffering=0) as filler:
            for _ in range(self.free_bytes() // 2**20 + 100):
                try:
                    filler.write(bytes(2**20))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    return

    def make_room(self):
        self._filler.unlink()

    def free_bytes(self):
        status = os.statvfs(self.path)
        return status.f_bavail * status.f_frsize


@contextmanager
def small_disk(mount_point, size_bytes):
    """It is mounted in a child's own namespace, so it goes when the child does."""
    require("unshare")
    mount_point.mkdir()
    command = ["unshare", "-rm", "sh", "-c", _MOUNT, "sh", str(size_bytes), mount_point]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            unavailable("this kernel allows no private mounts")
        yield SmallDisk(holder.pid, mount_point)
