"""What a connection sends, kept in order while a long push is still being encoded."""

import asyncio
from collections import deque
from collections.abc import Callable

from headrace.broker.futures import MaybeFuture

_Entry = tuple[MaybeFuture[bytes], Callable[[], None] | None]


class ReplyWriter:
    """Bounded, since a push counts against the session's unsent bytes until it is written."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._waiting: deque[_Entry] = deque()
        self._withheld: list[_Entry] = []
        self._open_replies = 0

    def send(self, data: MaybeFuture[bytes], written: Callable[[], None] | None = None) -> None:
        if not (self._waiting or written) and isinstance(data, bytes):
            self._write(data)
            return
        self._waiting.append((data, written))
        if isinstance(data, asyncio.Future):
            data.add_done_callback(self._flush)
        elif len(self._waiting) == 1:
            self._flush()

    def push(self, data: MaybeFuture[bytes], written: Callable[[], None] | None) -> None:
        if self._open_replies:
            self._withheld.append((data, written))
        else:
            self.send(data, written)

    def open_reply(self) -> None:
        """A reply will leave in pieces, and no push may come between them."""
        self._open_replies += 1

    def close_reply(self) -> None:
        self._open_replies -= 1
        withheld, self._withheld = self._withheld, []
        for entry in withheld:
            self.push(*entry)

    def discard(self) -> None:
        """The connection has gone, so nothing more need be encoded."""
        for data, _ in (*self._waiting, *self._withheld):
            if isinstance(data, asyncio.Future):
                data.cancel()
        self._waiting.clear()
        self._withheld.clear()

    def _flush(self, _: object = None) -> None:
        while self._waiting:
            data, written = self._waiting[0]
            if isinstance(data, asyncio.Future):
                if not data.done() or data.cancelled():
                    return
                data = data.result()
            self._waiting.popleft()
            self._write(data)
            if written:
                written()
