"""Rules for new messages: limits, dedup ids, copies and topics. A publish is all or nothing.

A plan checks the messages, drops the duplicates, finds every queue that they reach, and gives them
their ids. Its commit writes their content once, as blocks, and then indexes it in each queue. Both
run in steps, since a publish may have many messages or reach many queues.
"""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, takewhile
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from headrace.core import records
from headrace.core.entities import Queue
from headrace.core.index import dedup
from headrace.core.index.run import Origin
from headrace.core.rules import queue_admin
from headrace.core.rules.planning import Reservations, committing
from headrace.core.settings import Limits
from headrace.core.state import State
from headrace.core.steps import RECORD_WORK, Steps, chunks
from headrace.errors import HeadraceError, InvalidArgument, LimitReached, TooLarge, Unroutable
from headrace.wire.block import MAX_KEY_BYTES, Block, encode_bodies
from headrace.wire.ids import IdRun
from headrace.wire.options import PUBLISH_OPTIONS, Count, PublishOptions

T = TypeVar("T")

# A block is read and checked whole, so these bound the cost of fetching one message.
BLOCK_BYTES = 256 * 2**10
BLOCK_MESSAGES = 1024

LOOKUP_WORK = 3  # To check one queue, or one message's options.


class CrossShardPublish(HeadraceError):
    """Nothing was stored, since one shard cannot do it alone. No client is told this."""

    code = "scattered"


PLAIN = PublishOptions()
_BOUNDS = [
    (each.attribute, each.kind.low, each.kind.high)
    for each in PUBLISH_OPTIONS.values()
    if isinstance(each.kind, Count)
]
_key, _headers, _dedup_id = attrgetter("key"), attrgetter("headers"), attrgetter("dedup_id")
_schedule = attrgetter("priority", "delay_ms", "ttl_ms")


@dataclass(slots=True)
class ValidatedBatch:
    """Messages that have passed the size checks."""

    bodies: Sequence[bytes]
    options: Sequence[PublishOptions]  # Empty, or one for each body.
    sizes: "array[int]"

    def only(self, places: list[int]) -> "ValidatedBatch":
        return ValidatedBatch(
            [self.bodies[place] for place in places],
            [self.options[place] for place in places],
            array("I", [self.sizes[place] for place in places]),
        )


class Written(NamedTuple):
    """Messages that are neighbours in one block, with the same priority, delay and TTL."""

    address: int
    slot: int
    sizes: "array[int]"
    priority: int = 0
    delay_ms: int = 0
    ttl_ms: int | None = None


@dataclass(slots=True)
class PublishPlan(Generic[T]):
    """A publish that has passed every check."""

    ids: T  # What the publisher will be told.
    fresh: ValidatedBatch  # The messages that are not duplicates.
    targets: list[str] = field(default_factory=list)  # The queues that get them, in order.
    dedup_serials: dict[str, dict[str, int]] = field(default_factory=dict)  # By queue and dedup id.


def publish(
    state: State, name: str, bodies: Sequence[bytes], options: Sequence[PublishOptions] = ()
) -> Steps[list[IdRun]]:
    """Store messages in a queue and in those it copies to. Returns their ids in that queue."""
    queue = state.queues.get(name)
    if queue and not (options or queue.settings.copy_to) and 0 < len(bodies) <= BLOCK_MESSAGES:
        sizes = _body_sizes(state.limits, bodies)
        if (size_bytes := sum(sizes)) <= BLOCK_BYTES:  # The commonest case is a single step.
            queue_admin.check_room(queue, len(bodies), size_bytes)
            check_total(state, len(bodies))
            ids = [IdRun(state.next_serial, state.boot_id, len(bodies))]
            with committing:
                index(state, queue, _write_plain(state, bodies, sizes))
            yield indexing_work(len(bodies)) + size_bytes // 2000
            return ids
    plan = yield from plan_publish(state, name, bodies, options, Reservations())
    with committing:
        yield from commit_publish(state, plan)
    return plan.ids


def publish_topic(
    state: State, routing_key: str, routed: list[str], body: bytes, options: PublishOptions
) -> Steps[dict[str, IdRun]]:
    """Store one message in the queues that its key was routed to. Returns its id in each."""
    plan = yield from plan_publish_topic(state, routing_key, routed, body, options, Reservations())
    with committing:
        yield from commit_publish(state, plan)
    return plan.ids


def plan_publish(
    state: State,
    name: str,
    bodies: Sequence[bytes],
    options: Sequence[PublishOptions],
    reserved: Reservations,
) -> Steps[PublishPlan[list[IdRun]]]:
    validated = yield from validate(state.limits, bodies, options)
    if not bodies:
        queue_admin.find_queue(state, name)  # Even so, the name must be valid.
        return PublishPlan([], validated)
    if any(map(_dedup_id, options)):
        ids, places, serials = yield from split_duplicates(state, name, validated, reserved)
        plan = PublishPlan(ids, validated.only(places))
        if not places:
            return plan
        plan.dedup_serials[name] = serials
        yield from _reserve_dedup_ids(state, plan.dedup_serials, reserved)
    else:
        first_serial = state.next_serial + reserved.serials
        plan = PublishPlan([IdRun(first_serial, state.boot_id, len(bodies))], validated)
    plan.targets = yield from with_copies(state, [name])
    yield from _reserve_messages(state, plan, reserved)
    return plan


def plan_publish_topic(
    state: State,
    routing_key: str,
    routed: list[str],
    body: bytes,
    options: PublishOptions,
    reserved: Reservations,
) -> Steps[PublishPlan[dict[str, IdRun]]]:
    validated = yield from validate(state.limits, [body], [options])
    repeats: dict[str, IdRun] = {}
    fresh: dict[str, IdRun] = {}
    dedup_id, first_serial = options.dedup_id, state.next_serial + reserved.serials
    for name in filter(state.queues.__contains__, routed):  # Some may have been deleted since.
        if dedup_id and (first := _seen_or_reserved(state, name, dedup_id, reserved)):
            repeats[name] = first
        else:  # These come first among the targets, so their serials are consecutive.
            fresh.setdefault(name, IdRun(first_serial + len(fresh), state.boot_id, 1))
        yield LOOKUP_WORK
    if not (repeats or fresh):
        raise Unroutable(f"no queue is bound to the routing key {routing_key!r}")
    plan = PublishPlan(repeats | fresh, validated)
    if fresh:
        if dedup_id:
            plan.dedup_serials = {name: {dedup_id: id.serial} for name, id in fresh.items()}
            yield from _reserve_dedup_ids(state, plan.dedup_serials, reserved)
        reached = yield from with_copies(state, list(fresh))
        plan.targets = [name for name in reached if name not in repeats]
        yield from _reserve_messages(state, plan, reserved)
    return plan


def commit_publish(state: State, plan: PublishPlan[T]) -> Steps[None]:
    if not plan.targets:
        return
    runs = yield from write_all(state, plan.fresh)
    for name in plan.targets:
        yield from index_all(state, queue_admin.ensure_queue(state, name), runs)
    for name, serials in plan.dedup_serials.items():
        yield from remember(state, name, serials)


# Duplicates


def split_duplicates(
    state: State, name: str, validated: ValidatedBatch, reserved: Reservations
) -> Steps[tuple[list[IdRun], list[int], dict[str, int]]]:
    """Returns each message's id, the places of the new ones, and their serials by dedup id."""
    ids: list[IdRun] = []
    fresh: list[int] = []
    serials: dict[str, int] = {}
    first_serial = state.next_serial + reserved.serials
    for place, options in enumerate(validated.options):
        dedup_id = options.dedup_id
        if dedup_id in serials:
            ids.append(IdRun(serials[dedup_id], state.boot_id, 1))
        elif dedup_id and (first := _seen_or_reserved(state, name, dedup_id, reserved)):
            ids.append(first)
        else:
            serial = first_serial + len(fresh)
            fresh.append(place)
            ids.append(IdRun(serial, state.boot_id, 1))
            if dedup_id:
                serials[dedup_id] = serial
        yield LOOKUP_WORK
    return ids, fresh, serials


def seen(state: State, name: str, dedup_id: str) -> IdRun | None:
    """The id of the message that first had this dedup id, while its window is open."""
    queue = state.queues.get(name)
    if queue is None:
        return None
    first = state.dedup_ids.find(dedup.digest(queue.generation, dedup_id), state.now.wall_ms)
    return IdRun(*first, 1) if first else None


def remember(
    state: State, name: str, serials: dict[str, int], window_ms: int | None = None
) -> Steps[None]:
    """Record dedup ids, each with the serial of its message."""
    queue = state.queues[name]
    window_ms = queue.settings.dedup_window_ms if window_ms is None else window_ms
    until_ms = state.now.wall_ms + window_ms
    for some in chunks(list(serials) if window_ms else ()):
        entries = [
            dedup.entry(dedup.digest(queue.generation, id), until_ms, serials[id], state.boot_id)
            for id in some
        ]
        state.commit(records.DedupIdsSeen(b"".join(entries)))
        yield LOOKUP_WORK * (1 + len(entries))


def check_dedup_room(state: State, count: int) -> None:
    if state.dedup_ids.count + count > state.limits.max_dedup_ids:
        raise LimitReached(
            f"the broker is at its max_dedup_ids of {state.limits.max_dedup_ids:,}; "
            "raise it or shorten the queue's dedup_window"
        )


def _seen_or_reserved(
    state: State, name: str, dedup_id: str, reserved: Reservations
) -> IdRun | None:
    if reserved.dedup_serials and (serial := reserved.dedup_serials.get(name, {}).get(dedup_id)):
        return IdRun(serial, state.boot_id, 1)
    return seen(state, name, dedup_id)


def _reserve_dedup_ids(
    state: State, dedup_serials: dict[str, dict[str, int]], reserved: Reservations
) -> Steps[None]:
    counted = (*reserved.dedup_serials.values(), *dedup_serials.values())
    check_dedup_room(state, sum(map(len, counted)))
    for name, serials in dedup_serials.items():
        if queue_admin.queue_or_blank(state, name).settings.dedup_window_ms:
            reserved.dedup_serials.setdefault(name, {}).update(serials)
        yield LOOKUP_WORK


# Checks on the messages


def validate(
    limits: Limits, bodies: Sequence[bytes], options: Sequence[PublishOptions]
) -> Steps[ValidatedBatch]:
    sizes = _body_sizes(limits, bodies)
    previous, added_bytes = PLAIN, 0
    for place, each in enumerate(options):
        if each is not previous:
            previous, added_bytes = each, _check_options(limits, each)
            yield LOOKUP_WORK + len(each.headers)
        sizes[place] += added_bytes
    return ValidatedBatch(bodies, options, sizes)


def _body_sizes(limits: Limits, bodies: Sequence[bytes]) -> "array[int]":
    sizes = list(map(len, bodies))
    if sizes and (largest := max(sizes)) > limits.max_body:
        raise TooLarge(
            f"a body of {largest:,} bytes is over the limit of {limits.max_body:,} (max_body)"
        )
    return array("I", sizes)


def _check_options(limits: Limits, options: PublishOptions) -> int:
    """Returns the bytes that the key and the headers add to a message."""
    for name, low, high in _BOUNDS:
        if (value := getattr(options, name)) is not None and not low <= value <= high:
            raise InvalidArgument(f"{name} must be from {low} to {high}, not {value}")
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


# Checks on the queues


def with_copies(state: State, names: list[str]) -> Steps[list[str]]:
    """These queues, then all that they copy to, directly or not. Each appears once."""
    targets = list(names)
    known = set(names)
    for name in targets:
        copies = queue_admin.queue_or_blank(state, name).settings.copy_to
        for copy in copies:
            if state.placement and not state.placement.holds(copy):
                raise CrossShardPublish(f"{name!r} copies to a queue on another shard")
            if copy not in known:
                known.add(copy)
                targets.append(copy)
        yield LOOKUP_WORK + len(copies) // 8
    return targets


def reserve_room(
    state: State, growth: Mapping[str, tuple[int, int]], reserved: Reservations
) -> Steps[None]:
    """Check that each queue can take so many more messages and bytes, and can be made if new."""
    missing = []
    for name, (count, size_bytes) in growth.items():
        queue = queue_admin.queue_or_blank(state, name)
        queue_admin.check_room(queue, *reserved.grow(name, count, size_bytes))
        if name not in state.queues:
            missing.append(name)
        yield LOOKUP_WORK
    if missing:
        reserved.new_queues.update(missing)
        queue_admin.check_creatable(state, missing[0], len(reserved.new_queues))


def check_total(state: State, added: int) -> None:
    if state.depth + added > state.limits.max_messages:
        raise LimitReached(f"the broker is at its max_messages of {state.limits.max_messages:,}")


def _reserve_messages(state: State, plan: PublishPlan[T], reserved: Reservations) -> Steps[None]:
    sizes = plan.fresh.sizes
    yield from reserve_room(state, dict.fromkeys(plan.targets, (len(sizes), sum(sizes))), reserved)
    check_total(state, reserved.total_growth)
    reserved.serials += len(sizes) * len(plan.targets)


# Writing and indexing


def write(state: State, validated: ValidatedBatch) -> Iterator[Written]:
    """Put the content in the journal. Nothing refers to it until it is indexed."""
    for start, stop in _block_bounds(validated.sizes):
        bodies, sizes = validated.bodies[start:stop], validated.sizes[start:stop]
        if not (options := validated.options[start:stop]):
            yield _write_plain(state, bodies, sizes)
            continue
        block = Block.build(bodies, list(map(_key, options)), list(map(_headers, options)))
        address, slot = state.output.add_block(block.encode()), 0
        for schedule, alike in groupby(options, _schedule):
            length = len(list(alike))
            yield Written(address, slot, sizes[slot : slot + length], *schedule)
            slot += length


def _write_plain(state: State, bodies: Sequence[bytes], sizes: "array[int]") -> Written:
    return Written(state.output.add_block(encode_bodies(bodies, sizes)), 0, sizes)


def write_all(state: State, validated: ValidatedBatch) -> Steps[list[Written]]:
    runs = []
    for run in write(state, validated) if validated.bodies else ():
        runs.append(run)
        # The first size stands for all, since sizes tend to be alike.
        work_each = (1 if validated.options else 1 / 8) + run.sizes[0] / 2000
        yield 2 + int(work_each * len(run.sizes))
    return runs


def index(state: State, queue: Queue, run: Written) -> None:
    """Give written messages their ids and their positions in a queue."""
    now_ms = state.now.wall_ms
    state.commit(
        records.Published(
            queue.generation,
            queue.index.next_position,
            Origin(state.next_serial, state.boot_id, now_ms, run.address, run.slot),
            run.sizes.tobytes(),
            run.priority,
            now_ms + run.delay_ms if run.delay_ms else 0,
            queue_admin.expiry(state, queue, run.ttl_ms),
        )
    )


def index_all(state: State, queue: Queue, runs: Iterable[Written]) -> Steps[None]:
    for run in runs:
        index(state, queue, run)
        yield indexing_work(len(run.sizes))


def indexing_work(count: int) -> int:
    """For a run of so many messages, in one queue."""
    return RECORD_WORK + count // 16


def _block_bounds(sizes: "array[int]") -> Iterator[tuple[int, int]]:
    start = 0
    while start < len(sizes):
        window = sizes[start : start + BLOCK_MESSAGES]
        count = len(window)
        if sum(window) > BLOCK_BYTES:
            count = max(1, sum(1 for _ in takewhile(BLOCK_BYTES.__ge__, accumulate(window))))
        yield start, start + count
        start += count
