"""The file that keeps a second process out of a data folder."""

import os
from contextlib import suppress
from pathlib import Path

from headrace.journal.disk import File
from headrace.journal.store import StoreError

NAME = "lock"


def take(file: File, folder: Path, advice: str) -> None:
    """It is held until the file is closed."""
    if not file.try_lock():
        owner = file.read(0, 10).decode(errors="replace").strip() or "unknown"
        raise StoreError(
            f"the data folder {folder} is locked by another broker (process {owner}); {advice}"
        )
    with suppress(OSError):  # Only a courtesy, so a full or read-only disk must not stop us.
        file.write(0, f"{os.getpid():<10}".encode())
