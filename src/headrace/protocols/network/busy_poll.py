"""Polling for the next request in place of sleeping, while requests closely follow replies."""

import asyncio
import os
from time import perf_counter

_STREAK = 8  # So that a client that pauses now and then costs no polling at all.


class BusyPoller:
    """Keeps the event loop turning for a moment after a reply, if a request is likely to follow."""

    def __init__(self, soon_ms: int) -> None:
        self._soon_seconds = soon_ms / 1000
        self._loop = asyncio.get_running_loop()
        self._streak = 0  # Of replies after which a request came soon.
        self._until: float | None = None  # None unless the latest event was a reply.
        self._polling = False

    def replied(self) -> None:
        self._until = perf_counter() + self._soon_seconds
        if self._streak >= _STREAK and not self._polling:
            self._poll()

    def heard(self) -> None:
        if self._until is not None:
            self._streak = self._streak + 1 if perf_counter() < self._until else 0
            self._until = None

    def _poll(self) -> None:
        """A loop with a callback to run looks at its sockets without sleeping."""
        self._polling = self._until is not None and perf_counter() < self._until
        if self._polling:
            os.sched_yield()  # The client may be waiting for this very core.
            self._loop.call_soon(self._poll)
