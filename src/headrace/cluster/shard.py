"""One shard's time on this broker: it recovers, serves, and is then handed over or taken over."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

import structlog

from headrace.broker.broker import Broker
from headrace.cluster.outbox_relay import OutboxRelay
from headrace.core.rules.shipments import Shipment
from headrace.errors import HeadraceError, Unavailable
from headrace.journal.store import Fenced

log = structlog.get_logger()

_RETRIES_PER_LEASE = 5  # Of a shard that fails soon after each recovery.


class OpenChannel(Protocol):
    """What a shard asks of its channels when it leaves this broker."""

    async def wind_down(self) -> None:
        """Deliver no more, and wait until what was delivered is settled."""

    def end(self, cause: HeadraceError) -> None: ...


class Shard:
    """Runs the `Broker` of one shard in a task."""

    _task: asyncio.Task[None]

    def __init__(
        self,
        number: int,
        broker: Broker,
        handover_ms: int,
        send: Callable[[Shipment], Awaitable[None]],
    ) -> None:
        """`handover_ms` is how long a handover waits for subscribers to settle."""
        self.number = number
        self.broker = broker
        self.relay = OutboxRelay(broker, send)
        self.channels: set[OpenChannel] = set()
        self.is_serving = False
        self._handover_seconds = handover_ms / 1000
        self._leaving = asyncio.Event()

    @property
    def is_leaving(self) -> bool:
        return self._leaving.is_set()

    @property
    def stored_bytes(self) -> int:
        return self.broker.compactor.disk_bytes() + self.broker.engine.store.snapshot_bytes

    def start(self, on_change: Callable[[], None], lease_seconds: float) -> asyncio.Task[None]:
        """`on_change` is told when it begins to serve, and when it fails."""
        self._task = asyncio.create_task(self._run(on_change, lease_seconds))
        return self._task

    def wind_down(self) -> None:
        if self.is_serving or self.is_leaving:
            self._leaving.set()
        else:
            self.abandon()

    def abandon(self) -> asyncio.Task[None]:
        self.is_serving = False
        if not self._task.cancelling():
            self._task.cancel()
        return self._task

    async def _run(self, on_change: Callable[[], None], lease_seconds: float) -> None:
        structlog.contextvars.bind_contextvars(shard=self.number)
        loop, serving_since = asyncio.get_running_loop(), None
        try:
            async with self.broker.running():
                self.is_serving, serving_since = True, loop.time()
                on_change()
                await self._serve()
        except Fenced:
            log.warning("a shard was taken over")
        except Exception as error:
            expected = isinstance(error, HeadraceError)
            log.error("a shard failed", cause=str(error), exc_info=None if expected else error)
            on_change()
            if serving_since is None:  # It would fail the same way at once.
                await asyncio.sleep(lease_seconds)
            elif loop.time() < serving_since + lease_seconds:  # A retry may be what makes it fail.
                await asyncio.sleep(lease_seconds / _RETRIES_PER_LEASE)

    async def _serve(self) -> None:
        broker = self.broker
        log.info("serving a shard", **broker.summary())
        try:
            async with asyncio.TaskGroup() as tasks:
                relaying = tasks.create_task(self.relay.run())
                await self._leaving.wait()
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._handover_seconds):
                        await asyncio.gather(*(channel.wind_down() for channel in self.channels))
                relaying.cancel()  # The next owner sends what is left.
            # Whatever was let in gets its answer, so a handover leaves nothing in doubt.
            self.is_serving = False
            await broker.synced()
            broker.dispatcher.stopped = True
            await broker.loader.finish_reads()
            await broker.synced()
            log.info("handing a shard over")
        finally:
            self.is_serving, broker.closing = False, True
            for channel in list(self.channels):
                channel.end(Unavailable("the queue is moving to another broker; subscribe again"))
