"""The one API that every protocol calls. A session stands for one connection, or one request.

A plain method takes effect at once, so requests keep their order, but its result or error must not
leave the broker before `after_sync` calls back. What an awaitable yields is already durable.
Each method checks the caller's grants, so no protocol can go round them.

A method that returns `MaybeFuture` is plain unless its work is too long for one turn of the loop.
Then it returns a future, and a caller that needs order waits for it. A cluster's sessions have the
same methods, but the plain ones always return futures.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec

from headrace.broker.bulk import BulkOperations
from headrace.broker.futures import MaybeFuture, detach, try_set_exception, try_set_result
from headrace.broker.grants import UNRESTRICTED, Grants, Right
from headrace.broker.monitoring import Monitoring
from headrace.broker.one_time_tokens import new_token
from headrace.broker.publish_batcher import PendingPublish, Refused
from headrace.core.consumers import Consumer
from headrace.core.name_checks import check_name, with_dead_letters
from headrace.core.rules import (
    dead_letters,
    delivery,
    idempotency,
    message_locks,
    publishing,
    queue_admin,
    settling,
)
from headrace.core.rules.idempotency import RequestId
from headrace.core.state import State
from headrace.core.steps import RECORD_WORK, Steps, chunks, finish, sort
from headrace.core.views import queue_views
from headrace.errors import (
    Damaged,
    HeadraceError,
    ShuttingDown,
    Unavailable,
)
from headrace.wire import views
from headrace.wire.batch import Batch
from headrace.wire.ids import IdRun, Receipt, format_id, format_ids, merge_receipts
from headrace.wire.options import PublishOptions

if TYPE_CHECKING:
    from headrace.broker.broker import Broker

P = ParamSpec("P")

_Stale = MaybeFuture[list[Receipt]]
_RECEIPTS_PER_PART = 500


class _Waiter(NamedTuple):
    """A subscription or a long poll, and how to tell the client that the broker has ended it."""

    consumer: Consumer
    interrupted: Callable[[HeadraceError], None]


class Session(BulkOperations, Monitoring):
    def __init__(self, broker: "Broker", grants: Grants | None = None) -> None:
        super().__init__(broker, grants)
        self._subscriptions: dict[str, _Waiter] = {}
        self._polls: set[_Waiter] = set()
        self._settling: asyncio.Future[list[Receipt]] | None = None  # A long list of receipts.

    @property
    def subscription_count(self) -> int:
        return len(self._subscriptions)

    def close(self) -> None:
        self._broker.sessions.discard(self)
        self.connection.open = False
        for queue in list(self._subscriptions):
            self.unsubscribe(queue)
        if self._settling and not self._settling.done():  # The last acks come first.
            self._settling.add_done_callback(lambda _: self.close())
        elif self.connection.leases and not self._broker.closing:
            if self._engine.step_runner.paused:  # A rule now would have to finish that one first.
                self.after_sync(self.close)
            else:
                self._apply(settling.lose_connection, self.connection)

    def reset(self) -> None:
        """End its subscriptions, give back what they hold, and forget the caller's key."""
        for queue in list(self._subscriptions):
            self.unsubscribe(queue)
        self.release_all()
        self._digest = None

    def issue_token(self) -> bytes:
        """It stands for the caller's key, once."""
        self._broker.tokens.keep(token := new_token(), self._own_digest())
        return token

    def sign_in_by_token(self, token: bytes) -> None:
        self._sign_in_as_redeemed(self._broker.tokens.redeem(token))

    def _awaited_queues(self) -> list[str]:
        return [wish.consumer.queue for wish in (*self._subscriptions.values(), *self._polls)]

    def interrupt(self, cause: HeadraceError) -> None:
        wishes = [*self._subscriptions.values(), *self._polls]
        self._subscriptions.clear()
        for consumer, interrupted in wishes:
            self._broker.dispatcher.remove(consumer)
            interrupted(cause)

    # Publishing

    def publish(
        self,
        queue: str,
        bodies: Sequence[bytes],
        options: Sequence[PublishOptions] = (),
        request: RequestId | None = None,
    ) -> MaybeFuture[list[IdRun]]:
        self.grants().require(Right.PUBLISH, queue)
        steps = publishing.publish(self._state, queue, bodies, options)
        return self._run_once(request, list[IdRun], self._if_accepting(steps))

    def publish_now(self, queue: str, bodies: Sequence[bytes]) -> list[IdRun]:
        """It never pauses, so it is only for an import, before any client is let in."""
        self.grants().require(Right.PUBLISH, queue)
        steps = self._if_accepting(publishing.publish(self._state, queue, bodies))
        return self._apply(lambda _: finish(steps))

    def publish_each(self, queue: str, bodies: list[bytes], refused: Refused) -> None:
        """The cheapest way to publish: no ids, and each body succeeds or fails alone."""
        self._hand_in(queue, PendingPublish(bodies, refused))

    async def publish_one(
        self, queue: str, body: bytes, options: PublishOptions | None = None
    ) -> str:
        """Stored in one batch with whatever else arrives for the queue. Returns the id."""
        if self._engine.step_runner.paused:
            await self.scheduler.wait(used_ms=0)
        if options and options.dedup_id:
            [(serial, boot_id, _)] = await self.durable(self.publish(queue, [body], [options]))
            return format_id(serial, boot_id)
        refusals: dict[int, HeadraceError] = {}
        self._hand_in(queue, parcel := PendingPublish([body], refusals.__setitem__, options))
        await self.synced()
        if refusals:
            raise refusals[0]
        return format_id(parcel.serial, self._engine.state.boot_id)

    def publish_topic(
        self,
        routing_key: str,
        body: bytes,
        options: PublishOptions,
        request: RequestId | None = None,
    ) -> MaybeFuture[dict[str, IdRun]]:
        def store(bound: list[str]) -> Steps[dict[str, IdRun]]:
            yield from self._require_on_each(Right.PUBLISH, bound)
            return (yield from publishing.publish_topic(state, routing_key, bound, body, options))

        def route_and_store() -> Steps[MaybeFuture[dict[str, IdRun]]]:
            bound = yield from state.topics.route(routing_key)
            return self._run_once(request, dict[str, IdRun], self._if_accepting(store(bound)))

        state = self._state
        check_name(routing_key, "a routing key")
        self.grants().require_somewhere(Right.PUBLISH)
        return self._interleave(route_and_store())

    def _require_on_each(self, right: Right, queues: Sequence[str]) -> Steps[None]:
        for some in chunks(queues):
            self.grants().require(right, *some)
            yield len(some)

    def _hand_in(self, queue: str, parcel: PendingPublish) -> None:
        try:
            if (grants := self.grants()) is not UNRESTRICTED:
                grants.require(Right.PUBLISH, queue)
            self._broker.check_accepting()
        except HeadraceError as error:
            for index in range(len(parcel.bodies)):
                parcel.refused(index, error)
        else:
            (publish_batcher := self._engine.publish_batcher).add(queue, parcel)
            if publish_batcher.is_full:
                self._run(publish_batcher.take())

    # Consuming

    def receive(
        self, queue: str, max_messages: int, wait_ms: int, lease_ms: int | None
    ) -> "asyncio.Future[Batch | None]":
        """Cancel the future if the client leaves."""
        self.grants().require(Right.CONSUME, queue)
        loop, dispatcher = asyncio.get_running_loop(), self._broker.dispatcher
        consumer = Consumer(queue, max_messages, lease_ms=lease_ms)
        answer: asyncio.Future[Batch | None] = loop.create_future()
        handover = partial(_hand_over, answer)
        if dispatcher.serve_at_once(consumer, handover):
            return answer
        poll = _Waiter(consumer, partial(try_set_exception, answer))

        def give_up() -> None:
            if consumer.active and not answer.done():
                dispatcher.remove(consumer)
                answer.set_result(None)

        def finish(_: object) -> None:
            dispatcher.remove(consumer)
            self._polls.remove(poll)

        dispatcher.add(consumer, handover)
        self._polls.add(poll)
        answer.add_done_callback(finish)
        if wait_ms:
            self.has_waited = True
            timer = loop.call_later(wait_ms / 1000, self.after_sync, give_up)
            answer.add_done_callback(lambda _: timer.cancel())
        else:
            self.after_sync(give_up)
        return answer

    def take(self, queue: str, id: str, lease_ms: int | None) -> "asyncio.Future[Batch]":
        self.grants().require(Right.CONSUME, queue)
        answer: asyncio.Future[Batch] = asyncio.get_running_loop().create_future()

        def handover(batch: Batch, _: int) -> bool:
            if not batch:
                try_set_exception(answer, Damaged(f"the content of message {id} is damaged"))
            return try_set_result(answer, batch)

        consumer = Consumer(queue, 1, lease_ms=lease_ms)
        self._broker.dispatcher.take(consumer, id, handover, partial(try_set_exception, answer))
        return answer

    def subscribe(
        self,
        queue: str,
        prefetch: int,
        lease_ms: int | None,
        push: Callable[[Batch, int], None],
        interrupted: Callable[[HeadraceError], None] = lambda cause: None,
        loss_spends_attempt: bool = True,
    ) -> None:
        """`push` gets each batch with its cost, to pass to `sent` once the batch has left."""
        self._check_can_subscribe(queue, self._subscriptions)
        consumer = Consumer(queue, prefetch, self.connection, lease_ms, loss_spends_attempt)

        def handover(batch: Batch, cost_bytes: int) -> bool:
            if consumer.active and batch:
                batch.suspect = consumer.isolating and self.connection.shared
                push(batch, cost_bytes)
                return True
            self.sent(cost_bytes)
            return False

        self._broker.dispatcher.add(consumer, handover)
        self._subscriptions[queue] = _Waiter(consumer, interrupted)
        self.has_waited = True

    def unsubscribe(self, queue: str) -> None:
        if wish := self._subscriptions.pop(queue, None):
            self._broker.dispatcher.remove(wish.consumer)

    def set_shared(self, queue: str, shared: bool) -> None:
        """Say whether the subscriber's process also works on what other connections hold."""
        self.grants().require(Right.CONSUME, queue)
        self.connection.shared = shared

    def sent(self, cost_bytes: int) -> None:
        delivery.replenish(self._engine.state, self.connection, cost_bytes)
        if self._engine.state.consumers.dirty_queues:
            self._engine.committer.wake()

    # Settling. Each returns the receipts that were stale.

    def ack(self, receipts: list[Receipt], request: RequestId | None = None) -> _Stale:
        return self._settle(request, settling.ack, receipts)

    def nack(
        self,
        receipts: list[Receipt],
        error: str,
        delay_ms: int | None,
        to_back: bool,
        request: RequestId | None = None,
    ) -> _Stale:
        return self._settle(request, settling.nack, receipts, error, delay_ms, to_back)

    def release(
        self,
        receipts: list[Receipt],
        delay_ms: int | None,
        to_back: bool,
        request: RequestId | None = None,
    ) -> _Stale:
        return self._settle(request, settling.release, receipts, delay_ms, to_back)

    def reject(
        self, receipts: list[Receipt], reason: str, request: RequestId | None = None
    ) -> _Stale:
        if len(receipts) > _RECEIPTS_PER_PART:  # No part may be refused once another has been done.
            for name in settling.queues_of(self._state, receipts):
                self.grants().require(Right.CONSUME, name)
                dead_letters.check_can_reject(queue_admin.queue_or_blank(self._state, name))
        return self._settle(request, settling.reject, receipts, reason)

    def extend(self, receipts: list[Receipt], length_ms: int) -> _Stale:
        return self._settle(None, settling.extend, receipts, length_ms)

    def release_all(self) -> None:
        """Whatever this session's subscriptions hold."""
        self._apply(settling.release_connection, self.connection)

    def still_held(self, receipts: list[Receipt]) -> list[Receipt]:
        return settling.still_held(self._engine.state, receipts)

    def _settle(
        self,
        request: RequestId | None,
        rule: Callable[Concatenate[State, Sequence[Receipt], P], list[Receipt]],
        receipts: list[Receipt],
        *args: P.args,
        **kw: P.kwargs,
    ) -> _Stale:
        """A receipt can be guessed, so it is no substitute for a grant on its queue."""
        if (grants := self.grants()) is not UNRESTRICTED:
            grants.require_somewhere(Right.CONSUME)
            grants.require(Right.CONSUME, *settling.queues_of(self._engine.state, receipts))

        def settle(some: Sequence[Receipt], name: RequestId | None) -> list[Receipt]:
            return self._once(name, list[Receipt], lambda state: rule(state, some, *args, **kw))

        if len(receipts) <= _RECEIPTS_PER_PART:
            return settle(receipts, request)
        stale = self._interleave(_settle_in_parts(settle, receipts, request))
        if not isinstance(stale, asyncio.Future):
            return stale
        self._settling = stale
        return detach(stale)

    # Consuming by id

    def offered_ids(self, queue: str, cursor: int, limit: int) -> tuple[list[str], int]:
        self.grants().require(Right.CONSUME, queue)
        ids, cursor = self._apply(message_locks.offered, queue, cursor, limit)
        return format_ids(ids), cursor

    def lock(self, queue: str, id: str) -> None:
        self.grants().require(Right.CONSUME, queue)
        if self._broker.draining:
            raise ShuttingDown
        self._apply(message_locks.lock, queue, id)

    def unlock(self, queue: str, id: str) -> None:
        self.grants().require(Right.CONSUME, queue)
        self._apply(message_locks.unlock, queue, id)

    def ack_id(self, queue: str, id: str) -> None:
        self.grants().require(Right.CONSUME, queue)
        self._apply(message_locks.ack, queue, id)

    # Looking

    def stats(self, queue: str) -> views.Stats:
        self.grants().require(Right.LOOK, queue)
        return self._apply(queue_views.stats, queue)

    def queues(self, after: str, limit: int) -> MaybeFuture[list[views.Stats]]:
        def rows() -> Steps[list[views.Stats]]:
            found = []
            names = yield from self._names(after, min(limit, queue_views.MAX_QUEUES))
            for name in names:
                if name in self._state.queues:
                    found.append(self._apply(queue_views.stats, name))
                yield RECORD_WORK
            return found

        return self._interleave(rows())

    def queue_names(self) -> MaybeFuture[list[str]]:
        return self._interleave(self._names())

    def _names(self, after: str = "", limit: int | None = None) -> Steps[list[str]]:
        wanted = partial(self.grants().allow, Right.LOOK)
        names = self._apply(lambda state: list(state.queues))
        return queue_views.names_in_order(names, wanted, after, limit)

    def settings(self, queue: str) -> views.Settings:
        self.grants().require(Right.LOOK, queue)
        return self._apply(queue_views.settings, queue)

    def consumers(self, queue: str) -> list[views.Consumer]:
        self.grants().require(Right.LOOK, queue)
        return self._apply(queue_views.consumers, queue)

    def browse(
        self, queue: str, state: str, cursor: int, limit: int
    ) -> Awaitable[tuple[Batch, int]]:
        """A page, and the cursor for the next or 0."""
        self.grants().require(Right.CONSUME, queue)
        runs, next_cursor = self._apply(queue_views.browse, queue, state, cursor, limit)
        page = self._load(queue, runs)

        async def with_cursor() -> tuple[Batch, int]:
            return await page, next_cursor

        return self._broker.loader.start(with_cursor())

    def peek(self, queue: str, id: str) -> Awaitable[Batch]:
        self.grants().require(Right.CONSUME, queue)
        return self._load(queue, self._apply(queue_views.find, queue, id))

    # Administering

    def configure(self, queue: str, changes: Sequence[tuple[str, str]]) -> None:
        grants = self.grants()
        grants.require(Right.ADMIN, queue)
        # Publishers need no grant on the copies, so whoever orders them must have one.
        targets = [text for name, text in changes if name == "copy_to" and text]
        grants.require(Right.PUBLISH, *targets)
        self._apply(queue_admin.configure, queue, changes)

    def set_paused(self, queue: str, paused: bool) -> None:
        self.grants().require(Right.ADMIN, queue)
        self._apply(queue_admin.set_paused, queue, paused)

    def bind(self, queue: str, pattern: str) -> None:
        self.grants().require(Right.ADMIN, queue)
        self._apply(queue_admin.bind, queue, pattern)

    def unbind(self, queue: str, pattern: str, request: RequestId | None = None) -> bool:
        self.grants().require(Right.ADMIN, queue)
        return self._once(request, bool, lambda state: queue_admin.unbind(state, queue, pattern))

    def purge(self, queue: str, request: RequestId | None = None) -> int:
        self.grants().require(Right.PURGE, queue)
        return self._once(request, int, lambda state: queue_admin.purge(state, queue))

    def discard(self, queue: str, ids: list[str]) -> int:
        self.grants().require(Right.ADMIN, queue)
        return self._apply(queue_admin.discard, queue, ids)

    def disconnect(self, queue: str, consumer_id: str) -> None:
        """End a subscriber's connection, and with it any other subscriptions that it has."""
        (grants := self.grants()).require(Right.ADMIN, queue)
        connection = self._apply(queue_views.connection_of, queue, consumer_id)
        grants.require(Right.ADMIN, *(each.queue for each in connection.consumers))
        self._apply(settling.release_connection, connection)
        for session in [each for each in self._broker.sessions if each.connection is connection]:
            session.interrupt(Unavailable("an operator disconnected this consumer"))

    def delete(self, queue: str, request: RequestId | None = None) -> MaybeFuture[int]:
        self.grants().require(Right.ADMIN, queue)
        return self._run_once(request, int, queue_admin.delete(self._state, queue))

    def redrive(
        self, queue: str, limit: int, ids: list[str], before: int, request: RequestId | None = None
    ) -> MaybeFuture[int]:
        self.grants().require(Right.ADMIN, *with_dead_letters(queue))
        steps = dead_letters.redrive(self._state, queue, limit, ids, before)
        return self._run_once(request, int, steps)

    async def compact(self) -> views.Compaction:
        self.grants().require_everywhere(Right.ADMIN)
        compactor = self._broker.compactor
        before_bytes = compactor.disk_bytes()
        try:
            await compactor.compact()
        except OSError as error:
            raise HeadraceError(f"could not write a snapshot: {error.strerror}") from error
        return views.Compaction(before_bytes, compactor.disk_bytes())


def _settle_in_parts(
    settle: Callable[[Sequence[Receipt], RequestId | None], list[Receipt]],
    receipts: list[Receipt],
    request: RequestId | None,
) -> Steps[list[Receipt]]:
    """A retry is cut in the same places, so it completes just the parts that are missing."""
    merged: list[Receipt] = []
    for some in chunks((yield from sort(receipts))):
        merged[-1:] = merge_receipts([*merged[-1:], *some])
        yield len(some)
    stale: list[Receipt] = []
    for number, some in enumerate(chunks(merged, _RECEIPTS_PER_PART)):
        name = idempotency.part_of(request, b"%d" % number) if request and number else request
        stale += settle(some, name)
        yield RECORD_WORK * len(some)
    return stale


def _hand_over(answer: "asyncio.Future[Any]", batch: Batch, _cost_bytes: int) -> bool:
    return try_set_result(answer, batch)
