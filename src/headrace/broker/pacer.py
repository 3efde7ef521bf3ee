"""Long work shares the event loop by doing a slice at a time."""

import asyncio

from headrace.broker.clock import Clock

_SLICE_MS = 3


class TimeSlicer:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._began_ms = clock().monotonic_ms

    async def pace(self) -> None:
        """Give others a turn, if this slice is used up."""
        if self._clock().monotonic_ms - self._began_ms >= _SLICE_MS:
            await asyncio.sleep(0)
            self._began_ms = self._clock().monotonic_ms
