"""A broker's life: recover, serve, drain, stop."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NoReturn, Protocol

import structlog

from headrace.broker.access import Keyring
from headrace.broker.clock import Clock, system_clock
from headrace.broker.compactor import Compactor
from headrace.broker.courier import Courier
from headrace.broker.engine import Engine
from headrace.broker.loader import Loader
from headrace.broker.timings import RequestTimings
from headrace.core import timers
from headrace.core.consumers import Holder
from headrace.core.settings import Limits, Settings
from headrace.errors import Damaged, DiskFull, HeadraceError, ShuttingDown, Unavailable
from headrace.journal.blocks import BlockReader
from headrace.journal.store import Store

log = structlog.get_logger()

_TICK_SECONDS = 1.0
_DRAIN_POLL_SECONDS = 0.02
_SALVAGE_ADVICE = "start from a backup, or salvage the rest with `headrace repair`"


class Attached(Protocol):
    """What a broker asks of its sessions."""

    holder: Holder

    def review(self) -> None: ...
    def interrupt(self, cause: HeadraceError) -> None: ...


class Broker:
    def __init__(
        self,
        store: Store,
        limits: Limits | None = None,
        defaults: Settings | None = None,
        clock: Clock = system_clock,
        seed: int | None = None,
    ) -> None:
        self.limits = limits or Limits()
        seed = secrets.randbits(128) if seed is None else seed
        self.engine = Engine(store, clock, seed, defaults or Settings(), self.limits)
        self.loader = Loader(BlockReader(store), clock)
        self.courier = Courier(self.engine, self.loader)
        self.compactor = Compactor(self.engine, self.loader)
        self.keyring: Keyring | None = None  # Without one, anyone may do anything.
        self.sessions: set[Attached] = set()
        self.timings = RequestTimings()
        self.own_clients: set[Callable[[], Awaitable[None]]] = set()  # How to stop each.
        self.ready = False  # For clients. It is recovered, and any import is done.
        self.draining = False
        self.closing = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Recover, then serve until the block ends. A failed store cancels the block and raises."""
        engine = self.engine
        try:
            try:
                await engine.recover()
            except Damaged as damage:
                raise Damaged(f"{damage}; {_SALVAGE_ADVICE}") from None
            async with asyncio.TaskGroup() as tasks:
                committing = tasks.create_task(engine.committer.run())
                chores = [tasks.create_task(self._tick()), tasks.create_task(self._tend())]
                yield
                for chore in chores:
                    chore.cancel()
                await engine.committer.vouch()
                committing.cancel()
        except BaseExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            engine.stop_alarm()
            self.loader.cancel_reads()
            engine.store.close()

    async def drain(self, timeout_ms: int) -> None:
        """Refuse publishes, deliver no more, and give consumers a while to settle."""
        self.draining = self.courier.stopped = True
        leases = self.engine.state.leases.values()
        try:
            await asyncio.gather(*(stop() for stop in list(self.own_clients)))
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_ms / 1000):
                    while any(lease.awaits_answer for lease in leases):
                        await asyncio.sleep(_DRAIN_POLL_SECONDS)
        finally:
            self.closing = True  # From here on, a connection that ends is the broker's doing.

    async def dismiss(self) -> None:
        """End all waits and subscriptions, and let the last replies go out."""
        for session in list(self.sessions):
            session.interrupt(ShuttingDown())
        await self.engine.committer.synced()

    def use_keys(self, keyring: Keyring) -> None:
        self.keyring = keyring
        for session in list(self.sessions):
            session.review()

    def check_open(self) -> None:
        if self.closing:
            raise ShuttingDown
        if not self.ready:
            raise Unavailable("the broker is starting; /readyz says when it is ready")

    def check_accepting(self) -> None:
        if self.draining:
            raise ShuttingDown
        if not self.engine.store.has_room():
            raise DiskFull(
                "the broker's disk is nearly full; consume or purge messages, or free some space"
            )

    async def _tick(self) -> NoReturn:
        engine = self.engine
        had_room = True
        while True:
            if had_room != (had_room := engine.store.has_room()):
                log.warning("the disk has room again" if had_room else "the disk is nearly full")
            records = engine.group.record_count
            await asyncio.sleep(_TICK_SECONDS)
            engine.apply(timers.sweep)
            await engine.store.check_room()
            if engine.group.record_count == records:
                await engine.committer.vouch()

    async def _tend(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                await self.compactor.tend()
            except OSError as error:  # The journal is whole, so serving goes on.
                log.error("could not write a snapshot", cause=error.strerror)
                await asyncio.sleep(5 * _TICK_SECONDS)
