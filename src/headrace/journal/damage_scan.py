"""Reading all that is left of a journal. Recovery stops at damage; this steps over it."""

import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest

from zlib_ng.zlib_ng import crc32

from headrace.errors import Damaged
from headrace.journal import file_header, segment
from headrace.journal.folder_view import ReadOnlyFolder
from headrace.journal.frame_builder import BLOCK_HEADER, block_checksum
from headrace.journal.store import FRAME_HEADER_BYTES, Frame
from headrace.wire import sections

_BLOCK_START = re.compile(rb"(?=.{8}[\x01-\x09]\0\0\0)", re.DOTALL)  # A header, then a count.
_POLYNOMIAL = 0x1DB710641  # CRC-32's, reflected.


@dataclass(slots=True)
class Damage:
    """A place where data that had been synced is damaged or missing."""

    problem: str
    lost: range = range(0)  # Addresses whose records cannot be read.
    blocks: list[int] = field(default_factory=list)  # Those among them that are intact.


@dataclass(slots=True)
class TornTail:
    """An unfinished last frame, which a crash or a running broker may have left."""

    path: str
    offset: int
    blocks: list[int]  # The addresses of those that are intact.


async def scan(folder: ReadOnlyFolder) -> AsyncIterator[Frame | Damage | TornTail]:
    """All that the folder has, in order. A frame's records are intact; its blocks may not be."""
    for start, following in zip_longest(folder.starts, folder.starts[1:]):
        path, data = folder.path(segment.name(start)), await folder.segment(start)
        salt: int | None
        try:
            _, _, salt = segment.decode_header(data, path)
        except Damaged as damage:
            yield Damage(str(damage))
            salt = _recover_salt(data, start)
        if salt is None:  # No frame can be read, so none can show that another was synced.
            salt, following = 0, following or start + max(1, len(data))
        for found in _Scan(path, data, start, salt).run(following):
            yield found


def blocks_of(frame: Frame) -> Iterator[tuple[int, int, memoryview]]:
    """Each block's address, stored checksum and content, as long as the lengths make sense."""
    blocks = memoryview(frame.payload)[: len(frame.payload) - frame.records_bytes]
    offset = 0
    while offset + BLOCK_HEADER.size <= len(blocks):
        length, checksum = BLOCK_HEADER.unpack_from(blocks, offset)
        content = blocks[offset + BLOCK_HEADER.size :][:length]
        if not length or len(content) < length:
            return
        yield frame.address + FRAME_HEADER_BYTES + offset, checksum, content
        offset += BLOCK_HEADER.size + length


@dataclass(slots=True)
class _Scan:
    """A scan of one segment."""

    path: str
    data: bytes
    start: int
    salt: int

    def run(self, following: int | None) -> Iterator[Frame | Damage | TornTail]:
        data, offset, sequence = self.data, file_header.SIZE, 0
        while True:
            header = segment.header_at(data, offset, self.salt)
            sequence = header.sequence if header else sequence
            if frame := segment.decode_frame(data, offset, self.salt, self._at(offset), sequence):
                yield frame
                offset = segment.offset_of(frame.end, self.start)
            elif later := segment.find_later_frame(data, offset, self.salt, sequence):
                yield from self._damaged(offset, later)
                offset = later
            else:
                break

        seal = data.find(segment.encode_seal(self.salt), offset)
        if seal > offset:
            yield from self._damaged(offset, seal)
        if following is None and seal >= 0:
            lost = range(self._at(seal), self._at(seal) + 1)
            yield Damage(f"the segment after {self.path} is missing", lost)
        elif following is None and data[offset:].rstrip(b"\0"):
            yield TornTail(self.path, offset, list(self._intact_blocks(offset, len(data))))
        elif following is not None and seal < 0 and self._at(offset) != following:
            yield from self._damaged(offset, segment.offset_of(following, self.start))

    def _at(self, offset: int) -> int:
        return self.start + offset - file_header.SIZE

    def _damaged(self, offset: int, end: int) -> Iterator[Frame | Damage]:
        problem = f"{self.path} is damaged or cut short at offset {offset}"
        if frame := self._with_sure_records(offset):
            yield Damage(problem)
            yield frame
            offset = segment.offset_of(frame.end, self.start)
        if offset < end:
            lost = range(self._at(offset), self._at(end))
            yield Damage(problem, lost, list(self._intact_blocks(offset, end)))

    def _with_sure_records(self, offset: int) -> Frame | None:
        """The frame, if its checksum would hold with each block as its own checksum describes it.

        A CRC is linear: changing its seed changes it by the same amount for all data of a length.
        """
        if (header := segment.header_at(self.data, offset, self.salt)) is None:
            return None
        payload = memoryview(self.data)[offset + FRAME_HEADER_BYTES :][: header.length]
        frame = Frame.of(self._at(offset), header.sequence, payload, header.records_bytes)
        running, checked = self.salt, 0
        for address, stored, content in blocks_of(frame):
            running = crc32(BLOCK_HEADER.pack(len(content), stored), running)
            running = stored ^ block_checksum(content, address) ^ crc32(content, running)
            checked += BLOCK_HEADER.size + len(content)
        whole = checked + header.records_bytes == header.length == len(payload)
        return frame if whole and crc32(payload[checked:], running) == header.checksum else None

    def _intact_blocks(self, offset: int, end: int) -> Iterator[int]:
        while found := _BLOCK_START.search(self.data, offset, end):
            offset = found.start()
            if length := _block_length(self.data, offset, self._at(offset)):
                yield self._at(offset)
            offset += 1 + length


def _block_length(data: bytes, offset: int, address: int) -> int:
    """The length of the block at an offset, or 0 unless an intact one is there."""
    header = data[offset : offset + BLOCK_HEADER.size].ljust(BLOCK_HEADER.size, b"\0")
    length, checksum = BLOCK_HEADER.unpack(header)
    content = memoryview(data)[offset + BLOCK_HEADER.size :][:length]
    intact = sections.is_packed(content) and block_checksum(content, address) == checksum
    return len(content) if intact else 0


def _recover_salt(data: bytes, start: int) -> int | None:
    """Work out a lost salt from a frame's header. A frame inside a body has a wrong address."""
    for offset, fields, checksum in segment.possible_headers(data):
        salt, first_block = _seed_of(fields, checksum), offset + FRAME_HEADER_BYTES
        header = segment.header_at(data, offset, salt)
        if (header and segment.decode_frame(data, offset, salt, 0, header.sequence)) and (
            offset == file_header.SIZE
            or _block_length(data, first_block, start + first_block - file_header.SIZE)
        ):
            return salt
    return None


def _seed_of(data: bytes, checksum: int) -> int:
    """Run the CRC backwards."""
    register = checksum ^ 0xFFFFFFFF
    for byte in reversed(data):
        for _ in range(8):
            register = register << 1 ^ (_POLYNOMIAL if register >> 31 else 0)
        register ^= byte
    return register ^ 0xFFFFFFFF
