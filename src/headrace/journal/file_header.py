"""The first bytes of every segment and snapshot. Magic and version stay put in all formats."""

import struct

from zlib_ng.zlib_ng import crc32

from headrace.errors import Damaged
from headrace.journal.store import StoreError

FORMAT_VERSION = 1

_FIELDS = struct.Struct("<8sIQQQ")  # Magic, version, and three numbers that the file defines.
SIZE = _FIELDS.size + 4


def encode(magic: bytes, first: int, second: int, third: int) -> bytes:
    fields = _FIELDS.pack(magic, FORMAT_VERSION, first, second, third)
    return fields + crc32(fields).to_bytes(4, "little")


def decode(magic: bytes, data: bytes | memoryview, path: str) -> tuple[int, int, int]:
    if len(data) < SIZE or data[:8] != magic:
        raise Damaged(f"{path} is damaged at offset 0: it has no header")
    _, version, first, second, third = _FIELDS.unpack_from(data)
    ours = encode(magic, first, second, third)
    if version > FORMAT_VERSION:
        problem = (
            f"{path} has format version {version}, and this Headrace reads up to {FORMAT_VERSION}"
        )
        if data[_FIELDS.size : SIZE] == ours[_FIELDS.size :]:
            raise Damaged(f"{problem}; yet no newer release wrote it: it is damaged at offset 8")
        raise StoreError(f"{problem}; run the newer release that wrote it")
    if data[:SIZE] != ours:
        raise Damaged(f"{path} is damaged at offset 0: its header fails its checksum")
    return first, second, third
