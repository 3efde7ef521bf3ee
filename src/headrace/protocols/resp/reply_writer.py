"""What a connection sends: replies and pushes in order, and which pushes are still on their way."""

import asyncio
from collections import deque
from collections.abc import Callable

from headrace.broker.futures import MaybeFuture
from headrace.core.rules.delivery import MAX_PREFETCH
from headrace.core.steps import Steps
from headrace.wire.batch import ID_SPAN, Batch
from headrace.wire.ids import Receipt

_Entry = tuple[MaybeFuture[bytes], Callable[[], None] | None]


class ReplyWriter:
    """Bounded, since a push counts against the session's unsent bytes until it is written."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self.unsynced_turns = 0  # Whose replies are yet to be given to `send_turn`.
        self._write = write
        self._waiting: deque[_Entry] = deque()
        self._withheld: list[tuple[MaybeFuture[bytes], Callable[[], None]]] = []
        self._open_replies = 0

    def send_turn(self, replies: bytes) -> None:
        self.unsynced_turns -= 1
        if self._waiting:
            self._waiting.append((replies, None))
        else:
            self._write(replies)

    def send(self, data: MaybeFuture[bytes], written: Callable[[], None]) -> None:
        if not self._waiting and isinstance(data, bytes):
            self._write(data)
            written()
            return
        self._waiting.append((data, written))
        if isinstance(data, asyncio.Future):
            data.add_done_callback(self._flush)

    def push(self, data: MaybeFuture[bytes], written: Callable[[], None]) -> None:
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


class PushesInTransit:
    """The pushes that a client has not yet said it received, whose receipts it cannot know.

    Nothing is kept for a client that has never asked, and never over `MAX_PREFETCH` messages.
    """

    def __init__(self) -> None:
        self.lease_ms = 0  # Of the latest push.
        self._is_tracking = False
        self._push_count = 0
        self._message_count = 0
        self._pushes: deque[tuple[int, int, bytes]] = deque()  # Each lease, length and id spans.

    def add(self, batch: Batch) -> None:
        self._push_count += 1
        if self._is_tracking:
            self.lease_ms, length = batch.lease_ms, len(batch)
            self._pushes.append((batch.lease, length, bytes(batch.id_spans)))
            self._message_count += length
            while self._message_count > MAX_PREFETCH:
                self._forget_oldest()

    def after(self, received_count: int) -> Steps[list[Receipt]]:
        """The receipts of all but the connection's first so many pushes, which are forgotten."""
        self._is_tracking = True
        while len(self._pushes) > max(0, self._push_count - received_count):
            self._forget_oldest()
        receipts = []
        for lease, _, spans in list(self._pushes):
            for position, length, *_ in ID_SPAN.iter_unpack(spans):
                receipts.append(Receipt(lease, position, position + length))
                yield 1
        return receipts

    def _forget_oldest(self) -> None:
        self._message_count -= self._pushes.popleft()[1]
