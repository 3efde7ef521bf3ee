"""The first bytes of every segment and snapshot.

Every format keeps their layout, so the checksum tells a newer version from a damaged one.
"""

import struct

from zlib_ng.zlib_ng import crc32

from headrace.errors import Damaged
from headrace.journal.store import StoreError
from headrace.wire.feature_levels import NEWEST_STORED_VERSION
from headrace.wire.options import BASE_LEVEL

_FIELDS = struct.Struct("<8sIQQQ")  # Magic, version, and three numbers that the file defines.
SIZE = _FIELDS.size + 4


def encode(magic: bytes, version: int, first: int, second: int, third: int) -> bytes:
    fields = _FIELDS.pack(magic, version, first, second, third)
    return fields + crc32(fields).to_bytes(4, "little")


def decode(magic: bytes, data: bytes | memoryview, path: str) -> tuple[int, int, int]:
    if len(data) < SIZE or data[:8] != magic:
        raise Damaged(f"{path} is damaged at offset 0: it has no header")
    _, version, first, second, third = _FIELDS.unpack_from(data)
    if version < BASE_LEVEL or not _is_intact(data):
        raise Damaged(f"{path} is damaged at offset 0: its header fails its checksum")
    if version > NEWEST_STORED_VERSION:
        raise StoreError(
            f"{path} has format version {version}, and this Headrace reads up to "
            f"{NEWEST_STORED_VERSION}; run the newer release that wrote it"
        )
    return first, second, third


def version_of(data: bytes) -> int:
    """A damaged header may have had any version, so it counts as the newest."""
    return _FIELDS.unpack_from(data)[1] if _is_intact(data) else NEWEST_STORED_VERSION


def _is_intact(data: bytes | memoryview) -> bool:
    return len(data) >= SIZE and data[:SIZE] == encode(*_FIELDS.unpack_from(data))
