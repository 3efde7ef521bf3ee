"""Reading requests from callers who have shown no key."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from headrace.errors import Unavailable

T = TypeVar("T")

_MAX_READS = 3
_GRACE_SECONDS = 0.1  # So that honest requests in a burst do not displace each other.


class Strangers:
    """gRPC gathers a request of up to `max_body` before it shows any, so few are read at once.

    An honest request is small, and comes with its call. So it is the oldest read that gives way.
    """

    def __init__(self) -> None:
        self._reads: list[asyncio.Timeout] = []

    async def read(self, request: Awaitable[T]) -> T:
        if len(self._reads) == _MAX_READS:
            self._reads.pop(0).reschedule(asyncio.get_running_loop().time() + _GRACE_SECONDS)
        try:
            async with asyncio.timeout(None) as timeout:
                self._reads.append(timeout)
                return await request
        except TimeoutError:
            raise Unavailable("too many callers without a key are sending; try again") from None
        finally:
            if timeout in self._reads:
                self._reads.remove(timeout)
