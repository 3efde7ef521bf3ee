"""The snapshot file: a header with the replay point, checksummed chunks, then a closing chunk."""

import struct
from array import array
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator

from zlib_ng.zlib_ng import crc32

from headrace.errors import Damaged
from headrace.journal import file_header
from headrace.journal.disk import Readable
from headrace.journal.store import Extent, ReplayPoint
from headrace.wire import sections
from headrace.wire.options import BASE_LEVEL
from headrace.wire.sections import Bytes

NAME = "snapshot"
CHUNK_BYTES = 2**19

_MAGIC = b"HRSNAPSH"
_CHUNK = struct.Struct("<III")  # Checksum of all that follows, length, number of parts.
_CLOSING = 0xFFFFFFFF  # In place of the number of parts. This chunk lists the extents needed.


def encode_header(replay_point: ReplayPoint, version: int = BASE_LEVEL) -> bytes:
    return file_header.encode(_MAGIC, version, *replay_point)


async def in_chunks(parts: AsyncIterable[bytes]) -> AsyncIterator[list[bytes]]:
    chunk: list[bytes] = []
    chunk_bytes = 0
    async for part in parts:
        if chunk_bytes >= CHUNK_BYTES:
            yield chunk
            chunk, chunk_bytes = [], 0
        chunk.append(part)
        chunk_bytes += len(part)
    yield chunk


def encode_chunk(parts: list[bytes]) -> bytes:
    return _chunk(sections.pack(parts), len(parts))


def encode_closing(needed: Iterable[Extent]) -> bytes:
    numbers = array("q", [address for extent in sorted(needed) for address in extent])
    return _chunk(numbers.tobytes(), _CLOSING)


def read_replay_point(file: Readable, path: str) -> ReplayPoint:
    return ReplayPoint(*file_header.decode(_MAGIC, file.read(0, file_header.SIZE), path))


def read_chunks(file: Readable, path: str, needed: list[Extent]) -> Iterator[list[Bytes]]:
    """Yields each chunk's parts, and then fills in `needed`."""
    offset, size = file_header.SIZE, file.size()
    while True:
        header = file.read(offset, _CHUNK.size).ljust(_CHUNK.size, b"\xff")
        checksum, length, count = _CHUNK.unpack(header)
        body = file.read(offset + _CHUNK.size, min(length, size))
        if len(body) != length or crc32(body, crc32(header[4:])) != checksum:
            raise Damaged(f"{path} is damaged at offset {offset}")
        if count == _CLOSING:
            numbers = sections.to_array("q", body)
            needed += map(Extent, numbers[::2], numbers[1::2])
            return
        yield sections.unpack(body, count)
        offset += _CHUNK.size + length


def _chunk(body: bytes, count: int) -> bytes:
    checksum = crc32(body, crc32(_CHUNK.pack(0, len(body), count)[4:]))
    return _CHUNK.pack(checksum, len(body), count) + body
