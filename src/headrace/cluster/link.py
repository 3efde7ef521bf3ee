"""A connection between two brokers, which carries many lines. Silence ends it."""

import asyncio
import struct
from typing import cast

import msgspec

from headrace.cluster import frames
from headrace.cluster.frames import Frame
from headrace.cluster.shard_manager import BEATS_PER_LEASE

_LENGTH = struct.Struct("<I")
_STRANGERS_BYTES = 256


class PeerConnection(asyncio.Protocol):
    """It never stops reading. Members bound the calls in flight, and credit bounds the pushes."""

    def __init__(self, lease_seconds: float) -> None:
        self.is_greeted = False
        self.is_over = False
        self._loop = asyncio.get_running_loop()
        self._beat_seconds = lease_seconds / BEATS_PER_LEASE
        self._silent_beats = 0
        self._transport: asyncio.Transport | None = None
        self._unread = bytearray()
        self._unsent: list[bytes] = []

    def greeted(self, hello: frames.Hello) -> bool:
        raise NotImplementedError

    def received(self, frame: Frame) -> None:
        raise NotImplementedError

    def lost(self) -> None:
        raise NotImplementedError

    def send(self, frame: Frame) -> None:
        if not self.is_over:
            if not self._unsent:
                self._loop.call_soon(self._flush)
            data = frames.encode(frame)
            self._unsent += _LENGTH.pack(len(data)), data

    def close(self) -> None:
        """After what has been sent, unless the peer has stopped reading."""
        if not self.is_over:
            self._flush()
            self.is_over = True
            if self._transport:
                self._transport.close()
                self._loop.call_later(self._beat_seconds, self._transport.abort)
            self.lost()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.is_over:
            self._transport.abort()
        self._loop.call_later(self._beat_seconds, self._check_pulse)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.close()

    def data_received(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        while len(unread) >= start + _LENGTH.size and not self.is_over:
            (length,) = _LENGTH.unpack_from(unread, start)
            if length > _STRANGERS_BYTES and not self.is_greeted:
                self.close()
            if len(unread) < (stop := start + _LENGTH.size + length):
                break
            self._take(unread[stop - length : stop])
            start = stop
        del unread[:start]
        if self.is_greeted:
            self._silent_beats = 0

    def _take(self, data: bytearray) -> None:
        try:
            frame = frames.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return self.close()
        if self.is_greeted:
            return self.received(frame)
        self.is_greeted = isinstance(frame, frames.Hello) and self.greeted(frame)
        return None if self.is_greeted else self.close()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and self._transport and not self._transport.is_closing():
            self._transport.writelines(unsent)

    def _check_pulse(self) -> None:
        """Beats are counted, so that a pause of this process is not taken for the peer's."""
        self._silent_beats += 1
        if self._silent_beats > BEATS_PER_LEASE:
            self.close()
        elif not self.is_over:
            if self.is_greeted:
                self.send(frames.Ping())
            self._loop.call_later(self._beat_seconds, self._check_pulse)
