"""Bounding how many requests are being read from callers who have shown no key."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from headrace.errors import Unavailable

T = TypeVar("T")


class UnauthenticatedLimit:
    """An honest request is small and comes at once, so it is the oldest read that gives way.

    It first gets a grace, so that the honest requests of a burst do not displace each other.
    """

    def __init__(self, max_reads: int = 256, grace_seconds: float = 1.0) -> None:
        self._max_reads = max_reads
        self._grace_seconds = grace_seconds
        self._reads: dict[asyncio.Timeout, None] = {}  # The oldest is the first.

    async def read(self, request: Awaitable[T]) -> T:
        if len(self._reads) == self._max_reads:
            del self._reads[oldest := next(iter(self._reads))]
            oldest.reschedule(asyncio.get_running_loop().time() + self._grace_seconds)
        try:
            async with asyncio.timeout(None) as timeout:
                self._reads[timeout] = None
                return await request
        except TimeoutError:
            raise Unavailable("too many callers without a key are sending; try again") from None
        finally:
            self._reads.pop(timeout, None)
