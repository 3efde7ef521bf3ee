"""Group commit: whatever happens during one sync goes into the next."""

import asyncio
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import NoReturn

from headrace.broker.futures import try_set_result
from headrace.broker.latency_histograms import Histogram
from headrace.journal.frame_builder import FrameBuilder
from headrace.journal.store import Store

_FEW_CALLBACKS = 3  # One client's request may make so many.
_GATHERING_TURNS = 3


class Committer:
    """The loop that seals the open frame, syncs it, and then calls those who waited for that."""

    def __init__(
        self,
        store: Store,
        frame_builder: FrameBuilder,
        prepare: Callable[[], None],
        rest: Callable[[], None],
        syncs: Histogram,
    ) -> None:
        """`prepare` runs just before each frame is sealed, and may add to it.

        `rest` runs when there is nothing more to commit, so no reply waits for it.
        """
        self.postponed: asyncio.Future[None] | None = None  # While a rule is half done.
        self._syncs = syncs
        self._store = store
        self._frame_builder = frame_builder
        self._prepare = prepare
        self._rest = rest
        self._callbacks: list[Callable[[], object]] = []
        self._wanted = False
        self._idle: asyncio.Future[None] | None = None  # An Event would cost each request more.
        self._force_frame = False
        self._ends_with_marker = False  # The last frame is empty, so all others were synced.

    def wake(self) -> None:
        self._wanted = True
        if self._idle:
            try_set_result(self._idle, None)
            self._idle = None

    def after_sync(self, callback: Callable[[], object]) -> None:
        """Call back, in order, once everything that has happened so far is durable."""
        self._callbacks.append(callback)
        if not self._wanted:
            self.wake()

    def synced(self, force_frame: bool = False) -> "asyncio.Future[None]":
        self._force_frame |= force_frame
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.after_sync(partial(try_set_result, future, None))
        return future

    async def write_marker_frame(self) -> None:
        """Follow the last frame with an empty one.

        Recovery must take damage to the last frame for an interrupted write. After this, damage to
        any confirmed message is reported as what it is.
        """
        await self.synced()
        if not self._ends_with_marker:
            await self.synced(force_frame=True)

    async def run(self) -> NoReturn:
        """Raises if the store fails, leaving that frame and all later ones unanswered."""
        loop = asyncio.get_running_loop()
        while True:
            if self._wanted:
                await asyncio.sleep(0)  # The append may not have yielded.
            else:
                self._rest()
                self._idle = loop.create_future()
                await self._idle
            if len(self._callbacks) > _FEW_CALLBACKS:
                await self._gather()
            while self.postponed:
                await self.postponed
            self._prepare()
            self._wanted = False
            callbacks, self._callbacks = self._callbacks, []
            sync_seconds = None
            if self._frame_builder.size_bytes or self._force_frame:
                self._ends_with_marker = not self._frame_builder.size_bytes
                self._force_frame = False
                frame, began = self._frame_builder.seal(), perf_counter()
                await self._store.append(frame)
                sync_seconds = perf_counter() - began
            elif callbacks:
                await self._store.check_owner()
            for callback in callbacks:
                callback()
            if sync_seconds is not None:
                self._syncs.observe(sync_seconds)

    async def _gather(self) -> None:
        """Many clients are busy, so let the requests that have arrived meanwhile share this sync.

        It never sleeps, and ends as soon as a turn of the loop brings none.
        """
        for _ in range(_GATHERING_TURNS):
            known = len(self._callbacks)
            await asyncio.sleep(0)
            if len(self._callbacks) == known:
                return
