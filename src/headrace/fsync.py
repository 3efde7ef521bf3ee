"""Getting what was written onto the disk itself, for the journal and for a pipeline's files."""

import fcntl
import os
from pathlib import Path


def sync_data(descriptor: int) -> None:
    """Sync a file's content and size."""
    if not _flush_drive(descriptor):
        os.fdatasync(descriptor)


def sync_path(path: str | Path) -> None:
    """Sync a whole file, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if not _flush_drive(descriptor):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _flush_drive(descriptor: int) -> bool:
    """On macOS, fsync leaves data in the drive's cache. Returns False on other systems."""
    if request := vars(fcntl).get("F_FULLFSYNC"):  # A `getattr` that fails is slow.
        fcntl.fcntl(descriptor, request)
    return bool(request)
