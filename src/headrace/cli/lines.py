"""A file's lines as message bodies, whichever editor or system saved it."""

import codecs
import json
from collections.abc import Iterator
from io import BufferedIOBase

from headrace.errors import InvalidArgument, TooLarge

_CHUNK_BYTES = 2**20
_MAX_LINE_BYTES = 2**28


def batches_of_lines(source: BufferedIOBase, name: str) -> Iterator[list[bytes]]:
    """Lines as they arrive, without their endings. Blank lines are skipped.

    A byte-order mark is dropped, and UTF-16 or UTF-32 becomes UTF-8. Other bytes pass unchanged.
    """
    unfinished = bytearray()  # Grown in place, or a long line would be copied at every read.
    ending = b""
    for chunk in _utf8_chunks(source, name):
        data = bytes(unfinished[-1:]) + chunk
        del unfinished[-1:]
        # A lone carriage return ends a line only in a file that has no other kind of ending.
        ending = ending or (b"\n" if b"\n" in data else b"\r" if b"\r" in data[:-1] else b"")
        *lines, rest = data.split(ending or b"\n")
        if lines:
            lines[0] = bytes(unfinished) + lines[0]
            unfinished.clear()
        unfinished += rest
        if len(unfinished) > _MAX_LINE_BYTES:
            raise TooLarge(f"{name} has a line of over {_MAX_LINE_BYTES:,} bytes")
        if bodies := _bodies(lines):
            yield bodies
    if bodies := _bodies([bytes(unfinished)]):
        yield bodies


def _bodies(lines: list[bytes]) -> list[bytes]:
    return [line.rstrip(b"\r") for line in lines if line and not line.isspace()]


def _utf8_chunks(source: BufferedIOBase, name: str) -> Iterator[bytes]:
    chunk = b""
    # A pipe can hand over part of a byte-order mark.
    while len(chunk) < 4 and b"\n" not in chunk and (more := source.read1(_CHUNK_BYTES)):
        chunk += more
    encoding = json.detect_encoding(chunk)  # It needs only these four bytes, so a pipe flows.
    if encoding == "utf-8-sig":
        chunk, encoding = chunk[3:] or source.read1(_CHUNK_BYTES), "utf-8"
    decoder = None if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)()
    try:
        while chunk:
            yield decoder.decode(chunk).encode() if decoder else chunk
            chunk = source.read1(_CHUNK_BYTES)
        if decoder:
            decoder.decode(b"", final=True)
    except UnicodeError:
        raise InvalidArgument(f"{name} begins as {encoding} but is not; save it as UTF-8") from None
