"""The bytes of a segment file: a header, then frames, then perhaps a seal and zeros."""

import re
import struct

from zlib_ng.zlib_ng import crc32

from headrace.journal import file_header
from headrace.journal.store import FRAME_HEADER_BYTES, Frame

_SEGMENT_MAGIC = b"HRJOURNL"
_FRAME_MAGIC = b"\xf3HRF"
_SEAL_MAGIC = b"\xf3HRS"
# Magic, payload length, how much of it is records, sequence, the sequence synced before it, and
# the payload's checksum. The checksum of these fields follows.
_FIELDS = struct.Struct("<4sIIQQI")
_NAME = re.compile(r"([0-9a-f]{16})\.journal")

assert _FIELDS.size + 4 == FRAME_HEADER_BYTES


def name(start: int) -> str:
    return f"{start:016x}.journal"


def start_of(file_name: str) -> int | None:
    match = _NAME.fullmatch(file_name)
    return int(match[1], 16) if match else None


def offset_of(address: int, start: int) -> int:
    return file_header.SIZE + address - start


def encode_header(start: int, first_sequence: int, salt: int) -> bytes:
    return file_header.encode(_SEGMENT_MAGIC, start, first_sequence, salt)


def decode_header(data: bytes, path: str) -> tuple[int, int, int]:
    """The segment's start, its first sequence and its salt."""
    return file_header.decode(_SEGMENT_MAGIC, data, path)


def encode_frame(frame: Frame, salt: int) -> bytes:
    """The salt is secret and new for each segment, so no body or stale bytes pass for a frame."""
    fields = _FIELDS.pack(
        _FRAME_MAGIC,
        len(frame.payload),
        frame.records_bytes,
        frame.sequence,
        frame.sequence - 1,  # One frame is in flight at a time.
        crc32(frame.payload, salt),
    )
    return b"".join((fields, crc32(fields, salt).to_bytes(4, "little"), frame.payload))


def encode_seal(salt: int) -> bytes:
    """Follows the last frame once the next segment exists, so that its loss is noticed."""
    return _SEAL_MAGIC + crc32(_SEAL_MAGIC, salt).to_bytes(4, "little")


def decode_frame(data: bytes, offset: int, salt: int, address: int, sequence: int) -> Frame | None:
    """The frame at an offset, or None unless it is intact and the one expected."""
    fields = _intact_fields(data, offset, salt)
    if fields is None:
        return None
    _, length, records_bytes, its_sequence, _, checksum = fields
    start = offset + FRAME_HEADER_BYTES
    payload = memoryview(data)[start : start + length]
    if its_sequence != sequence or len(payload) != length or crc32(payload, salt) != checksum:
        return None
    return Frame(address, sequence, payload, records_bytes)


def vouched_for(data: bytes, offset: int, salt: int, sequence: int) -> bool:
    """Whether some frame from this offset on says that `sequence` had been synced."""
    while (offset := data.find(_FRAME_MAGIC, offset)) >= 0:
        fields = _intact_fields(data, offset, salt)
        if fields and fields[4] >= sequence:
            return True
        offset += 1
    return False


def _intact_fields(
    data: bytes, offset: int, salt: int
) -> tuple[bytes, int, int, int, int, int] | None:
    header = data[offset : offset + FRAME_HEADER_BYTES]
    if len(header) < FRAME_HEADER_BYTES or not header.startswith(_FRAME_MAGIC):
        return None
    if crc32(header[:-4], salt) != int.from_bytes(header[-4:], "little"):
        return None
    return _FIELDS.unpack_from(header)
