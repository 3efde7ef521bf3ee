"""A location is an absolute path, or the URI of some file system other than the local one."""

import re
from pathlib import Path

_URI = re.compile(r"[a-z][a-z0-9+.-]+://.*")


def resolve(location: str, folder: Path) -> str:
    if location.startswith("file:"):
        location = re.sub("^file:(//)?", "", location)
    elif _URI.fullmatch(location):
        return location.rstrip("/")
    return str(folder / Path(location).expanduser())


def is_local(location: str) -> bool:
    return location.startswith("/")


def to_write(location: str) -> str:
    """As Spark must be told it, whose default file system may not be the local one."""
    return "file:" + location if is_local(location) else location


def to_read(location: str) -> str:
    return re.sub(r"([][{}*?\\])", r"\\\1", to_write(location))
