"""The one API that every protocol calls. A session stands for one connection.

A plain method takes effect at once, so requests keep their order, but its result or error must not
leave the broker before `after_sync` calls back. What an awaitable yields is already durable.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from headrace.broker.broker import Broker
from headrace.broker.intake import Refused
from headrace.core import (
    admin,
    claiming,
    dead_letters,
    delivery,
    looks,
    publishing,
    ranges,
    retries,
    settling,
    staging,
    views,
)
from headrace.core.claiming import ClaimId, ClaimRequest
from headrace.core.consumers import Consumer, Holder
from headrace.core.outcomes import Request
from headrace.core.publishing import Options
from headrace.core.run import Run
from headrace.core.state import State
from headrace.errors import Damaged, HeadraceError, InvalidArgument, LimitReached
from headrace.wire.batch import Batch
from headrace.wire.tokens import IdRun, Receipt

T = TypeVar("T")

_MAX_SUBSCRIPTIONS = 1000  # On one connection.


class Session:
    def __init__(self, broker: Broker) -> None:
        if broker.sessions >= broker.limits.max_connections:
            raise LimitReached(f"the broker is at its max_connections of {broker.sessions:,}")
        broker.sessions += 1
        self.limits = broker.limits
        self.holder = Holder(broker.limits.max_unsent)
        self.after_sync = broker.engine.committer.after_sync
        self._broker = broker
        self._engine = broker.engine
        self._apply = broker.engine.apply
        self._subscriptions: dict[str, Consumer] = {}

    @property
    def congested(self) -> bool:
        return self._engine.congested

    def close(self) -> None:
        self._broker.sessions -= 1
        for queue in list(self._subscriptions):
            self.unsubscribe(queue)
        if not self._broker.closing:
            self._apply(settling.lose_holder, self.holder)

    # Publishing

    def publish(
        self,
        queue: str,
        bodies: Sequence[bytes],
        options: Sequence[Options] = (),
        request: Request | None = None,
    ) -> list[IdRun]:
        def rule(state: State) -> list[IdRun]:
            return publishing.publish(state, queue, bodies, options)

        return self._accept_once(request, list[IdRun], rule)

    def publish_each(self, queue: str, bodies: list[bytes], refused: Refused) -> None:
        """The cheapest way to publish: no ids, and each body succeeds or fails alone."""
        try:
            self._broker.check_accepting()
        except HeadraceError as error:
            for index in range(len(bodies)):
                refused(index, error)
        else:
            self._engine.intake.add(queue, bodies, refused)

    def publish_topic(
        self, routing_key: str, body: bytes, options: Options, request: Request | None = None
    ) -> dict[str, IdRun]:
        def rule(state: State) -> dict[str, IdRun]:
            return publishing.publish_topic(state, routing_key, body, options)

        return self._accept_once(request, dict[str, IdRun], rule)

    def stage(
        self,
        token: str,
        queue: str,
        bodies: Sequence[bytes],
        options: Sequence[Options],
        request: Request | None = None,
    ) -> None:
        def rule(state: State) -> None:
            staging.stage(state, token, queue, bodies, options)

        self._accept_once(request, type(None), rule)

    def commit_stages(
        self, tokens: list[str], writer: str, number: int, request: Request | None = None
    ) -> int | None:
        def rule(state: State) -> int | None:
            return staging.commit(state, tokens, writer, number)

        return self._once(request, cast(type[int | None], int | None), rule)

    def abort_stages(self, prefix: str) -> int:
        return self._apply(staging.abort, prefix)

    # Consuming

    def receive(
        self, queue: str, max_messages: int, wait_ms: int, lease_ms: int | None
    ) -> "asyncio.Future[Batch | None]":
        """Cancel the future if the client leaves."""
        loop, courier = asyncio.get_running_loop(), self._broker.courier
        consumer = Consumer(queue, max_messages, lease_ms=lease_ms)
        answer: asyncio.Future[Batch | None] = loop.create_future()

        def give_up() -> None:
            if consumer.active and not answer.done():
                courier.remove(consumer)
                answer.set_result(None)

        courier.add(consumer, lambda batch, _: _fulfil(answer, batch))
        answer.add_done_callback(lambda _: courier.remove(consumer))
        if wait_ms:
            timer = loop.call_later(wait_ms / 1000, self.after_sync, give_up)
            answer.add_done_callback(lambda _: timer.cancel())
        else:
            self.after_sync(give_up)
        return answer

    def take(self, queue: str, id: str, lease_ms: int | None) -> "asyncio.Future[Batch]":
        answer: asyncio.Future[Batch] = asyncio.get_running_loop().create_future()

        def handover(batch: Batch, _: int) -> bool:
            if not batch and not answer.done():
                answer.set_exception(Damaged(f"the content of message {id} is damaged"))
            return _fulfil(answer, batch)

        self._broker.courier.take(Consumer(queue, 1, lease_ms=lease_ms), id, handover)
        return answer

    def subscribe(
        self, queue: str, prefetch: int, lease_ms: int | None, push: Callable[[Batch, int], None]
    ) -> None:
        """`push` gets each batch with its cost, to pass to `sent` once the batch has left."""
        if queue in self._subscriptions:
            raise InvalidArgument(f"this connection is already subscribed to {queue!r}")
        if len(self._subscriptions) == _MAX_SUBSCRIPTIONS:
            raise LimitReached(f"a connection can have {_MAX_SUBSCRIPTIONS:,} subscriptions")
        consumer = Consumer(queue, prefetch, self.holder, lease_ms)

        def handover(batch: Batch, cost_bytes: int) -> bool:
            if consumer.active and batch:
                push(batch, cost_bytes)
                return True
            self.sent(cost_bytes)
            return False

        self._broker.courier.add(consumer, handover)
        self._subscriptions[queue] = consumer

    def unsubscribe(self, queue: str) -> None:
        if consumer := self._subscriptions.pop(queue, None):
            self._broker.courier.remove(consumer)

    def sent(self, cost_bytes: int) -> None:
        delivery.replenish(self._engine.state, self.holder, cost_bytes)
        if self._engine.state.consumers.stirred:
            self._engine.committer.wake()

    # Settling. Each returns the receipts that were stale.

    def ack(self, receipts: list[Receipt], request: Request | None = None) -> list[Receipt]:
        return self._once(request, list[Receipt], lambda state: settling.ack(state, receipts))

    def nack(
        self,
        receipts: list[Receipt],
        error: str,
        delay_ms: int | None,
        to_back: bool,
        request: Request | None = None,
    ) -> list[Receipt]:
        def rule(state: State) -> list[Receipt]:
            return settling.nack(state, receipts, error, delay_ms, to_back)

        return self._once(request, list[Receipt], rule)

    def release(
        self,
        receipts: list[Receipt],
        delay_ms: int | None,
        to_back: bool,
        request: Request | None = None,
    ) -> list[Receipt]:
        def rule(state: State) -> list[Receipt]:
            return settling.release(state, receipts, delay_ms, to_back)

        return self._once(request, list[Receipt], rule)

    def reject(
        self, receipts: list[Receipt], reason: str, request: Request | None = None
    ) -> list[Receipt]:
        def rule(state: State) -> list[Receipt]:
            return settling.reject(state, receipts, reason)

        return self._once(request, list[Receipt], rule)

    def extend(self, receipts: list[Receipt], length_ms: int) -> list[Receipt]:
        return self._apply(settling.extend, receipts, length_ms)

    # Claims

    async def claim(self, request: ClaimRequest, wait_ms: int) -> dict[str, int] | None:
        if self._broker.draining:
            request = replace(request, max_messages=0)
        reader = self._apply(claiming.advance, self.holder, request)
        if reader is None and wait_ms:
            await self._broker.courier.wait_for_messages(request.done.queue, wait_ms)
            return await self.claim(request, 0)
        result = None
        if reader and reader.claim:
            count = ranges.total(reader.claim.positions)
            result = {"epoch": reader.epoch, "number": reader.number, "count": count}
            result["claimed_at_ms"] = reader.claimed_at_ms
        await self._engine.committer.synced()
        return result

    def read_claim(self, id: ClaimId, skip: int, count: int) -> Awaitable[Batch]:
        return self._load(id.queue, self._apply(claiming.read, id, skip, count))

    def reject_claimed(self, id: ClaimId, reasons: Mapping[str, str], replace: bool) -> None:
        self._apply(claiming.note_rejects, id, reasons, replace)

    def readers(self, queue: str | None) -> list[dict[str, Any]]:
        return self._apply(views.readers, queue)

    def release_reader(
        self, queue: str, reader: str, requeue: bool, request: Request | None = None
    ) -> int:
        def rule(state: State) -> int:
            return claiming.release_reader(state, queue, reader, requeue)

        return self._once(request, int, rule)

    # Looking

    def stats(self, queue: str) -> dict[str, Any]:
        return self._apply(views.stats, queue)

    def queues(self, after: str, limit: int) -> list[dict[str, Any]]:
        return self._apply(views.queues, after, limit)

    def settings(self, queue: str) -> dict[str, Any]:
        return self._apply(views.settings, queue)

    def consumers(self, queue: str) -> list[dict[str, Any]]:
        return self._apply(views.consumers, queue)

    def browse(
        self, queue: str, state: str, cursor: int, limit: int
    ) -> tuple[Awaitable[Batch], int]:
        runs, next_cursor = self._apply(views.browse, queue, state, cursor, limit)
        return self._load(queue, runs), next_cursor

    def peek(self, queue: str, id: str) -> Awaitable[Batch]:
        return self._load(queue, self._apply(views.find, queue, id))

    def open_look(self, queue: str) -> dict[str, int]:
        return self._apply(looks.open_look, queue)

    def read_look(self, token: int, skip: int, count: int) -> Awaitable[Batch]:
        return self._load(*self._apply(looks.read, token, skip, count))

    def close_look(self, token: int) -> None:
        self._apply(looks.close, token)

    # Administering

    def configure(self, queue: str, changes: Iterable[tuple[str, str]]) -> None:
        self._apply(admin.configure, queue, changes)

    def set_paused(self, queue: str, paused: bool) -> None:
        self._apply(admin.set_paused, queue, paused)

    def bind(self, queue: str, pattern: str) -> None:
        self._apply(admin.bind, queue, pattern)

    def unbind(self, queue: str, pattern: str, request: Request | None = None) -> bool:
        return self._once(request, bool, lambda state: admin.unbind(state, queue, pattern))

    def purge(self, queue: str, request: Request | None = None) -> int:
        return self._once(request, int, lambda state: admin.purge(state, queue))

    def delete(self, queue: str, request: Request | None = None) -> int:
        return self._once(request, int, lambda state: admin.delete(state, queue))

    def redrive(
        self, queue: str, limit: int, ids: list[str], before: int, request: Request | None = None
    ) -> int:
        def rule(state: State) -> int:
            return dead_letters.redrive(state, queue, limit, ids, before)

        return self._once(request, int, rule)

    def repair(
        self,
        queue: str,
        ids: list[str],
        bodies: list[bytes],
        options: list[Options],
        request: Request | None = None,
    ) -> int:
        def rule(state: State) -> int:
            return dead_letters.repair(state, queue, ids, bodies, options)

        return self._accept_once(request, int, rule)

    async def compact(self) -> dict[str, int]:
        compactor = self._broker.compactor
        before_bytes = compactor.disk_bytes()
        try:
            await asyncio.shield(compactor.compact())
        except OSError as error:
            raise HeadraceError(f"could not write a snapshot: {error.strerror}") from error
        return {"before_bytes": before_bytes, "after_bytes": compactor.disk_bytes()}

    def _once(self, request: Request | None, result_type: type[T], rule: Callable[[State], T]) -> T:
        return self._apply(retries.once, request, result_type, rule)

    def _accept_once(
        self, request: Request | None, result_type: type[T], rule: Callable[[State], T]
    ) -> T:
        """For rules that store content. A retry is answered even while new content is refused."""

        def if_accepting(state: State) -> T:
            self._broker.check_accepting()
            return rule(state)

        return self._once(request, result_type, if_accepting)

    def _load(self, queue: str, runs: list[Run]) -> Awaitable[Batch]:
        synced, loader = self._engine.committer.synced(), self._broker.loader

        async def load() -> Batch:
            await synced
            return await loader.batch(queue, runs)

        return loader.start(load())


def _fulfil(answer: "asyncio.Future[Any]", batch: Batch) -> bool:
    if answer.done():
        return False
    answer.set_result(batch)
    return True
