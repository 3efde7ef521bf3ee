"""Bytes to commands. hiredis parses; this adds the limits and the inline form that it lacks."""

import re
import shlex
from itertools import chain, islice
from typing import Any

import hiredis

from headrace.errors import InvalidArgument, TooLarge
from headrace.protocols.resp.publish_fast_path import PublishFastPath, is_plain_publish

MAX_ARGUMENTS = 1_000_000
_MAX_INLINE_BYTES = 64 * 2**10
_BYTES_PER_ARGUMENT = 48  # Python's own, for an item of a list.
_MAX_LONE_BYTES = 1024
# These bound the time of one `feed`.
_INLINE_BYTES_PER_FEED = 2048
_HAZARDS_PER_FEED = 2000

# hiredis allocates an array as soon as it reads its length, so a long one is checked first. One
# pattern each, because a literal first byte is found many times faster than a class.
_LONG_ARRAYS = {kind: re.compile(rb"\%c[0-9]{5,}" % kind) for kind in b"*~>|"}
_PARTIAL_HEADER = re.compile(rb"[*~>|][0-9]*\Z")
_BLANK_LINE = b"\n\r"  # redis-cli --pipe sends one before its closing ECHO.
_INCOMPLETE = object()  # hiredis's own choice is False, which a client can send.
_ONLY_LISTS, _ONLY_BYTES = frozenset([list]), frozenset([bytes])
_HTTP = re.compile(rb"(POST |Host:|.* HTTP/[0-9.]+\r?$)", re.IGNORECASE)


class Parser:
    """Turns one connection's bytes into commands, however the reads divide them."""

    def __init__(self, max_request_bytes: int) -> None:
        # While there is one, no command has begun, and bytes that it can read need not be fed.
        self.short_cut: PublishFastPath | None = None
        self._max_bytes = max_request_bytes
        self._reader = hiredis.Reader(notEnoughData=_INCOMPLETE)
        self._max_lone_bytes = min(_MAX_LONE_BYTES, max_request_bytes)
        self._is_between_commands = False  # For certain.
        self._inline = True  # Until the first array.
        self._held = b""
        self._mid_line = False  # hiredis has no data left even if it has read a line's first byte.
        self._pending_bytes = 0  # Of the command that is still arriving.
        self._uncounted_bytes = 0  # At most this much of it came with the command before.
        self._pending_arguments = 0

    @property
    def pending_bytes(self) -> int:
        """Of a command that is still arriving: at least this many, and not 0 if there is one."""
        return self._pending_bytes + len(self._held) or int(self._reader.has_data())

    @property
    def held_bytes(self) -> int:
        """The memory that such a command takes."""
        return self.pending_bytes + _BYTES_PER_ARGUMENT * self._pending_arguments

    def feed(self, data: bytes, commands: list[list[bytes]]) -> bytes:
        """Append each command that these bytes complete. After an error, feed no more.

        Of bytes that are slow to parse it takes only some, and returns the rest, to be fed next.
        """
        self.short_cut, known = None, len(commands)
        lone = _lone_command(data) if len(data) <= self._max_lone_bytes else None
        if lone and self._is_between_commands:
            commands.append(lone)
        else:
            if rest := self._feed(data, commands):
                self._is_between_commands = False
                return rest
            # hiredis does not tell where it is. With one `*`, no other command can have begun.
            is_all = commands[known:] == [lone] and data.count(b"*") == 1
            self._is_between_commands = is_all and not self.pending_bytes
        if len(commands) > known and is_plain_publish(commands[-1]) and not self.pending_bytes:
            plain = PublishFastPath(commands[-1], self._max_bytes)
            # This, too, shows that it is between commands.
            if plain.bodies_in(data) == [words[-1] for words in commands[known:]]:
                self.short_cut = plain
        return b""

    def _feed(self, data: bytes, commands: list[list[bytes]]) -> bytes:
        rest = b""
        if self._inline and not data.startswith(b"*"):
            data, rest = data[:_INLINE_BYTES_PER_FEED], data[_INLINE_BYTES_PER_FEED:]
        if self._held:
            data, self._held = self._held + data, b""
        if self._inline:
            data = self._feed_inline(data, commands)
        if not data.endswith(b"\n") and (partial := _PARTIAL_HEADER.search(data, len(data) - 22)):
            data, self._held = data[: partial.start()], partial[0]
        hazards = _hazards(data)
        if len(hazards) > _HAZARDS_PER_FEED:
            cut, _ = hazards[_HAZARDS_PER_FEED]
            data, rest, self._held = data[:cut], data[cut:] + self._held + rest, b""

        fed = 0
        for offset, length in hazards[:_HAZARDS_PER_FEED]:
            self._parse(data[fed:offset], commands)
            fed = offset
            if self._reader.has_data():
                continue  # These bytes are inside a string.
            self._pending_arguments += length
            if self._pending_arguments > MAX_ARGUMENTS:
                raise TooLarge(f"a request may have at most {MAX_ARGUMENTS:,} arguments")
        self._parse(data[fed:] if fed else data, commands)
        return rest

    def _parse(self, data: bytes, commands: list[list[bytes]]) -> None:
        reader = self._reader
        if data[:1] in b"\r\n" and not (self._mid_line or reader.has_data()):
            data = data.lstrip(b"\r\n")
        if data:
            self._mid_line = data[-1:] != b"\n"
        reader.feed(data)
        self._pending_bytes += len(data)
        may_be_too_large = self._pending_bytes + self._uncounted_bytes > self._max_bytes
        values: list[Any] = []
        try:
            values.extend(iter(reader.gets, _INCOMPLETE))
        except (hiredis.ProtocolError, TypeError) as error:
            self._admit_singly(values, commands)
            raise InvalidArgument(f"protocol error: {error}") from None
        if values:
            if may_be_too_large or not _are_commands(values):
                self._admit_singly(values, commands)
            else:
                commands += values
            self._pending_bytes = self._pending_arguments = 0
            self._uncounted_bytes = len(data)
        self._check_size(self._pending_bytes)

    def _admit_singly(self, values: list[Any], commands: list[list[bytes]]) -> None:
        """Those before a bad one still count."""
        for value in values:
            if not _are_commands([value]):
                raise InvalidArgument("protocol error: a command is an array of bulk strings")
            self._check_size(sum(map(len, value)))
            commands.append(value)

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_bytes:
            raise TooLarge(
                f"a request is over the limit of {self._max_bytes:,} bytes (max_request)"
            )

    def _feed_inline(self, data: bytes, commands: list[list[bytes]]) -> bytes:
        """Read commands typed as lines. Returns the bytes from the first array on."""
        start = 0
        while start < len(data):
            if data[start : start + 1] == b"*":
                self._inline = False
                return data[start:]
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
        return b""


def _lone_command(data: bytes) -> list[bytes] | None:
    """Most reads are one short command. Guessing it and spelling it again beats parsing it."""
    words = data.split(b"\r\n")[2::2]
    spelled = words and hiredis.pack_command(tuple(words))  # type: ignore[arg-type]
    return words if spelled == data else None


def _are_commands(values: list[Any]) -> bool:
    are_arrays = _ONLY_LISTS.issuperset(map(type, values)) and all(values)
    return are_arrays and _ONLY_BYTES.issuperset(map(type, chain.from_iterable(values)))


def _hazards(data: bytes) -> list[tuple[int, int]]:
    """Where there may be a long array, with its length, or a blank line, with 0."""
    found: list[tuple[int, int]] = []
    for kind, pattern in _LONG_ARRAYS.items():
        if kind in data and pattern.search(data):
            first_few = islice(pattern.finditer(data), _HAZARDS_PER_FEED + 1)
            found += [(each.start(), int(each[0][1:20])) for each in first_few]
    offset = -100
    while offset := data.find(_BLANK_LINE, offset) + 1:
        found.append((offset, 0))
    return sorted(found) if found else found
