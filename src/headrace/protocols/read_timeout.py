"""The read timeout. One timer serves all waits, since a timer for each slows every request."""

import asyncio
from typing import Any

from headrace.errors import Stalled

_ROUNDS = 4  # In one timeout. A wait may last one round longer.


class ReadTimeout:
    """A block under it raises `Stalled` if it waits too long."""

    def __init__(self, timeout_ms: int) -> None:
        self._round_seconds = timeout_ms / 1000 / _ROUNDS
        self._loop = asyncio.get_running_loop()
        self._round = 0
        self._began: dict[asyncio.Task[Any] | None, int] = {}
        self._ticking = False

    def __enter__(self) -> None:
        self._began[asyncio.current_task(self._loop)] = self._round
        if not self._ticking:
            self._tick()

    def __exit__(self, *_: object) -> None:
        task = asyncio.current_task(self._loop)
        if self._began.pop(task, None) is None and task and not task.uncancel():
            raise Stalled("the rest of the request did not arrive (read_timeout)") from None

    def _tick(self) -> None:
        self._round += 1
        for task, began in list(self._began.items()):
            if task and self._round - began > _ROUNDS:
                del self._began[task]
                task.cancel()
        self._ticking = bool(self._began)
        if self._ticking:
            self._loop.call_later(self._round_seconds, self._tick)
