"""A subscriber's request body: JSON strings, split across frames anywhere."""

import asyncio
import re
from contextlib import nullcontext, suppress

import msgspec

from headrace.errors import InvalidArgument
from headrace.protocols.http.request import ClientGone, HttpRequest

_MAX_COMMAND_BYTES = 1024
_READ_AHEAD_BYTES = 2**16
_SPACE = re.compile(rb"[ \t\r\n]*")
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"', re.DOTALL)
_UNDECODABLE = "error decoding command"


class CommandStream:
    """It reads ahead, because that is how a client's departure is noticed during a wait."""

    def __init__(self, exchange: HttpRequest) -> None:
        self._exchange = exchange
        self._buffer = bytearray()
        self._ended = False
        self._grown = asyncio.Event()
        self._shrunk = asyncio.Event()
        self.departure = asyncio.create_task(self._read_until_departure())

    async def next(self) -> str | None:
        """None after the last. What a client sent before it left still counts."""
        while (command := self._cut()) is None:
            if self._ended:
                if self._buffer:
                    raise InvalidArgument(_UNDECODABLE)
                return None
            self._grown.clear()
            # A subscriber may think for ever, but not in the middle of a word.
            with self._exchange.patience if self._buffer else nullcontext():
                await self._grown.wait()
        return command

    def _cut(self) -> str | None:
        buffer = self._buffer
        self._shrunk.set()
        if space := _SPACE.match(buffer):
            del buffer[: space.end()]
        if string := _STRING.match(buffer, 0, _MAX_COMMAND_BYTES):
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                command = msgspec.json.decode(string[0], type=str)
                del buffer[: string.end()]
                return command
        elif not buffer or (buffer.startswith(b'"') and len(buffer) < _MAX_COMMAND_BYTES):
            return None
        raise InvalidArgument(_UNDECODABLE)

    async def _read_until_departure(self) -> None:
        try:
            while chunk := await self._exchange.read_chunk():
                self._buffer += chunk
                self._grown.set()
                while len(self._buffer) > _READ_AHEAD_BYTES:
                    self._shrunk.clear()
                    await self._shrunk.wait()
        except ClientGone:
            return
        finally:
            self._ended = True
            self._grown.set()
        await self._exchange.departure()
