"""The bytes of a segment file: a header, then frames, then perhaps a seal and zeros."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from headrace.journal import file_header
from headrace.journal.disk import Readable
from headrace.journal.store import FRAME_HEADER_BYTES, Frame
from headrace.wire.options import BASE_LEVEL

_SEGMENT_MAGIC = b"HRJOURNL"
_FRAME_MAGIC = b"\xf3HRF"
_SEAL_MAGIC = b"\xf3HRS"
_FIELDS = struct.Struct("<4sIIQQI")
_CHECKSUM = struct.Struct("<I")
_NAME = re.compile(r"([0-9a-f]{16})\.journal")

assert _FIELDS.size + _CHECKSUM.size == FRAME_HEADER_BYTES


class FrameHeader(NamedTuple):
    """The fields that precede a frame's payload. Their own checksum follows them."""

    magic: bytes
    length: int
    records_bytes: int
    sequence: int
    synced_sequence: int
    checksum: int  # Of the payload.


def name(start: int) -> str:
    return f"{start:016x}.journal"


def start_of(file_name: str) -> int | None:
    match = _NAME.fullmatch(file_name)
    return int(match[1], 16) if match else None


def offset_of(address: int, start: int) -> int:
    return file_header.SIZE + address - start


def encode_header(start: int, first_sequence: int, salt: int, version: int = BASE_LEVEL) -> bytes:
    return file_header.encode(_SEGMENT_MAGIC, version, start, first_sequence, salt)


def decode_header(data: bytes, path: str) -> tuple[int, int, int]:
    """The segment's start, its first sequence and its salt."""
    return file_header.decode(_SEGMENT_MAGIC, data, path)


def encode_frame(frame: Frame, salt: int) -> bytes:
    return b"".join([encode_frame_header(frame, salt), *frame.pieces])


def encode_frame_header(frame: Frame, salt: int) -> bytes:
    """The salt is secret and new for each segment, so no body or stale bytes pass for a frame."""
    checksum = salt
    for piece in frame.pieces:
        checksum = crc32(piece, checksum)
    fields = _FIELDS.pack(
        _FRAME_MAGIC,
        frame.end - frame.address - FRAME_HEADER_BYTES,
        frame.records_bytes,
        frame.sequence,
        frame.sequence - 1,  # One frame is in flight at a time.
        checksum,
    )
    return fields + _CHECKSUM.pack(crc32(fields, salt))


def encode_seal(salt: int) -> bytes:
    """A seal follows the last frame once the next segment exists, so that one's loss is noticed."""
    return _SEAL_MAGIC + crc32(_SEAL_MAGIC, salt).to_bytes(4, "little")


def without_seal(data: bytes, salt: int) -> bytes:
    """The segment as it was before its seal, or a part of it, was written."""
    seal = encode_seal(salt)
    offset = data.rfind(_SEAL_MAGIC)
    return data[:offset] if offset >= 0 and seal.startswith(data[offset:].rstrip(b"\0")) else data


def decode_frame(data: bytes, offset: int, salt: int, address: int, sequence: int) -> Frame | None:
    """The frame at an offset, or None unless it is intact and the one expected."""
    header = header_at(data, offset, salt)
    if header is None or header.sequence != sequence:
        return None
    start = offset + FRAME_HEADER_BYTES
    payload = memoryview(data)[start : start + header.length]
    if len(payload) != header.length or crc32(payload, salt) != header.checksum:
        return None
    return Frame.of(address, sequence, payload, header.records_bytes)


def is_cut_short(data: bytes, salt: int) -> bool:
    """Whether the data ends in the middle of its first frame."""
    header = header_at(data, 0, salt)
    return len(data) < FRAME_HEADER_BYTES + (header.length if header else 0)


def find_later_frame(data: bytes, offset: int, salt: int, sequence: int) -> int | None:
    """The offset of the first frame from here on that says that `sequence` had been synced."""
    for found, _, _ in possible_headers(data, offset):
        if (header := header_at(data, found, salt)) and header.synced_sequence >= sequence:
            return found
    return None


def possible_headers(data: bytes, offset: int = 0) -> Iterator[tuple[int, bytes, int]]:
    """Wherever the magic is: the offset, the fields and their checksum."""
    while (offset := data.find(_FRAME_MAGIC, offset)) >= 0:
        yield offset, *_split_header(data, offset)
        offset += 1


def header_at(data: bytes, offset: int, salt: int) -> FrameHeader | None:
    fields, checksum = _split_header(data, offset)
    whole = len(data) >= offset + FRAME_HEADER_BYTES and fields.startswith(_FRAME_MAGIC)
    if whole and crc32(fields, salt) == checksum:
        return FrameHeader._make(_FIELDS.unpack(fields))
    return None


def _split_header(data: bytes, offset: int) -> tuple[bytes, int]:
    end = offset + _FIELDS.size
    return data[offset:end], int.from_bytes(data[end : end + 4], "little")


class SegmentScan:
    """Reads a segment's frames at recovery, a window at a time.

    Windows reuse their memory. Faulting in room for a whole segment takes longer than reading it.
    """

    def __init__(
        self, file: Readable, path: str, address: int, start: int, sequence: int, window_bytes: int
    ) -> None:
        """Begin at the frame with this address and sequence, in the segment at `start`."""
        header = file.read(0, file_header.SIZE)
        _, _, self.salt = decode_header(header, path)
        self.version = file_header.version_of(header)
        self.address, self.sequence = address, sequence  # Of the next frame.
        self.last_frame = memoryview(b"")  # As it was read and checked.
        self.rest = b""  # All that follows the last frame, once there are no more.
        self._file = file
        self._start = start
        self._window_bytes = max(window_bytes, 1)

    @property
    def offset(self) -> int:
        return offset_of(self.address, self._start)

    def next_frames(self) -> list[Frame]:
        """Returns no frames once the file ends, or the next frame is not intact."""
        while True:
            window = self._file.read(self.offset, self._window_bytes)
            if frames := self._take_frames(window):
                return frames
            if len(window) < self._window_bytes:
                self.rest = window
                return []
            self._window_bytes *= 2

    def _take_frames(self, window: bytes) -> list[Frame]:
        frames, used = [], 0
        while frame := decode_frame(window, used, self.salt, self.address, self.sequence):
            frames.append(frame)
            self.last_frame = memoryview(window)[used : used + frame.end - frame.address]
            used += len(self.last_frame)
            self.address, self.sequence = frame.end, frame.sequence + 1
        return frames
