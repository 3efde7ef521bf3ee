"""Rules for how a lease ends: ack, nack, release, reject, or loss.

A receipt is stale once its lease no longer holds the message. Each rule that takes receipts acts on
those that are still held, and returns the stale ones.
"""

from collections.abc import Iterable, Iterator

import msgspec

from headrace.core import queue_activity, records
from headrace.core.consumers import ConnectionState
from headrace.core.entities import Lease, Queue
from headrace.core.index import ranges
from headrace.core.index.ranges import RangeMap, Ranges
from headrace.core.index.run import Status
from headrace.core.records import Fate, Move
from headrace.core.rules import dead_letters, queue_admin, results
from headrace.core.rules.planning import Reservations, committing
from headrace.core.settings import Settings
from headrace.core.state import State
from headrace.wire import tracebacks
from headrace.wire.batch import Column
from headrace.wire.ids import Receipt, merge_receipts
from headrace.wire.names import is_dead_letter_queue

LEASE_EXPIRED = "the lease expired"
CONSUMER_LOST = "the consumer was lost while it held the message"
_ISOLATE_AFTER = 2  # Attempts spent, after which messages that are lost together are isolated.


class AckPlan(msgspec.Struct):
    """The positions to end, under each lease, and the receipts that were stale."""

    held: dict[Lease, Ranges]
    stale: list[Receipt]


def ack(state: State, receipts: Iterable[Receipt]) -> list[Receipt]:
    plan = plan_ack(state, receipts)
    with committing:
        commit_ack(state, plan)
    return plan.stale


def plan_ack(
    state: State, receipts: Iterable[Receipt], reserved: Reservations | None = None
) -> AckPlan:
    """With `reserved`, later plans count the messages' room as free and their receipts as stale."""
    held, stale = _verify_settled(state, receipts)
    if reserved is None:
        return AckPlan(held, stale)
    plan = AckPlan({}, stale)
    for lease, positions in held.items():
        acked = reserved.acked.setdefault(lease.token, RangeMap())
        for start, stop in positions:
            repeated, fresh = acked.split(start, stop)
            acked.put(start, stop, None)
            stale += [Receipt(lease.token, *each) for each in repeated]
            if fresh:
                plan.held.setdefault(lease, []).extend(fresh)
                size_bytes = sum(sum(run.sizes) for run in lease.queue.index.runs(fresh))
                reserved.grow(lease.queue.name, -ranges.total(fresh), -size_bytes)
    return plan


def commit_ack(state: State, plan: AckPlan, fate: Fate = Fate.DONE, result: bytes = b"") -> None:
    acked: dict[Queue, Ranges] = {}  # Messages pushed one by one have a lease each.
    for lease, positions in plan.held.items():
        state.commit(records.Unleased(lease.token, positions))
        acked.setdefault(lease.queue, []).extend(positions)
    for queue, positions in acked.items():
        results.end(state, queue, ranges.joined(positions), fate, result)


def nack(
    state: State,
    receipts: Iterable[Receipt],
    error: str = "",
    delay_ms: int | None = None,
    to_back: bool = False,
) -> list[Receipt]:
    """Spend an attempt. With no delay given, the queue's backoff applies."""
    held, stale = _verify_settled(state, receipts)
    with committing:
        for queue, positions in _unlease(state, held):
            _note_failure(state, queue, positions, error)
            for spent, alike in queue.index.group_by(Column.ATTEMPTS_SPENT, positions).items():
                if _attempts_left(queue, spent) == 0:
                    dead_letters.move(state, queue, alike, dead_letters.MAX_ATTEMPTS, error)
                    continue
                wait_ms = backoff(state, queue.settings, spent) if delay_ms is None else delay_ms
                _requeue(state, queue, alike, wait_ms, spent=True, to_back=to_back)
    return stale


def release(
    state: State, receipts: Iterable[Receipt], delay_ms: int | None = None, to_back: bool = False
) -> list[Receipt]:
    """Spend no attempt. With a delay given, it counts as a deferral."""
    held, stale = _verify(state, receipts)
    deferred = delay_ms is not None
    with committing:
        for queue, positions in _unlease(state, held):
            _requeue(state, queue, positions, delay_ms or 0, deferred=deferred, to_back=to_back)
    return stale


def postpone(state: State, receipts: Iterable[Receipt], delay_ms: int) -> None:
    """The broker could not deliver them. That spends no attempt, and is no deferral."""
    held, _ = _verify(state, receipts)
    with committing:
        for queue, positions in _unlease(state, held):
            _requeue(state, queue, positions, delay_ms)


def reject(state: State, receipts: Iterable[Receipt], reason: str) -> list[Receipt]:
    """Dead-letter them, however many attempts they have left. The reason may have a traceback."""
    reason, traceback = tracebacks.split(reason)
    error = tracebacks.join("", traceback)
    held, stale = _verify_settled(state, receipts)
    for lease in held:
        dead_letters.check_can_reject(lease.queue)
    with committing:
        for queue, positions in _unlease(state, held):
            _note_failure(state, queue, positions, reason)
            dead_letters.move(state, queue, positions, reason or dead_letters.REJECTED, error)
    return stale


def extend(state: State, receipts: Iterable[Receipt], length_ms: int) -> list[Receipt]:
    """Make the leases end `length_ms` from now."""
    held, stale = _verify(state, receipts)
    deadline_ms = state.now.wall_ms + length_ms
    with committing:
        for lease, positions in held.items():
            state.commit(records.Extended(lease.token, positions, deadline_ms, length_ms))
    return stale


def renew_after_wait(state: State) -> None:
    """While the store waited, no consumer could get its messages or settle them."""
    for lease in list(state.leases.values()):
        name = lease.name
        for start, stop, deadline in list(lease.held.spans):
            if deadline.ends_at_monotonic_ms - state.now.monotonic_ms < deadline.length_ms // 2:
                extend(state, [Receipt(lease.token, start, stop)], deadline.length_ms)
        if name != lease.name:  # Its consumer has done nothing, so it may still repeat the receive.
            state.commit(records.LeaseNamed(lease.token, name, lease.since_ms))


def still_held(state: State, receipts: Iterable[Receipt]) -> list[Receipt]:
    return [each for each in receipts if not _verify(state, [each])[1]]


def queues_of(state: State, receipts: Iterable[Receipt]) -> set[str]:
    tokens = {receipt.lease for receipt in receipts}
    return {state.leases[token].queue.name for token in tokens if token in state.leases}


def lose_connection(state: State, connection: ConnectionState) -> None:
    """A connection has gone: its subscriptions end, and what they held is redelivered."""
    leases = [state.leases[token] for token in connection.leases]
    alone = sum(lease.held.total() for lease in leases) == 1
    with committing:
        connection.open = False
        for consumer in connection.consumers:
            state.consumers.remove(consumer)
        connection.consumers.clear()
        for lease in leases:
            lose(state, lease, lease.held.ranges(), CONSUMER_LOST, alone, backs_off=True)


def release_orphans(state: State) -> None:
    """After a restart no connection is left. That is not the messages' fault."""
    _give_back(state, [each for each in state.leases.values() if each.ends_with_connection])


def release_connection(state: State, connection: ConnectionState) -> None:
    """A connection is being ended on purpose. That is not the messages' fault either."""
    _give_back(state, [state.leases[token] for token in connection.leases])


def lose(
    state: State,
    lease: Lease,
    positions: Ranges,
    error: str,
    alone: bool = True,
    backs_off: bool = False,
) -> None:
    """Redeliver what a consumer never answered for. With `backs_off`, a repeated loss is delayed.

    If its process died holding several messages, any one of them may have killed it. So each is
    isolated for its last attempt, and only a message that was held alone is dead-lettered. They are
    isolated sooner if it keeps happening, or the healthy ones would wait out every backoff too.
    """
    queue, connection = lease.queue, lease.consumer.connection if lease.consumer else None
    alone = alone and not (connection and connection.shared)
    state.commit(records.Unleased(lease.token, positions))
    if not lease.loss_spends_attempt:
        _requeue(state, queue, positions, 0)
        return
    _note_failure(state, queue, positions, error)
    for spent, alike in queue.index.group_by(Column.ATTEMPTS_SPENT, positions).items():
        left = _attempts_left(queue, spent)
        if left == 0 and alone:
            dead_letters.move(state, queue, alike, dead_letters.MAX_ATTEMPTS, error)
        elif not alone and (left in (0, 1) or (backs_off and spent >= _ISOLATE_AFTER)):
            isolated = Status.ISOLATED
            state.commit(records.Returned(queue.generation, alike, isolated, 0, left != 0, False))
        else:
            wait_ms = backoff(state, queue.settings, spent - 1) if backs_off and spent else 0
            _requeue(state, queue, alike, wait_ms, spent=True)


def backoff(state: State, settings: Settings, spent: int) -> int:
    """Doubles with each attempt, less up to a fifth, so that failures drift apart."""
    full_ms = min(settings.backoff_ms << min(spent, 40), settings.max_backoff_ms)
    return full_ms - full_ms * (state.new_token() >> 53) // (5 * 1024)


def _attempts_left(queue: Queue, spent: int) -> int | None:
    """How many will be left once the current attempt has failed too, or None for unlimited."""
    if not queue.settings.max_attempts or is_dead_letter_queue(queue.name):
        return None
    return max(0, queue.settings.max_attempts - spent - 1)


def _note_failure(state: State, queue: Queue, positions: Ranges, error: str) -> None:
    count, (error, _) = ranges.total(positions), tracebacks.split(error)
    queue.failures = queue_activity.with_failure(queue.failures, error, count, state.now.wall_ms)


def _give_back(state: State, leases: list[Lease]) -> None:
    with committing:
        for queue, positions in _unlease(state, {each: each.held.ranges() for each in leases}):
            _requeue(state, queue, positions, 0)


def _requeue(
    state: State,
    queue: Queue,
    positions: Ranges,
    delay_ms: int,
    *,
    spent: bool = False,
    deferred: bool = False,
    to_back: bool = False,
) -> None:
    status = Status.DELAYED if delay_ms else Status.READY
    due_at_ms = state.now.wall_ms + delay_ms if delay_ms else 0
    state.commit(records.Returned(queue.generation, positions, status, due_at_ms, spent, deferred))
    if to_back:
        queue_admin.move(state, queue, positions, queue, Move.TO_BACK)


def _verify_settled(
    state: State, receipts: Iterable[Receipt]
) -> tuple[dict[Lease, Ranges], list[Receipt]]:
    """A handler has ended, so if it was taken to be stuck, it no longer is."""
    held, stale = _verify(state, receipts)
    if stale and state.consumers.passed_over:
        state.consumers.restore(each.lease for each in stale)
    return held, stale


def _verify(state: State, receipts: Iterable[Receipt]) -> tuple[dict[Lease, Ranges], list[Receipt]]:
    """The positions that each lease still holds, and the receipts that are stale."""
    held: dict[Lease, Ranges] = {}
    stale: list[Receipt] = []
    for receipt in merge_receipts(receipts):
        lease = state.leases.get(receipt.lease)
        if lease is None:
            stale.append(receipt)
            continue
        inside, outside = lease.held.split(receipt.start, receipt.stop)
        if inside:
            held.setdefault(lease, []).extend(inside)
        for start, stop in outside:
            stale.append(Receipt(receipt.lease, start, stop))
    return held, stale


def _unlease(state: State, held: dict[Lease, Ranges]) -> Iterator[tuple[Queue, Ranges]]:
    for lease, positions in held.items():
        state.commit(records.Unleased(lease.token, positions))
        yield lease.queue, positions
