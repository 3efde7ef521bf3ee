"""A subscription for a translator that awaits its messages."""

import asyncio
from collections import deque

from headrace.broker.client_errors import to_client_error
from headrace.errors import HeadraceError
from headrace.protocols.hosts import AnySession
from headrace.protocols.messages import Message, unpack_in_steps
from headrace.wire.batch import Batch


class Inbox:
    """Bounded: a batch counts against the session's unsent bytes until it is taken out."""

    def __init__(
        self,
        session: AnySession,
        queue: str,
        prefetch: int,
        lease_ms: int | None = None,
        loss_spends_attempt: bool = True,
    ) -> None:
        self._session = session
        self._batches: deque[tuple[Batch, int]] = deque()
        self._changed = asyncio.Event()
        self._interruption: HeadraceError | None = None
        callbacks = self._put, self._end
        if pending := session.subscribe(queue, prefetch, lease_ms, *callbacks, loss_spends_attempt):
            pending.add_done_callback(self._end_if_refused)

    def check(self) -> None:
        """Raises if the broker has ended the subscription."""
        if self._interruption:
            raise self._interruption

    async def get(self) -> list[Message]:
        while not (self._batches or self._interruption):
            self._changed.clear()
            await self._changed.wait()
        self.check()
        batch, cost_bytes = self._batches.popleft()
        self._session.sent(cost_bytes)
        return await self._session.scheduler.complete(unpack_in_steps(batch))

    def _put(self, batch: Batch, cost_bytes: int) -> None:
        self._batches.append((batch, cost_bytes))
        self._changed.set()

    def _end_if_refused(self, subscribed: "asyncio.Future[None]") -> None:
        if not subscribed.cancelled() and (error := subscribed.exception()):
            self._end(to_client_error(error))

    def _end(self, cause: HeadraceError) -> None:
        self._interruption = cause
        self._changed.set()
