"""A list of byte strings packed into one: their count, their lengths, their bytes.

Empty sections at the end are left out and unknown ones are ignored, so a format built on this
can gain a section without a new version.
"""

import struct
import sys
from array import array
from collections.abc import Sequence
from functools import lru_cache

if sys.byteorder != "little":
    raise ImportError("Headrace stores arrays as they are in memory: it needs a little-endian CPU")

Bytes = bytes | bytearray | memoryview

_COUNT = struct.Struct("<I")
_SMALL_BYTES = 2048  # Copies cost less than views, which also bring on garbage collections.


def pack(sections: Sequence[Bytes]) -> bytes:
    return b"".join([head(list(map(len, sections))), *sections])


def head(lengths: list[int]) -> bytes:
    """What goes before sections of these lengths."""
    count = len(lengths)
    while count and not lengths[count - 1]:
        count -= 1
    return array("I", [count, *lengths[:count]]).tobytes()


def unpack(data: Bytes, wanted: int) -> list[Bytes]:
    """Exactly `wanted` sections. Those of a large whole are not copied."""
    view = bytes(data) if len(data) <= _SMALL_BYTES else memoryview(data)
    (count,) = _COUNT.unpack_from(view)
    offset = 4 + 4 * count
    sections: list[Bytes] = []
    for length in _lengths(count).unpack_from(view, 4)[:wanted]:
        sections.append(view[offset : (offset := offset + length)])
    return sections + [view[:0]] * (wanted - count)


@lru_cache
def _lengths(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}I")


def is_packed(data: Bytes) -> bool:
    """Whether the lengths at its start add up."""
    offset = 4 + 4 * int.from_bytes(data[:4], "little")
    return offset <= len(data) == offset + sum(to_array("I", data[4:offset]))


def to_array(typecode: str, data: Bytes) -> "array[int]":
    numbers: array[int] = array(typecode)
    numbers.frombytes(data)
    return numbers
