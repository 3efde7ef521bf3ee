"""Delivering leased messages to consumers: wait for the sync, read the content, and pass it on."""

import asyncio
from collections.abc import Callable
from functools import partial

import msgspec
import structlog

from headrace.broker.buffer_budget import BufferBudget
from headrace.broker.engine import Engine
from headrace.broker.futures import try_set_result
from headrace.broker.message_loader import MessageLoader, assemble, whole_pieces
from headrace.core.consumers import Consumer
from headrace.core.index.run import AVAILABLE, Origin, Run
from headrace.core.rules import delivery, settling
from headrace.core.rules.delivery import LeasedBatch
from headrace.errors import Damaged, HeadraceError, ShuttingDown
from headrace.journal.store import StoreError, Unreadable
from headrace.wire.batch import Batch
from headrace.wire.block import Block
from headrace.wire.ids import Receipt
from headrace.wire.names import is_dead_letter_queue

log = structlog.get_logger()

_DAMAGED_DELAY_MS = 3_600_000
_UNREADABLE_DELAY_MS = 1000
_REREAD_PAUSE_MS = 150

Deliver = Callable[[Batch, int], bool]
"""Is given a batch and its cost in bytes. Returns False if the consumer has left."""


Failed = Callable[[HeadraceError], None]
"""Is told, before the delivery, why some of the messages could not be read."""


class _Recipient(msgspec.Struct):
    """Where one consumer's batches go. Each waits for the last, so that they keep their order."""

    deliver: Deliver
    failed: Failed | None = None
    last_delivery: "asyncio.Task[None] | None" = None


class Dispatcher:
    """Leases ready messages just before each seal, so that a delivery shares that sync."""

    def __init__(self, engine: Engine, loader: MessageLoader, buffers: BufferBudget) -> None:
        self.stopped = False
        self._engine = engine
        self._loader = loader
        self._buffers = buffers
        self._recipients: dict[Consumer, _Recipient] = {}
        self._watchers: dict[asyncio.Future[None], str] = {}
        engine.before_seal.append(self._dispatch)

    def add(self, consumer: Consumer, deliver: Deliver) -> None:
        self._engine.apply(delivery.add_consumer, consumer)
        self._recipients[consumer] = _Recipient(deliver)

    def remove(self, consumer: Consumer) -> None:
        delivery.remove_consumer(self._engine.state, consumer)
        self._recipients.pop(consumer, None)

    def serve_at_once(self, poll: Consumer, deliver: Deliver) -> bool:
        """Serve a poll without adding it to those that wait. Returns whether it could."""
        leased = None if self.stopped else self._engine.apply(delivery.serve_at_once, poll)
        if leased:
            self._send(leased, _Recipient(deliver))
        return leased is not None

    def take(
        self, consumer: Consumer, id: str, deliver: Deliver, failed: Failed | None = None
    ) -> None:
        if self.stopped:
            raise ShuttingDown
        self._send(self._engine.apply(delivery.take, consumer, id), _Recipient(deliver, failed))

    async def wait_for_messages(self, queue: str, wait_ms: int) -> None:
        """Wait until the queue has something ready, or the time is up."""
        watcher: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._watchers[watcher] = queue
        try:
            await asyncio.wait([watcher], timeout=wait_ms / 1000)
        finally:
            del self._watchers[watcher]

    def _dispatch(self) -> None:
        state = self._engine.state
        if self.stopped:
            state.consumers.dirty_queues.clear()
            return
        for leased in delivery.dispatch(state) if state.consumers.dirty_queues else ():
            self._send(leased, self._recipients[leased.consumer])
        for watcher, name in self._watchers.items():
            queue = state.queues.get(name)
            if queue and not queue.paused and queue.index.count(*AVAILABLE):
                try_set_result(watcher, None)

    def _send(self, leased: LeasedBatch, recipient: _Recipient) -> None:
        committer, earlier = self._engine.committer, recipient.last_delivery
        may_go = (not earlier or earlier.done()) and self._buffers.may_skip_wait(leased.cost_bytes)
        contents = self._cached_contents(leased.runs) if may_go else None
        if contents is None:
            reading = self._deliver_later(leased, recipient, committer.synced(), earlier)
            recipient.last_delivery = self._loader.start(reading)
        else:
            committer.after_sync(
                partial(self._deliver, leased, recipient.deliver, leased.runs, contents)
            )

    def _cached_contents(self, runs: list[Run]) -> list[Block] | None:
        """If all were just published or read, the delivery needs no read, and so no task."""
        fresh, contents = self._engine.frame_builder.blocks_by_address, []
        for run in runs:
            address, slot = run.origin.address, run.origin.slot
            block = (
                Block.decode(fresh[address])
                if address in fresh
                else self._loader.blocks.cached(address)
            )
            if block is None or run.origin.note:
                return None
            contents.append(block.cut(slot, slot + len(run)))
        return contents

    async def _deliver_later(
        self,
        leased: LeasedBatch,
        recipient: _Recipient,
        synced: "asyncio.Future[None]",
        earlier: "asyncio.Task[None] | None",
    ) -> None:
        await synced
        async with self._buffers.room_to_load(leased.cost_bytes):
            await self._read_and_deliver(leased, recipient, earlier)

    async def _read_and_deliver(
        self, leased: LeasedBatch, recipient: _Recipient, earlier: "asyncio.Task[None] | None"
    ) -> None:
        pieces = whole_pieces(leased.runs)
        try:
            found = [await self._read(origin, count) for origin, count, _ in pieces]
            if failures := [at for at, each in enumerate(found) if isinstance(each, Unreadable)]:
                # Most causes pass at once. If this one lasts, the pause slows the redeliveries.
                pause_ms = min(_REREAD_PAUSE_MS, leased.lease_ms // 4 or _REREAD_PAUSE_MS)
                await asyncio.sleep(pause_ms / 1000)
                for at in failures:
                    found[at] = await self._read(*pieces[at][:2])
        except StoreError:  # The next commit fails too, and that stops the broker.
            return
        runs, contents = [], []
        unread: list[tuple[list[Run], Unreadable]] = []
        for (_, _, alike), content in zip(pieces, found, strict=True):
            if isinstance(content, Damaged):
                self._quarantine(leased, alike, content)
            elif isinstance(content, Unreadable):
                unread.append((alike, content))
            else:
                runs += alike
                contents.append(content)
        if unread:
            self._postpone(leased, [run for alike, _ in unread for run in alike], unread[0][1])
            if recipient.failed:
                recipient.failed(unread[0][1])
        if earlier and not earlier.done():
            await asyncio.wait([earlier])
        self._deliver(leased, recipient.deliver, runs, contents)

    async def _read(self, origin: Origin, count: int) -> Block | Damaged | Unreadable:
        try:
            return await self._loader.content(origin, count)
        except (Damaged, Unreadable) as failure:
            return failure

    def _deliver(
        self, leased: LeasedBatch, deliver: Deliver, runs: list[Run], contents: list[Block]
    ) -> None:
        batch = assemble(leased.consumer.queue, runs, contents, leased.lease, leased.lease_ms)
        if not deliver(batch, leased.cost_bytes):
            self._engine.apply(
                settling.release, [Receipt(leased.lease, *run.range) for run in runs]
            )

    def _postpone(self, leased: LeasedBatch, runs: list[Run], cause: Unreadable) -> None:
        """They may well be healthy, so they lose nothing but a moment, and others go ahead."""
        queue, count = leased.consumer.queue, sum(map(len, runs))
        log.error("postponed unreadable messages", queue=queue, count=count, cause=str(cause))
        receipts = [Receipt(leased.lease, *run.range) for run in runs]
        self._engine.apply(settling.postpone, receipts, _UNREADABLE_DELAY_MS)

    def _quarantine(self, leased: LeasedBatch, runs: list[Run], damage: Damaged) -> None:
        """Never deliver damaged content, and do not let it hold up the messages behind it."""
        queue = leased.consumer.queue
        count = sum(map(len, runs))
        log.error("withheld damaged messages", queue=queue, count=count, cause=str(damage))
        receipts = [Receipt(leased.lease, *run.range) for run in runs]
        if is_dead_letter_queue(queue):
            self._engine.apply(settling.release, receipts, _DAMAGED_DELAY_MS)
        else:
            self._engine.apply(settling.reject, receipts, str(damage))
