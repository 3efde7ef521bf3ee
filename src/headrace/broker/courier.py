"""Carrying leased messages to consumers: wait for the sync, read the content, hand it over."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import structlog

from headrace.broker.committer import resolve
from headrace.broker.engine import Engine
from headrace.broker.loader import Loader, assemble
from headrace.core import delivery, settling
from headrace.core.consumers import Consumer
from headrace.core.delivery import Grant
from headrace.core.names import is_dead_letter_queue
from headrace.core.run import AVAILABLE, Run
from headrace.errors import Damaged, ShuttingDown
from headrace.wire.batch import Batch
from headrace.wire.tokens import Receipt

log = structlog.get_logger()

_DAMAGED_DELAY_MS = 3_600_000

Handover = Callable[[Batch, int], bool]
"""Given a batch and its cost in bytes. Returns False if the consumer has left."""


@dataclass(slots=True)
class _Recipient:
    handover: Handover
    last_delivery: "asyncio.Task[None] | None" = None


class Courier:
    def __init__(self, engine: Engine, loader: Loader) -> None:
        self.stopped = False
        self._engine = engine
        self._loader = loader
        self._recipients: dict[Consumer, _Recipient] = {}
        self._watchers: dict[asyncio.Future[None], str] = {}
        engine.before_seal.append(self._dispatch)

    def add(self, consumer: Consumer, handover: Handover) -> None:
        self._engine.apply(delivery.add_consumer, consumer)
        self._recipients[consumer] = _Recipient(handover)

    def remove(self, consumer: Consumer) -> None:
        delivery.remove_consumer(self._engine.state, consumer)
        self._recipients.pop(consumer, None)

    def take(self, consumer: Consumer, id: str, handover: Handover) -> None:
        if self.stopped:
            raise ShuttingDown
        self._send(self._engine.apply(delivery.take, consumer, id), _Recipient(handover))

    async def wait_for_messages(self, queue: str, wait_ms: int) -> None:
        """Until the queue has something ready, or the time is up."""
        watcher: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._watchers[watcher] = queue
        try:
            await asyncio.wait([watcher], timeout=wait_ms / 1000)
        finally:
            del self._watchers[watcher]

    def _dispatch(self) -> None:
        state = self._engine.state
        if self.stopped:
            state.consumers.stirred.clear()
            return
        for grant in delivery.dispatch(state):
            self._send(grant, self._recipients[grant.consumer])
        for watcher, name in self._watchers.items():
            queue = state.queues.get(name)
            if queue and not queue.paused and queue.table.count(*AVAILABLE):
                resolve(watcher)

    def _send(self, grant: Grant, recipient: _Recipient) -> None:
        synced, earlier = self._engine.committer.synced(), recipient.last_delivery
        carry = self._carry(grant, recipient.handover, synced, earlier)
        recipient.last_delivery = self._loader.start(carry)

    async def _carry(
        self,
        grant: Grant,
        handover: Handover,
        synced: "asyncio.Future[None]",
        earlier: "asyncio.Task[None] | None",
    ) -> None:
        await synced
        runs, contents = [], []
        for run in grant.runs:
            try:
                contents.append(await self._loader.content(run.origin, len(run)))
                runs.append(run)
            except Damaged as damage:
                self._quarantine(grant, run, damage)
        if earlier and not earlier.done():
            await asyncio.wait([earlier])
        batch = assemble(grant.consumer.queue, runs, contents, grant.lease, grant.lease_ms)
        if not handover(batch, grant.cost_bytes):
            self._engine.apply(settling.release, [Receipt(grant.lease, *run.range) for run in runs])

    def _quarantine(self, grant: Grant, run: Run, damage: Damaged) -> None:
        """Never deliver damaged content, and do not let it hold up the messages behind it."""
        queue = grant.consumer.queue
        log.error("withheld damaged messages", queue=queue, count=len(run), cause=str(damage))
        receipts = [Receipt(grant.lease, *run.range)]
        if is_dead_letter_queue(queue):
            self._engine.apply(settling.release, receipts, _DAMAGED_DELAY_MS)
        else:
            self._engine.apply(settling.reject, receipts, str(damage))
