"""A worker's acks and nacks, sent in the background. Acks that arrive together go together."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable
from concurrent.futures import Future

from headrace.client import background_loop
from headrace.client.async_client import AsyncClient
from headrace.client.message import LeasedMessage
from headrace.errors import HeadraceError

log = logging.getLogger("headrace")


class AckBatcher:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._outcomes: deque[tuple[LeasedMessage, str | None]] = deque()  # At most a prefetch.
        self._scheduled = False
        self._sending = asyncio.Lock()

    def ack(self, message: LeasedMessage) -> None:
        self._add(message, None)

    def nack(self, message: LeasedMessage, error: str) -> None:
        self._add(message, error)

    def flush(self) -> Future[None]:
        return background_loop.submit(self._send())

    def _add(self, message: LeasedMessage, error: str | None) -> None:
        self._outcomes.append((message, error))
        if not self._scheduled:
            self._scheduled = True
            self.flush()

    async def _send(self) -> None:
        async with self._sending:
            self._scheduled = False
            by_error: dict[str | None, list[LeasedMessage]] = {}
            while self._outcomes:
                message, error = self._outcomes.popleft()
                by_error.setdefault(error, []).append(message)
            client = self._client
            calls = [
                client.ack(messages) if error is None else client.nack(messages, error)
                for error, messages in by_error.items()
            ]
            await asyncio.gather(*map(_logging_failure, calls))


async def _logging_failure(call: Awaitable[None]) -> None:
    try:
        await call
    except HeadraceError as error:
        log.warning("could not settle, so the work may be done again: %s", error)
