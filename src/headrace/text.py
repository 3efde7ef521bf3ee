"""Which encoding a data file is in, whichever editor or system saved it."""

import re
from functools import partial
from typing import IO

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
_BLOCK_BYTES = 4096
_OPENING = re.compile(rb"(?:[\x00-\x7f]{4}){0,4}")  # Whole characters in any of the encodings.
_SEPARATORS_TO_TABS = bytes.maketrans(b"\x01\x1a\x1b\x1c\x1d\x1e\x1f", b"\t" * 7)


def sample_of(file: IO[bytes]) -> bytes:
    """What shows a file's encoding best: its start, and its first part that is not ASCII.

    The opening is repeated, because UTF-16 without a byte-order mark shows in a Latin header but
    hardly in Chinese rows. Controls that text may have, such as Hive's ^A and DOS's ^Z, become
    tabs, so that they do not pass for binary.
    """
    blocks = iter(partial(file.read, _BLOCK_BYTES), b"")
    start = next(blocks, b"")
    telling = next((block for block in blocks if not (start.isascii() and block.isascii())), b"")
    sample = _OPENING.findall(start)[0] * 256 + start + telling + next(blocks, b"")
    return bytes(sample.translate(_SEPARATORS_TO_TABS))


def detect_encoding(sample: bytes) -> str | None:
    """None if it is not text. Executors may lack chardet, so this is for the driver."""
    import chardet  # It is slow to load, and most commands never need it.

    return chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
