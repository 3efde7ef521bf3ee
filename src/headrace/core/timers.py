"""Rules for the passing of time: delays end, messages expire, leases lapse."""

from headrace.core import records, settling
from headrace.core.dedup import BUCKETS
from headrace.core.entities import Lease, Queue
from headrace.core.heap import NEVER
from headrace.core.ranges import Ranges
from headrace.core.records import Ending
from headrace.core.state import State
from headrace.wire.batch import Extra

STEPS = 100  # Pages or leases handled in one call, so that a mass expiry stalls nobody.


def next_alarm_ms(state: State) -> int:
    """How long until `advance` has work."""
    return min(
        state.queue_alarms.lowest() - state.now.wall_ms,
        state.lease_alarms.lowest() - state.now.monotonic_ms,
    )


def advance(state: State) -> None:
    for _ in range(STEPS):
        if state.lease_alarms.lowest() > state.now.monotonic_ms:
            break
        _check_lease(state, state.lease_alarms.pop())
    for _ in range(STEPS):
        if state.queue_alarms.lowest() > state.now.wall_ms:
            break
        _check_queue(state, state.queue_alarms.pop())


def sweep(state: State) -> None:
    """Free memory that time has made useless. Call about once a second."""
    state.dedup_ids.sweep(state.now.wall_ms, BUCKETS // 128)
    state.outcomes.sweep(state.now.monotonic_ms)


def expire(state: State, queue: Queue, candidates: Ranges) -> None:
    """End those of these waiting messages whose time is up."""
    groups = queue.table.group_by(Extra.EXPIRES_AT, candidates).items()
    expired = [each for at_ms, alike in groups if 0 < at_ms <= state.now.wall_ms for each in alike]
    state.commit(records.Ended(queue.generation, expired, Ending.EXPIRED))


def _check_lease(state: State, lease: Lease) -> None:
    now_ms = state.now.monotonic_ms
    ends = [(term.ends_at_monotonic_ms, (start, stop)) for start, stop, term in lease.held.spans]
    state.lease_alarms.set(lease, min((end for end, _ in ends if end > now_ms), default=NEVER))
    if lapsed := [positions for end, positions in ends if end <= now_ms]:
        settling.lose(state, lease, lapsed, settling.LEASE_EXPIRED)


def _check_queue(state: State, queue: Queue) -> None:
    table, now_ms = queue.table, state.now.wall_ms
    if table.alarms.lowest() <= now_ms:
        page = table.alarms.pop()
        expired, next_expiry_ms = page.elapsed(Extra.EXPIRES_AT, now_ms)
        if expired:
            state.commit(records.Ended(queue.generation, expired, Ending.EXPIRED))
        due, next_due_ms = page.elapsed(Extra.DUE_AT, now_ms)
        if due:
            state.commit(records.Woken(queue.generation, due))
        if page.live:
            table.alarms.set(page, min(next_expiry_ms, next_due_ms))
    state.queue_alarms.set(queue, table.alarms.lowest())
