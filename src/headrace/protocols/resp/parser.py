"""Bytes to commands. hiredis parses; this adds the limits and the inline form that it lacks."""

import re
import shlex
from collections.abc import MutableSequence
from itertools import islice

import hiredis

from headrace.errors import InvalidArgument, TooLarge

MAX_ARGUMENTS = 1_000_000
_MAX_INLINE_BYTES = 64 * 2**10
_KEPT_BUFFER_BYTES = 2**16
_MAX_SPARE_BYTES = 2**20  # hiredis allocates twice what it needs, up to so much more.
_BYTES_PER_ARGUMENT = 48  # Python's own, for an item of a list.
# These bound the time of one `feed`.
_INLINE_BYTES_PER_FEED = 2048
_HAZARDS_PER_FEED = 2000

# hiredis allocates an array as soon as it reads its length, so a long one is checked first. One
# pattern each, because a literal first byte is found many times faster than a class.
_ARRAY, _SET, _PUSH, _ATTRIBUTES = _KINDS = b"*~>|"
_LONG_ARRAYS = {kind: re.compile(rb"\%c[0-9]{5,}" % kind) for kind in _KINDS}
_PARTIAL_HEADER = re.compile(rb"[*~>|][0-9]*\Z")
_BLANK_LINE = b"\n\r"  # redis-cli --pipe sends one before its closing ECHO.
_TAIL_BYTES = 100  # So it is looked for only this near to the end of a read.
_INCOMPLETE = object()  # hiredis's own choice is False, which a client can send.
_NOT_A_COMMAND = "protocol error: a command is an array of bulk strings"
_HTTP = re.compile(rb"(POST |Host:|.* HTTP/[0-9.]+\r?$)", re.IGNORECASE)

Commands = MutableSequence[list[bytes]]


class Parser:
    """Turns one connection's bytes into commands, however the reads divide them."""

    def __init__(self, max_request_bytes: int) -> None:
        self._max_bytes = max_request_bytes
        self._reader = hiredis.Reader(notEnoughData=_INCOMPLETE)
        self._inline = True  # Until the first array.
        self._held = b""
        self._mid_line = False  # hiredis has no data left even if it has read a line's first byte.
        self._pending_bytes = 0  # Of the command that is still arriving.
        self._uncounted_bytes = 0  # At most this much of it came with the command before.
        self._pending_arguments = 0
        self._grown_bytes = 0  # How large the reader's buffer may be, if it is too large to keep.

    @property
    def pending_bytes(self) -> int:
        """Of a command that is still arriving: at least this many, and not 0 if there is one."""
        return self._pending_bytes + len(self._held) or int(self._reader.has_data())

    @property
    def held_bytes(self) -> int:
        """The memory that such a command takes, or that a large one has left behind."""
        buffer_bytes = max(self.pending_bytes, self._grown_bytes)
        buffer_bytes += min(buffer_bytes, _MAX_SPARE_BYTES) // 2  # The rest is never touched.
        return buffer_bytes + _BYTES_PER_ARGUMENT * self._pending_arguments

    def feed(self, data: bytes, commands: Commands) -> bytes:
        """Append each command that these bytes complete. After an error, feed no more.

        Of bytes that are slow to parse it takes only some, and returns the rest, to be fed next.
        """
        rest = b""
        if self._inline:
            data, rest = self._feed_lines(data, commands)
        elif self._held:
            data, self._held = self._held + data, b""
        if data[-1:] != b"\n" and (partial := _PARTIAL_HEADER.search(data, len(data) - 22)):
            data, self._held = data[: partial.start()], partial[0]
        if not data:
            return rest
        if _may_have_hazards(data):
            return self._parse_around_hazards(data, commands) + rest
        self._parse(data, commands)
        return rest

    def _parse_around_hazards(self, data: bytes, commands: Commands) -> bytes:
        """Stop before each hazard, to see whether it is real. Returns the bytes that must wait."""
        hazards, rest, fed = _hazards(data), b"", 0
        if len(hazards) > _HAZARDS_PER_FEED:
            cut, _ = hazards[_HAZARDS_PER_FEED]
            data, rest, self._held = data[:cut], data[cut:] + self._held, b""
        for offset, length in hazards[:_HAZARDS_PER_FEED]:
            self._parse(self._without_blank_line(data[fed:offset]), commands)
            fed = offset
            if self._reader.has_data():
                continue  # These bytes are inside a string.
            self._pending_arguments += length
            if self._pending_arguments > MAX_ARGUMENTS:
                raise TooLarge(
                    f"a request may have at most {MAX_ARGUMENTS:,} arguments; "
                    "send fewer messages at a time"
                )
        self._parse(self._without_blank_line(data[fed:]), commands)
        return rest

    def _without_blank_line(self, data: bytes) -> bytes:
        return data if self._mid_line or self._reader.has_data() else data.lstrip(b"\r\n")

    def _parse(self, data: bytes, commands: Commands) -> None:
        if not data:
            return
        reader, self._mid_line = self._reader, data[-1:] != b"\n"
        reader.feed(data)
        pending_bytes = self._pending_bytes + len(data)
        may_be_too_large = pending_bytes + self._uncounted_bytes > self._max_bytes
        if pending_bytes > _KEPT_BUFFER_BYTES:
            self._grown_bytes = max(self._grown_bytes, pending_bytes)
        try:
            while (words := reader.gets()) is not _INCOMPLETE:
                if type(words) is not list or not words:
                    raise InvalidArgument(_NOT_A_COMMAND)
                for word in words:
                    if type(word) is not bytes:
                        raise InvalidArgument(_NOT_A_COMMAND)
                if may_be_too_large:
                    self._check_size(sum(map(len, words)))
                commands.append(words)
                pending_bytes = 0
                if self._grown_bytes and not reader.has_data():
                    # A reader keeps its buffer while the client is idle. Only at this moment is it
                    # certain that it holds no part of the next command, and so can be replaced.
                    self._reader, self._grown_bytes = hiredis.Reader(notEnoughData=_INCOMPLETE), 0
        except (hiredis.ProtocolError, TypeError) as error:
            raise InvalidArgument(f"protocol error: {error}") from None
        self._pending_bytes = pending_bytes
        if pending_bytes:
            self._check_size(pending_bytes)
        else:
            self._pending_arguments, self._uncounted_bytes = 0, len(data)

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_bytes:
            raise TooLarge(
                f"a request is over the limit of {self._max_bytes:,} bytes (max_request)"
            )

    def _feed_lines(self, data: bytes, commands: Commands) -> tuple[bytes, bytes]:
        """Read commands typed as lines. Returns any bytes of arrays, and those that must wait."""
        start, rest = 0, b""
        if not data.startswith(b"*"):
            data, rest = data[:_INLINE_BYTES_PER_FEED], data[_INLINE_BYTES_PER_FEED:]
        data, self._held = self._held + data, b""
        while start < len(data):
            if data[start : start + 1] == b"*":
                self._inline = False
                return data[start:], rest
            end = data.find(b"\n", start)
            if (len(data) if end < 0 else end) - start > _MAX_INLINE_BYTES:
                raise TooLarge(f"an inline command may have at most {_MAX_INLINE_BYTES:,} bytes")
            if end < 0:
                self._held = data[start:]
                break
            line, start = data[start:end], end + 1
            if _HTTP.match(line):  # A web page can make a browser send this, with commands after.
                raise InvalidArgument("this port speaks RESP, not HTTP")
            try:
                words = shlex.split(line.decode("latin-1"))
            except ValueError as error:
                raise InvalidArgument(f"protocol error: {error}") from None
            if words:
                commands.append([word.encode("latin-1") for word in words])
        return b"", rest


def _may_have_hazards(data: bytes) -> bool:
    """A quick look. Most reads have no `*` but their first byte, and so need no pattern."""
    if _SET in data or _PUSH in data or _ATTRIBUTES in data:
        return True
    last = data.rfind(_ARRAY)
    if (last > 0 or data[1:6].isdigit()) and _LONG_ARRAYS[_ARRAY].search(data, 0, last + 6):
        return True
    return data[0] in b"\r\n" or data.find(_BLANK_LINE, -_TAIL_BYTES) >= 0


def _hazards(data: bytes) -> list[tuple[int, int]]:
    """Where there may be a long array, with its length, or a blank line, with 0."""
    found: list[tuple[int, int]] = []
    for kind, pattern in _LONG_ARRAYS.items():
        if kind in data and pattern.search(data):
            first_few = islice(pattern.finditer(data), _HAZARDS_PER_FEED + 1)
            found += [(each.start(), int(each[0][1:20])) for each in first_few]
    offset = -_TAIL_BYTES
    while offset := data.find(_BLANK_LINE, offset) + 1:
        found.append((offset, 0))
    return sorted(found) if found else found
