"""The first bytes of every segment and snapshot. Magic and version stay put in all formats."""

import struct

from zlib_ng.zlib_ng import crc32

from headrace.errors import Damaged
from headrace.journal.store import StoreError
from headrace.wire.feature_levels import NEWEST_STORED_VERSION
from headrace.wire.options import BASE_LEVEL

_FIELDS = struct.Struct("<8sIQQQ")  # Magic, version, and three numbers that the file defines.
SIZE = _FIELDS.size + 4

_READABLE_VERSIONS = range(BASE_LEVEL, NEWEST_STORED_VERSION + 1)


def encode(magic: bytes, version: int, first: int, second: int, third: int) -> bytes:
    fields = _FIELDS.pack(magic, version, first, second, third)
    return fields + crc32(fields).to_bytes(4, "little")


def decode(magic: bytes, data: bytes | memoryview, path: str) -> tuple[int, int, int]:
    if len(data) < SIZE or data[:8] != magic:
        raise Damaged(f"{path} is damaged at offset 0: it has no header")
    _, version, first, second, third = _FIELDS.unpack_from(data)
    readable = [encode(magic, each, first, second, third) for each in _READABLE_VERSIONS]
    if version > NEWEST_STORED_VERSION:
        problem = (
            f"{path} has format version {version}, "
            f"and this Headrace reads up to {NEWEST_STORED_VERSION}"
        )
        if any(data[_FIELDS.size : SIZE] == each[_FIELDS.size :] for each in readable):
            raise Damaged(f"{problem}; yet no newer release wrote it: it is damaged at offset 8")
        raise StoreError(f"{problem}; run the newer release that wrote it")
    if data[:SIZE] not in readable:
        raise Damaged(f"{path} is damaged at offset 0: its header fails its checksum")
    return first, second, third


def version_of(data: bytes) -> int:
    """A damaged header may have had any version, so it counts as the newest."""
    if len(data) >= SIZE:
        fields = _FIELDS.unpack_from(data)
        if data[:SIZE] == encode(*fields):
            return int(fields[1])
    return NEWEST_STORED_VERSION
