"""A frame's payload: built up in memory between syncs, and taken apart at recovery."""

import struct
from collections.abc import Iterator

from zlib_ng.zlib_ng import crc32

from headrace.journal.store import FRAME_HEADER_BYTES, Frame, ReplayPoint
from headrace.wire.sections import Bytes

BLOCK_HEADER = struct.Struct("<II")  # Length and checksum.
_LENGTH = struct.Struct("<I")
_COPIED_BYTES = 2**16  # A larger block costs more to copy than to write on its own.


def block_checksum(data: bytes | memoryview, address: int) -> int:
    """Seeded with the address, so that an intact block from elsewhere does not pass."""
    return crc32(data, address & 0xFFFFFFFF)


class FrameBuilder:
    """Collects blocks and records until they are sealed as the next frame."""

    def __init__(self) -> None:
        self.record_count = 0  # In all frames so far.
        self.begin(0, 1)

    def begin(self, address: int, sequence: int) -> None:
        self._address = address
        self._sequence = sequence
        self._earlier_records = self.record_count
        self._pieces: list[Bytes] = []
        self._last_piece = bytearray()  # Of the blocks.
        self._records = bytearray()
        self.blocks_by_address: dict[int, bytes] = {}
        self.size_bytes = 0

    @property
    def replay_point(self) -> ReplayPoint:
        return ReplayPoint(self._address, self._sequence, self.record_count - self._earlier_records)

    def add_block(self, data: bytes) -> int:
        address = self._address + FRAME_HEADER_BYTES + self.size_bytes - len(self._records)
        self._last_piece += BLOCK_HEADER.pack(len(data), block_checksum(data, address))
        if len(data) <= _COPIED_BYTES:
            self._last_piece += data
        else:
            self._pieces += self._last_piece, data
            self._last_piece = bytearray()
        self.blocks_by_address[address] = data
        self.size_bytes += BLOCK_HEADER.size + len(data)
        return address

    def add_record(self, data: bytes) -> None:
        self._records += (prefixed := _LENGTH.pack(len(data)) + data)
        self.size_bytes += len(prefixed)
        self.record_count += 1

    def seal(self) -> Frame:
        self._pieces.append(self._last_piece + self._records)
        end = self._address + FRAME_HEADER_BYTES + self.size_bytes
        frame = Frame(self._address, self._sequence, self._pieces, len(self._records), end)
        self.begin(end, self._sequence + 1)
        return frame


def records_of(frame: Frame) -> Iterator[memoryview]:
    payload = memoryview(frame.payload)
    offset = len(payload) - frame.records_bytes
    while offset < len(payload):
        (length,) = _LENGTH.unpack_from(payload, offset)
        offset += _LENGTH.size + length
        yield payload[offset - length : offset]
