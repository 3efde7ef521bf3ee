"""Rules for new messages: limits, copies and topics. A publish is all or nothing.

A plan checks the messages, drops the duplicates, finds every queue that they reach, and gives them
their ids. Its commit writes their content once, as blocks, and then indexes it in each queue. Both
run in steps, since a publish may have many messages or reach many queues.

In a cluster, a plan that reaches another shard is refused, unless its reservations allow it to put
that part in the outbox.
"""

from array import array
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, takewhile
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import astuple

from headrace.core import records
from headrace.core.entities import Queue
from headrace.core.index.aliases import JOB_ID, alias_of
from headrace.core.index.run import Origin
from headrace.core.rules import duplicates, key_reading, outbox, queue_admin
from headrace.core.rules.duplicates import find_job_by_alias
from headrace.core.rules.outbox import Transfer
from headrace.core.rules.planning import Reservations, committing
from headrace.core.settings import Limits
from headrace.core.state import State
from headrace.core.steps import RECORD_WORK, Steps, chunks
from headrace.errors import HeadraceError, InvalidArgument, LimitReached, TooLarge, Unroutable
from headrace.wire.block import MAX_KEY_BYTES, Block, encode_bodies
from headrace.wire.ids import IdRun, PublishReport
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
_NO_LIMITS = Limits(max_body=2**32, max_headers=2**32)
_key, _headers = attrgetter("key"), attrgetter("headers")
_can_be_duplicate = attrgetter("can_be_duplicate")
_timing = attrgetter("priority", "delay_ms", "ttl_ms", "at_ms")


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
    """Messages that are neighbours in one block, with the same priority, due time and TTL."""

    address: int
    slot: int
    sizes: "array[int]"
    priority: int = 0
    delay_ms: int = 0
    ttl_ms: int | None = None
    at_ms: int | None = None


@dataclass(slots=True)
class PublishPlan(Generic[T]):
    """A publish that has passed every check."""

    ids: T  # What the publisher will be told.
    fresh: ValidatedBatch  # The messages that are not duplicates.
    targets: list[str] = field(default_factory=list)  # The queues that get them, in order.
    sources: Container[str] = ()  # Those of the targets that will recognise a duplicate.
    duplicates: list[int] = field(default_factory=list)  # The places of the other messages.
    transfer: Transfer | None = None  # For queues on other shards.


def publish(
    state: State, name: str, bodies: Sequence[bytes], options: Sequence[PublishOptions] = ()
) -> Steps[list[IdRun]]:
    """Store messages in a queue and in those it copies to. Returns their ids in that queue."""
    queue = state.queues.get(name)
    if queue and not (queue.settings.copy_to or queue.lines):  # The commonest cases need no plan.
        queue.is_used = True
        if not options and 0 < len(bodies) <= BLOCK_MESSAGES:
            sizes = _body_sizes(state.limits, bodies)
            if (size_bytes := sum(sizes)) <= BLOCK_BYTES:
                ids = _admit(state, queue, len(bodies), size_bytes)
                with committing:
                    index(state, queue, _write_plain(state, bodies, sizes))
                yield indexing_work(len(bodies)) + size_bytes // 2000
                return ids
        elif len(options) == 1 and (ids := _publish_if_new(state, queue, bodies, options[0])):
            yield 2 * RECORD_WORK + len(options[0].headers) + len(bodies[0]) // 2000
            return ids
    return (yield from publish_and_report(state, name, bodies, options)).ids


def _publish_if_new(
    state: State, queue: Queue, bodies: Sequence[bytes], options: PublishOptions
) -> list[IdRun]:
    """Store one message in this queue alone, or nothing if it may be a duplicate."""
    job = alias_of(JOB_ID, queue.name, options.job_id) if options.job_id else None
    if options.dedup_id or options.unique or (job and find_job_by_alias(state, queue, job)):
        return []
    sizes = _body_sizes(state.limits, bodies)
    sizes[0] += _check_options(state.limits, options)
    ids = _admit(state, queue, 1, sizes[0])
    with committing:
        block = Block.build(bodies, [options.key], [options.headers])
        address = state.output.add_block(block.encode())
        index(state, queue, Written(address, 0, sizes, *_timing(options)))
        if job:
            duplicates.remember_job(state, queue, job)
    return ids


def _admit(state: State, queue: Queue, count: int, size_bytes: int) -> list[IdRun]:
    """Check that there is room for messages in this queue alone. Returns the ids they will get."""
    queue_admin.check_room(queue, count, size_bytes)
    check_total(state, count)
    return [IdRun(state.next_serial, state.boot_id, count)]


def publish_and_report(
    state: State,
    name: str,
    bodies: Sequence[bytes],
    options: Sequence[PublishOptions],
    prechecked: bool = False,
) -> Steps[PublishReport]:
    """Copies for other shards are refused, unless the caller has `prechecked` those."""
    reserved = Reservations(may_forward=prechecked)
    plan = yield from plan_publish(state, name, bodies, options, reserved)
    with committing:
        yield from commit_publish(state, plan)
    return PublishReport(plan.ids, plan.duplicates)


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
    """If the queue itself is on another shard, the plan has no ids."""
    validated = yield from validate(_limits(state, reserved), bodies, options)
    queue_admin.use(state, name)
    if not bodies:
        return PublishPlan([], validated)
    if outbox.is_foreign(state, name):
        transfer = Transfer([name], [], bodies, options, is_copy=False)
        return PublishPlan([], validated, transfer=_reserve_transfer(transfer, reserved))
    first_serial = state.next_serial + reserved.serials
    if any(map(_can_be_duplicate, options)):
        ids, fresh = yield from duplicates.split(state, name, options, first_serial, reserved)
        repeated = sorted(set(range(len(bodies))).difference(fresh))
        plan = PublishPlan(ids, validated.only(fresh), sources=[name], duplicates=repeated)
    else:
        plan = PublishPlan([IdRun(first_serial, state.boot_id, len(bodies))], validated)
    if plan.fresh.bodies:
        yield from _plan_targets(state, plan, [name], [], reserved)
    return plan


def plan_publish_topic(
    state: State,
    routing_key: str,
    routed: list[str],
    body: bytes,
    options: PublishOptions,
    reserved: Reservations,
    reached: Sequence[str] = (),
) -> Steps[PublishPlan[dict[str, IdRun]]]:
    """No copy goes to the queues in `reached`, which get the message in some other way."""
    validated = yield from validate(_limits(state, reserved), [body], [options])
    repeats: dict[str, IdRun] = {}
    fresh: dict[str, IdRun] = {}
    for name in filter(state.queues.__contains__, dict.fromkeys(routed)):  # Some may be gone.
        # The fresh ones come first among the targets, so their serials are consecutive.
        serial = state.next_serial + reserved.serials + len(fresh)
        [id], is_fresh = yield from duplicates.split(state, name, [options], serial, reserved)
        (fresh if is_fresh else repeats)[name] = id
    if not (repeats or fresh):
        raise Unroutable(f"no queue is bound to the routing key {routing_key!r}")
    plan = PublishPlan(
        repeats | fresh, validated, sources=fresh if options.can_be_duplicate else ()
    )
    if fresh:
        yield from _plan_targets(state, plan, list(fresh), [*repeats, *reached], reserved)
    return plan


def plan_transfer(
    state: State, transfer: Transfer, reserved: Reservations
) -> Steps[PublishPlan[list[IdRun]]]:
    """This shard's part of a publish that another one has passed on."""
    pending, reached, bodies, options, is_copy = astuple(transfer)
    if not is_copy:
        return (yield from plan_publish(state, pending[0], bodies, options, reserved))
    plan = PublishPlan[list[IdRun]]([], (yield from validate(_NO_LIMITS, bodies, options)))
    yield from _plan_targets(state, plan, pending, reached, reserved)
    return plan


def commit_publish(state: State, plan: PublishPlan[T]) -> Steps[None]:
    runs = (yield from write_all(state, plan.fresh)) if plan.targets else []
    for name in plan.targets:
        queue = queue_admin.ensure_queue(state, name)
        yield from index_all(state, queue, runs)
        if queue.lines:
            yield from tag_keys(state, queue, plan.fresh)
        if name in plan.sources:
            yield from duplicates.remember(state, queue, plan.fresh.options)
    if plan.transfer:
        outbox.add(state, plan.transfer)


def _limits(state: State, reserved: Reservations) -> Limits:
    return _NO_LIMITS if reserved.is_decided else state.limits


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
    if options.delay_ms and options.at_ms is not None:
        raise InvalidArgument("give either a delay or a time to deliver at, and not both")
    if options.unique:
        _measure(options.unique, "a unique value")
    if options.job_id:
        _measure(options.job_id, "a job id")
    key_bytes = _measure(options.key, "a key") if options.key else 0
    header_bytes = len("".join([*options.headers, *options.headers.values()]).encode())
    if header_bytes > limits.max_headers:
        raise TooLarge(
            f"headers of {header_bytes:,} bytes are over the limit of "
            f"{limits.max_headers:,} (max_headers)"
        )
    return key_bytes + header_bytes


def _measure(text: str, what: str) -> int:
    if (size_bytes := len(text.encode())) > MAX_KEY_BYTES:
        raise TooLarge(f"{what} of {size_bytes:,} bytes is over the limit of {MAX_KEY_BYTES:,}")
    return size_bytes


# Checks on the queues


def with_copies(state: State, names: list[str], reached: Sequence[str] = ()) -> Steps[list[str]]:
    """These queues, then all others that they copy to, directly or not. Each appears once.

    What a queue on another shard copies to is not known here.
    """
    targets = list(names)
    known = {*names, *reached}
    for name in targets:
        copies = queue_admin.queue_or_blank(state, name).settings.copy_to
        for copy in copies:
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


def _plan_targets(
    state: State, plan: PublishPlan[T], names: list[str], reached: list[str], reserved: Reservations
) -> Steps[None]:
    foreign: list[str] = []
    for name in (yield from with_copies(state, names, reached)):
        (foreign if outbox.is_foreign(state, name) else plan.targets).append(name)
        yield 1
    bodies, options, sizes = plan.fresh.bodies, plan.fresh.options, plan.fresh.sizes
    if foreign:
        transfer = Transfer(foreign, reached + plan.targets, bodies, options, is_copy=True)
        plan.transfer = _reserve_transfer(transfer, reserved)
    if not reserved.is_decided:
        growth = dict.fromkeys(plan.targets, (len(sizes), sum(sizes)))
        yield from reserve_room(state, growth, reserved)
        check_total(state, reserved.total_growth)
    reserved.serials += len(sizes) * len(plan.targets)


def _reserve_transfer(transfer: Transfer, reserved: Reservations) -> Transfer:
    if not reserved.may_forward:
        raise CrossShardPublish(f"{transfer.pending[0]!r} is on another shard")
    reserved.serials += 1
    return transfer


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
        for timing, alike in groupby(options, _timing):
            length = len(list(alike))
            yield Written(address, slot, sizes[slot : slot + length], *timing)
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
    due_at_ms = run.at_ms or now_ms + run.delay_ms
    state.commit(
        records.Published(
            queue.generation,
            queue.index.next_position,
            Origin(state.next_serial, state.boot_id, now_ms, run.address, run.slot),
            run.sizes.tobytes(),
            run.priority,
            due_at_ms if due_at_ms > now_ms else 0,
            queue_admin.expiry(state, queue, run.ttl_ms),
        )
    )


def index_all(state: State, queue: Queue, runs: Iterable[Written]) -> Steps[None]:
    for run in runs:
        index(state, queue, run)
        yield indexing_work(len(run.sizes))


def tag_keys(state: State, queue: Queue, batch: ValidatedBatch) -> Steps[None]:
    """Call just after the batch has been indexed, so that its keys need not be read back."""
    position = queue.index.next_position - len(batch.bodies)
    for some in chunks(batch.options or [PLAIN] * len(batch.bodies)):
        key_reading.tag(state, queue, position, list(map(_key, some)))
        position += len(some)
        yield RECORD_WORK + len(some)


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
