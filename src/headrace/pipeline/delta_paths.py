"""Opening a Delta table whatever its path.

deltalake decodes a table's path once too often, and refuses some characters, however they are
escaped. It resolves a link to the table too, but not a link inside one.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from headrace.errors import InvalidArgument
from headrace.pipeline.locations import is_local

_MISREAD_IN_PATHS = re.compile(r"%[0-9A-Fa-f]{2}|[\\\x00-\x1f\x7f]")
_MISREAD_IN_URIS = re.compile(_MISREAD_IN_PATHS.pattern + "|[#?]")


def misread_part(folder: str) -> str | None:
    """The first part of a table's location that deltalake would take for something else."""
    if is_local(folder):
        found = _MISREAD_IN_PATHS.search(str(Path(folder).resolve()))
    else:
        found = _MISREAD_IN_URIS.search(folder)
    return found[0] if found else None


@contextmanager
def openable(folder: str) -> Iterator[str]:
    """The folder, or else a temporary one with links to what it holds now."""
    if not (part := misread_part(folder)):
        yield folder
        return
    if not is_local(folder):
        raise InvalidArgument(f"deltalake cannot open a table whose URI has {part!r}")
    with TemporaryDirectory() as links:
        for entry in Path(folder).glob("*"):
            Path(links, entry.name).symlink_to(entry)
        yield links
