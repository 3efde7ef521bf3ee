"""A subscription for a translator that awaits its messages."""

import asyncio
from collections import deque

from headrace.broker.session import Session
from headrace.errors import HeadraceError
from headrace.protocols.messages import Message, unpack
from headrace.wire.batch import Batch


class Inbox:
    """Bounded: a batch counts against the session's unsent bytes until it is taken out."""

    def __init__(
        self,
        session: Session,
        queue: str,
        prefetch: int,
        lease_ms: int | None = None,
        loss_spends_attempt: bool = True,
    ) -> None:
        self._session = session
        self._batches: deque[tuple[Batch, int]] = deque()
        self._changed = asyncio.Event()
        self._interruption: HeadraceError | None = None
        session.subscribe(queue, prefetch, lease_ms, self._put, self._end, loss_spends_attempt)

    async def get(self) -> list[Message]:
        """Raises if the broker has ended the subscription."""
        while not (self._batches or self._interruption):
            self._changed.clear()
            await self._changed.wait()
        if self._interruption:
            raise self._interruption
        batch, cost_bytes = self._batches.popleft()
        self._session.sent(cost_bytes)
        return unpack(batch)

    def _put(self, batch: Batch, cost_bytes: int) -> None:
        self._batches.append((batch, cost_bytes))
        self._changed.set()

    def _end(self, cause: HeadraceError) -> None:
        self._interruption = cause
        self._changed.set()
