"""Rules for the three options that make a publish store nothing, and give an earlier id.

A `dedup_id` is remembered for the queue's `dedup_window`, whatever becomes of its message. The
other two are aliases, which last as long as what carries them. A `unique` value ends when its
message is first handed out. A `job_id` passes to its result, and stays with a dead letter.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headrace.core import records
from headrace.core.entities import Queue
from headrace.core.index import aliases, dedup
from headrace.core.index.aliases import Alias, ColumnPair, alias_of
from headrace.core.rules import queue_admin
from headrace.core.rules.planning import Reservations
from headrace.core.state import State
from headrace.core.steps import RECORD_WORK, Steps
from headrace.errors import LimitReached
from headrace.wire.ids import IdRun
from headrace.wire.options import PublishOptions

_WORK_PER_MESSAGE = 4
_MESSAGES_PER_RECORD = 1000


class Split(NamedTuple):
    """The id of each message of a publish, and the places of those that are not duplicates."""

    ids: list[IdRun]
    fresh: list[int]


def split(
    state: State,
    name: str,
    options: Sequence[PublishOptions],
    first_serial: int,
    reserved: Reservations,
) -> Steps[Split]:
    """The fresh messages get the serials from `first_serial` on, and reserve their values."""
    found = Split([], [])
    earlier, own = reserved.first_serials.setdefault(name, {}), dict[tuple[str, str], int]()
    for place, each in enumerate(options):
        values = list(_values(each))
        serials = [own.get(value) or earlier.get(value) for value in values]
        if values and (first := find(state, name, each, reserved)):
            found.ids.append(first)
        elif serial := next(filter(None, serials), None):
            found.ids.append(IdRun(serial, state.boot_id, 1))
        else:
            found.ids.append(IdRun(serial := first_serial + len(found.fresh), state.boot_id, 1))
            found.fresh.append(place)
            own |= dict.fromkeys(values, serial)
        yield _WORK_PER_MESSAGE
    if dedup_ids := [value for value in own if value[0] == "dedup_id"]:
        reserved.dedup_ids += len(dedup_ids)
        if not reserved.is_decided:
            check_dedup_room(state, reserved.dedup_ids)
        if not queue_admin.queue_or_blank(state, name).settings.dedup_window_ms:
            own = {value: serial for value, serial in own.items() if value[0] != "dedup_id"}
    earlier |= own
    return found


def find(
    state: State, name: str, options: PublishOptions, reserved: Reservations | None = None
) -> IdRun | None:
    """The id of a stored message of which one with these options would be a duplicate."""
    if (queue := state.queues.get(name)) is None:
        return None
    job = find_job(state, queue, options.job_id) if options.job_id else None
    if job and not (reserved and _is_ending_unremembered(state, queue, job, reserved)):
        return _id_at(*job)
    if options.dedup_id:
        digest = dedup.digest(queue.generation, options.dedup_id)
        if first := state.dedup_ids.find(digest, state.now.wall_ms):
            return IdRun(*first, 1)
    if options.unique:
        position = queue.index.find_alias(alias_of(aliases.UNIQUE, name, options.unique))
        if position is not None and not _has_expired(state, queue, position):
            return _id_at(queue, position)
    return None


def find_job(state: State, queue: Queue, job_id: str) -> tuple[Queue, int] | None:
    """Where the message with this job id is, or its result."""
    return find_job_by_alias(state, queue, alias_of(aliases.JOB_ID, queue.name, job_id))


def find_job_by_alias(state: State, queue: Queue, alias: Alias) -> tuple[Queue, int] | None:
    for holder in (queue, queue.results, *queue_admin.dead_letter_queues(state, queue)):
        if holder and (position := holder.index.find_alias(alias)) is not None:
            return holder, position
    return None


def remember_job(state: State, queue: Queue, alias: Alias) -> None:
    """Call just after one message has been given its id in the queue."""
    _commit_aliases(state, queue, queue.index.next_position - 1, aliases.JOB_ID, [alias])


def check_dedup_room(state: State, count: int) -> None:
    if state.dedup_ids.count + count > state.limits.max_dedup_ids:
        raise LimitReached(
            f"the broker is at its max_dedup_ids of {state.limits.max_dedup_ids:,}; "
            "raise it or shorten the queue's dedup_window"
        )


def remember(
    state: State, queue: Queue, options: Sequence[PublishOptions], window_ms: int | None = None
) -> Steps[None]:
    """Call just after messages with these options have been given their ids in the queue."""
    window_ms = queue.settings.dedup_window_ms if window_ms is None else window_ms
    position, serial = queue.index.next_position - len(options), state.next_serial - len(options)
    for done in range(0, len(options), _MESSAGES_PER_RECORD):
        some = options[done : done + _MESSAGES_PER_RECORD]
        if window_ms:
            _remember_dedup_ids(state, queue, some, serial + done, state.now.wall_ms + window_ms)
        _tag(state, queue, position + done, aliases.UNIQUE, [each.unique for each in some])
        _tag(state, queue, position + done, aliases.JOB_ID, [each.job_id for each in some])
        yield RECORD_WORK + _WORK_PER_MESSAGE * len(some)


def _remember_dedup_ids(
    state: State, queue: Queue, options: Sequence[PublishOptions], first_serial: int, until_ms: int
) -> None:
    entries = [
        dedup.entry(dedup.digest(queue.generation, each.dedup_id), until_ms, serial, state.boot_id)
        for serial, each in enumerate(options, first_serial)
        if each.dedup_id
    ]
    if entries:
        state.commit(records.DedupIdsSeen(b"".join(entries)))


def _tag(
    state: State, queue: Queue, position: int, pair: ColumnPair, texts: list[str | None]
) -> None:
    if any(texts):
        found = [alias_of(pair, queue.name, text) if text else (0, 0) for text in texts]
        _commit_aliases(state, queue, position, pair, found)


def _commit_aliases(
    state: State, queue: Queue, position: int, pair: ColumnPair, found: list[Alias]
) -> None:
    halves = [array("q", half).tobytes() for half in zip(*found, strict=True)]
    state.commit(records.Tagged(queue.generation, position, dict(zip(pair, halves, strict=True))))


def _values(options: PublishOptions) -> Iterator[tuple[str, str]]:
    for name in ("job_id", "dedup_id", "unique"):
        if text := getattr(options, name):
            yield name, text


def _id_at(queue: Queue, position: int) -> IdRun:
    [run] = queue.index.runs([(position, position + 1)])
    return IdRun(run.origin.serial, run.origin.boot_id, 1)


def _has_expired(state: State, queue: Queue, position: int) -> bool:
    """Its timer is about to end it, so it must not stand in for a new message."""
    return queue.index.first_expiry([(position, position + 1)]) <= state.now.wall_ms


def _is_ending_unremembered(
    state: State, queue: Queue, job: tuple[Queue, int], reserved: Reservations
) -> bool:
    """Whether the same request acks it and the queue keeps no result, which frees its job id."""
    holder, position = job
    return not (holder is queue and queue.settings.keep_results_ms) and any(
        state.leases[token].queue is holder and acked.split(position, position + 1)[0]
        for token, acked in reserved.acked.items()
    )
