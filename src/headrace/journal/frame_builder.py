"""A frame's payload: built up in memory between syncs, and taken apart at recovery."""

import struct
from collections.abc import Iterator

from zlib_ng.zlib_ng import crc32

from headrace.journal.store import FRAME_HEADER_BYTES, Frame, ReplayPoint

BLOCK_HEADER = struct.Struct("<II")  # Length and checksum.
_LENGTH = struct.Struct("<I")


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
        self._blocks: list[bytes] = []
        self.blocks_by_address: dict[int, bytes] = {}
        self._records: list[bytes] = []
        self._blocks_bytes = 0
        self.size_bytes = 0

    @property
    def replay_point(self) -> ReplayPoint:
        return ReplayPoint(self._address, self._sequence, len(self._records) // 2)

    def add_block(self, data: bytes) -> int:
        address = self._address + FRAME_HEADER_BYTES + self._blocks_bytes
        self._blocks += (BLOCK_HEADER.pack(len(data), block_checksum(data, address)), data)
        self.blocks_by_address[address] = data
        self._blocks_bytes += (size_bytes := BLOCK_HEADER.size + len(data))
        self.size_bytes += size_bytes
        return address

    def add_record(self, data: bytes) -> None:
        self._records += (_LENGTH.pack(len(data)), data)
        self.size_bytes += _LENGTH.size + len(data)
        self.record_count += 1

    def seal(self) -> Frame:
        payload = b"".join(self._blocks + self._records)
        frame = Frame(self._address, self._sequence, payload, self.size_bytes - self._blocks_bytes)
        self.begin(frame.end, frame.sequence + 1)
        return frame


def records_of(frame: Frame) -> Iterator[memoryview]:
    payload = memoryview(frame.payload)
    offset = len(payload) - frame.records_bytes
    while offset < len(payload):
        (length,) = _LENGTH.unpack_from(payload, offset)
        offset += _LENGTH.size + length
        yield payload[offset - length : offset]
