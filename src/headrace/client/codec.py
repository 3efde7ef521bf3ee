"""RESP for clients: by hiredis, or in plain Python on a Spark executor that lacks it."""

from collections.abc import Callable, Sequence
from typing import Any


class PlainProtocolError(Exception):
    pass


class PlainReader:
    """The part of `hiredis.Reader` that a connection without subscriptions uses."""

    def __init__(self, replyError: Callable[[str], Exception]) -> None:
        self._to_error = replyError
        self._buffer = bytearray()
        self._offset = 0

    def feed(self, data: bytes, start: int, count: int) -> None:
        self._buffer += data[start : start + count]

    def gets(self) -> Any:
        """The next reply, or False if it is not all here yet."""
        self._offset = 0
        try:
            reply = self._value()
        except EOFError:
            return False
        del self._buffer[: self._offset]
        return reply

    def _value(self) -> Any:
        end = self._buffer.find(b"\r\n", self._offset)
        if end < 0:
            raise EOFError
        kind, line = chr(self._buffer[self._offset]), bytes(self._buffer[self._offset + 1 : end])
        self._offset = end + 2
        match kind:
            case "$":
                start, self._offset = self._offset, self._offset + int(line) + 2
                if self._offset > len(self._buffer):
                    raise EOFError
                return bytes(self._buffer[start : self._offset - 2])
            case "*":
                return [self._value() for _ in range(int(line))]
            case "%":
                return {self._value(): self._value() for _ in range(int(line))}
            case "-":
                return self._to_error(line.decode())
            case ":":
                return int(line)
            case "+" | "_":
                return line if kind == "+" else None
        raise PlainProtocolError(kind)


def pack_plainly(words: Sequence[bytes | str | int]) -> bytes:
    encoded = [word if isinstance(word, bytes) else str(word).encode() for word in words]
    return b"".join([b"*%d\r\n" % len(words), *(b"$%d\r\n%b\r\n" % (len(w), w) for w in encoded)])


Reader: Callable[..., Any]
ProtocolError: type[Exception]
Push: type[list[Any]]
pack_command: Callable[[Any], bytes]
try:
    import hiredis

    Reader, ProtocolError = hiredis.Reader, hiredis.ProtocolError
    Push, pack_command = hiredis.PushNotification, hiredis.pack_command
except ImportError:
    Reader, ProtocolError, Push, pack_command = PlainReader, PlainProtocolError, list, pack_plainly
