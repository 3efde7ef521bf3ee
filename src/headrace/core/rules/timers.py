"""Rules for the passing of time: delays end, messages expire, leases lapse."""

from itertools import islice

from headrace.core import records
from headrace.core.entities import Lease, Queue
from headrace.core.index.dedup import BUCKETS
from headrace.core.index.ranges import Ranges
from headrace.core.records import Ending
from headrace.core.rules import settling
from headrace.core.state import State
from headrace.wire.batch import Column

# One call does only so much, so that a mass expiry stalls nobody. The unit is a changed range.
_BUDGET = 500
_COST_OF_A_CHECK = 10  # Of one lease or one page.
_SWEEPS_PER_SAMPLE = 10  # So a queue's rates are those of the last 10 to 20 seconds.


def next_alarm_ms(state: State) -> int:
    """How long until `advance` has work."""
    return min(
        state.queue_alarms.lowest - state.now.wall_ms,
        state.lease_alarms.lowest - state.now.monotonic_ms,
    )


def is_due(state: State) -> bool:
    """Whether `advance` has work now."""
    now = state.now
    return state.lease_alarms.lowest <= now.monotonic_ms or state.queue_alarms.lowest <= now.wall_ms


def advance(state: State) -> None:
    budget = _BUDGET
    while budget > 0 and state.lease_alarms.lowest <= state.now.monotonic_ms:
        budget -= _COST_OF_A_CHECK + _check_lease(state, state.lease_alarms.pop())
    budget = _BUDGET
    while budget > 0 and state.queue_alarms.lowest <= state.now.wall_ms:
        budget -= _COST_OF_A_CHECK + _check_queue(state, state.queue_alarms.pop())


def sweep(state: State) -> None:
    """Free memory that time has made useless, and sample some queues. Call once a second."""
    state.dedup_ids.sweep(state.now.wall_ms, BUCKETS // 128)
    state.outcomes.sweep(state.now.monotonic_ms)
    state.sweeps += 1
    turn = state.sweeps % _SWEEPS_PER_SAMPLE
    for queue in islice(state.queues.values(), turn, None, _SWEEPS_PER_SAMPLE):
        queue.samples = queue.samples[1], queue.sample(state.now)


def restart_rates(state: State) -> None:
    """Call after a recovery, since what was replayed did not happen just now."""
    for queue in state.queues.values():
        queue.restart_rates(state.now)


def expire(state: State, queue: Queue, candidates: Ranges) -> None:
    """End those of these waiting messages whose time is up."""
    groups = queue.index.group_by(Column.EXPIRES_AT, candidates).items()
    expired = [each for at_ms, alike in groups if 0 < at_ms <= state.now.wall_ms for each in alike]
    state.commit(records.Ended(queue.generation, expired, Ending.EXPIRED))


def _check_lease(state: State, lease: Lease) -> int:
    now_ms, spans = state.now.monotonic_ms, lease.held.spans
    lapsed = [
        (start, stop) for start, stop, deadline in spans if deadline.ends_at_monotonic_ms <= now_ms
    ]
    if lapsed := lapsed[:_BUDGET]:
        settling.lose(state, lease, lapsed, settling.LEASE_EXPIRED)
    state.lease_alarms.set(lease, lease.first_end_ms)
    return len(lapsed)


def _check_queue(state: State, queue: Queue) -> int:
    index, now_ms, changed = queue.index, state.now.wall_ms, 0
    if index.alarms.lowest <= now_ms:
        page = index.alarms.pop()
        expired, next_expiry_ms = page.elapsed(Column.EXPIRES_AT, now_ms)
        if expired:
            state.commit(records.Ended(queue.generation, expired, Ending.EXPIRED))
        due, next_due_ms = page.elapsed(Column.DUE_AT, now_ms)
        if due:
            state.commit(records.Woken(queue.generation, due))
        if page.live:
            index.alarms.set(page, min(next_expiry_ms, next_due_ms))
        changed = len(expired) + len(due)
    state.queue_alarms.set(queue, index.alarms.lowest)
    return changed
