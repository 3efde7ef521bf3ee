"""A queue's stats, settings, consumers, readers and messages, and lists of queues."""

from collections.abc import Callable, Sequence
from heapq import nsmallest

from headrace.core.consumers import ConnectionState
from headrace.core.entities import Queue, Reader
from headrace.core.index import ranges
from headrace.core.index.keyed_heap import NEVER
from headrace.core.index.queue_index import MAX_RUNS_TO_READ
from headrace.core.index.run import AVAILABLE, Run, Status
from headrace.core.rules import queue_admin
from headrace.core.rules.delivery import MAX_DELIVERY_BYTES
from headrace.core.state import State
from headrace.core.steps import Steps, chunks, sort
from headrace.errors import InvalidArgument, NotFound
from headrace.wire import views
from headrace.wire.ids import IdRun
from headrace.wire.names import DEAD_LETTER_SUFFIX
from headrace.wire.options import SETTINGS

MAX_PAGE = 10_000
MAX_QUEUES = 1000
_CURSOR_BITS = 52  # A cursor has a position in these low bits, and a code above them.
STATES = {
    "ready": AVAILABLE,
    "delayed": (Status.DELAYED,),
    "leased": (Status.LEASED,),
    "claimed": (Status.CLAIMED,),
}


def stats(state: State, name: str) -> views.Stats:
    """A queue that does not exist yet counts as empty."""
    queue = queue_admin.queue_or_blank(state, name)
    index = queue.index
    dead = dead_letters_of(state, name)
    return views.Stats(
        name=name,
        exists=name in state.queues,
        paused=queue.paused,
        ready=index.count(*STATES["ready"]),
        delayed=index.count(*STATES["delayed"]),
        leased=index.count(*STATES["leased"]),
        claimed=index.count(*STATES["claimed"]),
        dead=dead.index.depth if dead else 0,
        size_bytes=index.size_bytes,
        oldest_age_ms=state.now.since(index.ready_since_ms()),
        consumers=len(state.consumers.by_queue.get(name, ())),
        next_position=index.next_position,
        **queue.counters.to_map(),
    )


def dead_letters_of(state: State, name: str) -> Queue | None:
    return state.queues.get(name + DEAD_LETTER_SUFFIX)


def settings(state: State, name: str) -> views.Settings:
    queue = queue_admin.queue_or_blank(state, name)
    values = {each.attribute: getattr(queue.settings, each.attribute) for each in SETTINGS.values()}
    return views.Settings(**values, patterns=queue.patterns)


def consumers(state: State, name: str) -> list[views.Consumer]:
    return [
        views.Consumer(
            label=each.connection.label,
            prefetch=each.prefetch,
            in_flight=each.in_flight,
            id=f"{each.id:x}",
            delivered=each.delivered,
        )
        for each in state.consumers.by_queue.get(name, ())
        if each.connection
    ]


def connection_of(state: State, name: str, consumer_id: str) -> ConnectionState:
    for each in state.consumers.by_queue.get(name, ()):
        if each.connection and f"{each.id:x}" == consumer_id:
            return each.connection
    raise NotFound(f"queue {name!r} has no consumer {consumer_id!r:.60}; it may have left")


def queues(
    state: State, after: str, limit: int, wanted: Callable[[str], bool]
) -> list[views.Stats]:
    """The stats of the wanted queues whose names follow `after`, in order."""
    following = filter(wanted, filter(after.__lt__, state.queues))
    return [stats(state, name) for name in nsmallest(min(limit, MAX_QUEUES), following)]


def queue_names(state: State, wanted: Callable[[str], bool]) -> list[str]:
    return sorted(filter(wanted, state.queues))


def readers(state: State, name: str | None) -> list[views.Reader]:
    keys = sorted(key for key in state.readers if name in (None, key[0]))
    return [_reader(state, state.readers[key]) for key in keys]


def _reader(state: State, reader: Reader) -> views.Reader:
    queue = state.queues.get(reader.queue_name)
    claimed = ranges.total(reader.claim.positions) if reader.claim else 0
    return views.Reader(
        queue=reader.queue_name,
        name=reader.name,
        epoch=reader.epoch,
        acked=reader.acked,
        claimed=claimed,
        lag=claimed + (queue.index.count(*AVAILABLE) if queue else 0),
        running=bool(reader.connection and reader.connection.open),
        claimed_at_ms=reader.claimed_at_ms,
        seen_at_ms=max(reader.seen_at_ms, reader.claimed_at_ms),
    )


def browse(
    state: State, name: str, state_name: str, cursor: int, limit: int, to_read: bool = True
) -> tuple[list[Run], int]:
    """A page of the messages in one state, in order of delivery, and the next cursor or 0."""
    if state_name not in STATES:
        raise InvalidArgument(f"a state is one of {', '.join(STATES)}, not {state_name!r:.60}")
    index = queue_admin.queue_or_blank(state, name).index
    from_code, from_position = divmod(cursor, 2**_CURSOR_BITS)
    runs: list[Run] = []
    room, room_bytes = min(limit, MAX_PAGE), MAX_DELIVERY_BYTES if to_read else NEVER
    for code in index.codes(*STATES[state_name]):
        if cursor and code > from_code:
            continue
        start = from_position if code == from_code else 0
        if min(room, room_bytes, max_runs := MAX_RUNS_TO_READ - len(runs)) > 0:
            positions, size_bytes = index.select([code], room, room_bytes, (start, NEVER), max_runs)
            runs += index.runs(positions)
            room, room_bytes = room - ranges.total(positions), room_bytes - size_bytes
            start = positions[-1][1] if positions else start
        if index.select([code], 1, within=(start, NEVER))[0]:
            return runs, code << _CURSOR_BITS | start
    return runs, 0


def offered_ids(state: State, name: str, cursor: int, limit: int) -> tuple[list[IdRun], int]:
    """A page of the ids that would be delivered next, and the next cursor or 0."""
    if queue_admin.queue_or_blank(state, name).paused:
        return [], 0
    runs, cursor = browse(state, name, "ready", cursor, limit)
    return [IdRun(run.origin.serial, run.origin.boot_id, len(run)) for run in runs], cursor


def find(state: State, name: str, id: str) -> list[Run]:
    """The one message with this id, whatever its state."""
    queue = queue_admin.queue_or_blank(state, name)
    position = queue_admin.locate(queue, [id])[id]
    return list(queue.index.runs([(position, position + 1)]))


def names_in_order(
    names: Sequence[str], wanted: Callable[[str], bool], after: str = "", limit: int | None = None
) -> Steps[list[str]]:
    """The first of the wanted names that follow `after`.

    It needs only the names, so other rules may run between its steps.
    """
    found: list[str] = []
    for some in chunks(names):
        found += filter(wanted, filter(after.__lt__, some))
        yield len(some) // 2
    return (yield from sort(found, limit))
