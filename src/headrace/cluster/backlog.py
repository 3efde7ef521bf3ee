"""The bound on content that a member has taken in and that no shard has yet confirmed."""

import asyncio
from collections.abc import Sequence
from typing import Any

_MAX_BYTES = 32 * 2**20
_BYTES_PER_MESSAGE = 100  # So that empty ones are not free.


class InFlightBytes:
    def __init__(self) -> None:
        self.has_room = asyncio.Event()
        self.has_room.set()
        self._size_bytes = 0

    def count(self, bodies: Sequence[bytes], until: asyncio.Future[Any]) -> None:
        size_bytes = sum(map(len, bodies)) + _BYTES_PER_MESSAGE * len(bodies)
        self._add(size_bytes)
        until.add_done_callback(lambda _: self._add(-size_bytes))

    def _add(self, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        (self.has_room.clear if self._size_bytes > _MAX_BYTES else self.has_room.set)()
