"""Rules for new messages: limits, dedup ids, copies and topics. A publish is all or nothing."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from operator import attrgetter
from typing import NamedTuple

from headrace.core import admin, dedup, records
from headrace.core.entities import Queue
from headrace.core.names import check_name
from headrace.core.run import MAX_PRIORITY, Origin
from headrace.core.settings import Limits
from headrace.core.state import State
from headrace.errors import HeadraceError, InvalidArgument, LimitReached, TooLarge, Unroutable
from headrace.wire.block import Block
from headrace.wire.tokens import IdRun

# A block is read and checked whole, so these bound the cost of fetching one message.
BLOCK_BYTES = 256 * 2**10
BLOCK_MESSAGES = 1024
MAX_KEY_BYTES = 1024


class Scattered(HeadraceError):
    """Nothing was stored, since one shard cannot do it alone. No client is told this."""

    code = "scattered"


@dataclass(slots=True)
class Options:
    headers: dict[str, str] = field(default_factory=dict)
    key: str | None = None
    priority: int = 0
    delay_ms: int = 0
    ttl_ms: int | None = None
    dedup_id: str | None = None


PLAIN = Options()
_key, _headers = attrgetter("key"), attrgetter("headers")
_schedule = attrgetter("priority", "delay_ms", "ttl_ms")


@dataclass(slots=True)
class Draft:
    """Messages that have passed the size checks."""

    bodies: Sequence[bytes]
    options: Sequence[Options]  # Empty, or one for each body.
    sizes: "array[int]"

    def only(self, places: list[int]) -> "Draft":
        return Draft(
            [self.bodies[place] for place in places],
            [self.options[place] for place in places],
            array("I", [self.sizes[place] for place in places]),
        )


class Written(NamedTuple):
    """Neighbours in one block that are scheduled alike."""

    address: int
    slot: int
    sizes: "array[int]"
    priority: int = 0
    delay_ms: int = 0
    ttl_ms: int | None = None


def publish(
    state: State, name: str, bodies: Sequence[bytes], options: Sequence[Options] = ()
) -> list[IdRun]:
    """Store messages in a queue and in those it copies to. Returns their ids in that queue."""
    draft = measure(state.limits, bodies, options)
    if options and any(each.dedup_id for each in options):
        return _publish_unseen(state, name, draft)
    if not bodies:
        admin.find_queue(state, name)
        return []
    return [IdRun(_store(state, with_copies(state, [name]), draft), state.writer, len(bodies))]


def publish_topic(
    state: State, routing_key: str, body: bytes, options: Options
) -> dict[str, IdRun]:
    """Store one message in every queue bound to a routing key. Returns its id in each."""
    check_name(routing_key, "a routing key")
    draft = measure(state.limits, [body], [options])
    bound = state.topics.route(routing_key)
    if not bound:
        raise Unroutable(f"no queue is bound to the routing key {routing_key!r}")
    dedup_id = options.dedup_id
    ids = {name: id for name in bound if dedup_id and (id := seen(state, name, dedup_id))}
    if fresh := [name for name in bound if name not in ids]:
        if dedup_id:
            check_dedup_room(state, len(fresh))
        targets = [name for name in with_copies(state, fresh) if name not in ids]
        for serial, name in enumerate(targets, _store(state, targets, draft)):
            if name in fresh:
                ids[name] = IdRun(serial, state.writer, 1)
                if dedup_id:
                    remember(state, name, {dedup_id: serial})
    return ids


def _publish_unseen(state: State, name: str, draft: Draft) -> list[IdRun]:
    ids, fresh, serials = sift(state, name, draft)
    if fresh:
        check_dedup_room(state, len(serials))
        _store(state, with_copies(state, [name]), draft.only(fresh))
        remember(state, name, serials)
    return ids


def sift(state: State, name: str, draft: Draft) -> tuple[list[IdRun], list[int], dict[str, int]]:
    """If it is stored next: each message's id, the places of the new ones, and their dedup ids."""
    ids: list[IdRun] = []
    fresh: list[int] = []
    serials: dict[str, int] = {}
    for place, options in enumerate(draft.options):
        dedup_id = options.dedup_id
        if dedup_id in serials:
            ids.append(IdRun(serials[dedup_id], state.writer, 1))
        elif dedup_id and (first := seen(state, name, dedup_id)):
            ids.append(first)
        else:
            serial = state.next_serial + len(fresh)
            fresh.append(place)
            ids.append(IdRun(serial, state.writer, 1))
            if dedup_id:
                serials[dedup_id] = serial
    return ids, fresh, serials


def seen(state: State, name: str, dedup_id: str) -> IdRun | None:
    queue = state.queues.get(name)
    if queue is None:
        return None
    first = state.dedup_ids.find(dedup.digest(queue.generation, dedup_id), state.now.wall_ms)
    return IdRun(*first, 1) if first else None


def remember(
    state: State, name: str, serials: dict[str, int], window_ms: int | None = None
) -> None:
    queue = state.queues[name]
    window_ms = queue.settings.dedup_window_ms if window_ms is None else window_ms
    if serials and window_ms:
        until_ms = state.now.wall_ms + window_ms
        entries = [
            dedup.entry(dedup.digest(queue.generation, dedup_id), until_ms, serial, state.writer)
            for dedup_id, serial in serials.items()
        ]
        state.commit(records.DedupIdsSeen(b"".join(entries)))


def check_dedup_room(state: State, count: int) -> None:
    if state.dedup_ids.count + count > state.limits.max_dedup_ids:
        raise LimitReached(
            f"the broker is at its max_dedup_ids of {state.limits.max_dedup_ids:,}; "
            "raise it or shorten the queue's dedup_window"
        )


def measure(limits: Limits, bodies: Sequence[bytes], options: Sequence[Options]) -> Draft:
    sizes = array("I", map(len, bodies))
    if (largest := max(sizes, default=0)) > limits.max_body:
        raise TooLarge(
            f"a body of {largest:,} bytes is over the limit of {limits.max_body:,} (max_body)"
        )
    previous, added_bytes = PLAIN, 0
    for place, each in enumerate(options):
        if each is not previous:
            previous, added_bytes = each, _check_options(limits, each)
        sizes[place] += added_bytes
    return Draft(bodies, options, sizes)


def _check_options(limits: Limits, options: Options) -> int:
    """Returns the bytes that the key and the headers add to a message."""
    if not 0 <= options.priority <= MAX_PRIORITY:
        raise InvalidArgument(f"priority must be from 0 to {MAX_PRIORITY}, not {options.priority}")
    if "" in options.headers:
        raise InvalidArgument("a header needs a name")
    key_bytes = len((options.key or "").encode())
    if key_bytes > MAX_KEY_BYTES:
        raise TooLarge(f"a key of {key_bytes:,} bytes is over the limit of {MAX_KEY_BYTES:,}")
    header_bytes = sum(len((name + value).encode()) for name, value in options.headers.items())
    if header_bytes > limits.max_headers:
        raise TooLarge(
            f"headers of {header_bytes:,} bytes are over the limit of "
            f"{limits.max_headers:,} (max_headers)"
        )
    return key_bytes + header_bytes


def with_copies(state: State, names: list[str]) -> list[str]:
    """These queues, then all that they copy to, directly or not. Each appears once."""
    targets = list(names)
    known = set(names)
    for name in targets:
        for copy in admin.queue_or_blank(state, name).settings.copy_to:
            if state.placement and not state.placement.holds(copy):
                raise Scattered(f"{name!r} copies to a queue on another shard")
            if copy not in known:
                known.add(copy)
                targets.append(copy)
    return targets


def admit(state: State, loads: Mapping[str, tuple[int, int]]) -> None:
    """Check that each queue can take so many messages, of so many bytes."""
    if missing := [name for name in loads if name not in state.queues]:
        admin.check_creatable(state, missing)
    for name, (count, size_bytes) in loads.items():
        admin.check_room(admin.queue_or_blank(state, name), count, size_bytes)


def check_total(state: State, added: int) -> None:
    if state.depth + added > state.limits.max_messages:
        raise LimitReached(f"the broker is at its max_messages of {state.limits.max_messages:,}")


def write(state: State, draft: Draft) -> Iterator[Written]:
    """Put the content in the journal. Nothing refers to it until it is indexed."""
    for start, stop in _block_bounds(draft.sizes):
        bodies, sizes = draft.bodies[start:stop], draft.sizes[start:stop]
        if not (options := draft.options[start:stop]):
            yield Written(state.output.add_block(Block.build(bodies).encode()), 0, sizes)
            continue
        block = Block.build(bodies, list(map(_key, options)), list(map(_headers, options)))
        address, slot = state.output.add_block(block.encode()), 0
        for schedule, alike in groupby(options, _schedule):
            length = len(list(alike))
            yield Written(address, slot, sizes[slot : slot + length], *schedule)
            slot += length


def index(state: State, queue: Queue, runs: Iterable[Written]) -> None:
    """Give written messages their ids and their places in a queue."""
    now_ms = state.now.wall_ms
    for run in runs:
        state.commit(
            records.Published(
                queue.generation,
                queue.table.next_position,
                Origin(state.next_serial, state.writer, now_ms, run.address, run.slot),
                run.sizes.tobytes(),
                run.priority,
                now_ms + run.delay_ms if run.delay_ms else 0,
                admin.expiry(state, queue, run.ttl_ms),
            )
        )


def _store(state: State, targets: list[str], draft: Draft) -> int:
    """Write the content once and index it in each queue in turn. Returns the first serial."""
    admit(state, dict.fromkeys(targets, (len(draft.sizes), sum(draft.sizes))))
    check_total(state, len(draft.sizes) * len(targets))
    first_serial, runs = state.next_serial, list(write(state, draft))
    for name in targets:
        index(state, admin.ensure_queue(state, name), runs)
    return first_serial


def _block_bounds(sizes: "array[int]") -> Iterator[tuple[int, int]]:
    if len(sizes) <= BLOCK_MESSAGES and sum(sizes) <= BLOCK_BYTES:
        yield 0, len(sizes)
        return
    offsets = list(accumulate(sizes, initial=0))
    start = 0
    while start < len(sizes):
        fitting = bisect_right(offsets, offsets[start] + BLOCK_BYTES) - 1
        stop = max(start + 1, min(fitting, start + BLOCK_MESSAGES))
        yield start, stop
        start = stop
