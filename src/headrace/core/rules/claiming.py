"""Rules for claims: numbered, immutable sets of messages that Spark reads until it acks them."""

from collections.abc import Mapping
from dataclasses import dataclass

from headrace.core import records
from headrace.core.consumers import ConnectionState
from headrace.core.entities import Claim, Reader, ReaderReport
from headrace.core.index import ranges
from headrace.core.index.keyed_heap import NEVER
from headrace.core.index.ranges import RangeMap, Ranges
from headrace.core.index.run import Run, Status, one_reply
from headrace.core.records import Fate, Move
from headrace.core.rules import dead_letters, gate, queue_admin, results
from headrace.core.rules.planning import committing
from headrace.core.state import State
from headrace.errors import CheckpointMismatch, NotFound, ReaderBusy
from headrace.wire.batch import Column
from headrace.wire.names import check_name

MAX_CLAIM = 1_000_000
_MAX_CLAIM_WITH_ALIASES = 50_000  # These are seen to one by one, in a rule that cannot pause.
_MAX_READ = 20_000  # About as many as the smallest messages that fill a reply.
_MAX_REPORTED_COUNTS = 50
_MAX_REPORTED_NAME = 200
_MAX_REPORTED_ERROR = 2000


@dataclass(frozen=True, slots=True)
class ClaimId:
    """Names one claim. The epoch tells a reader from an earlier one of the same name."""

    queue: str
    reader: str
    epoch: int  # 0, with number 0, for a reader that has no checkpoint yet.
    number: int


@dataclass(frozen=True, slots=True)
class ClaimRequest:
    """A reader's request to ack one claim and be given the next."""

    done: ClaimId  # The last claim whose output the reader has committed.
    instance: str  # Tells one live query from another.
    max_messages: int = MAX_CLAIM  # 0 to ack and claim no more.
    max_bytes: int = NEVER
    before: int = NEVER  # Leave messages from this position on.


def advance(state: State, connection: ConnectionState, request: ClaimRequest) -> Reader | None:
    """Ack what the reader has committed. Returns the reader if it then has an open claim.

    Safe to repeat: until the next claim is acked in its turn, the answer stays the same.
    """
    done = request.done
    check_name(done.reader, "a reader name")
    reader = state.readers.get((done.queue, done.reader))
    if reader:
        _check_not_held_by_another(reader, request.instance)
    _check_progress(reader, done)
    claim = reader.claim if reader else None
    is_acking = claim is not None and reader is not None and reader.number == done.number
    wants_next = is_acking or claim is None
    if wants_next:
        queue_admin.check_usable(state, done.queue)
    with committing:
        if reader and claim and is_acking:
            _ack(state, reader, claim)
        if wants_next:
            reader = _claim(state, reader, request) or reader
        if reader:
            reader.connection, reader.instance = connection, request.instance
            reader.seen_at_ms = state.now.wall_ms
    return reader if reader and reader.claim else None


def read(state: State, id: ClaimId, skip: int, count: int) -> list[Run]:
    """Messages of an open claim by their place in it: perhaps fewer than asked, but never none."""
    claim = _open_claim(state, id)
    # The index looks up all that it is asked for, and a task asks for the rest of its slice.
    wanted = ranges.window(claim.positions, skip, min(count, _MAX_READ))
    return one_reply(claim.queue.index.runs(wanted))


def note_rejects(state: State, id: ClaimId, reasons: Mapping[str, str], replace: bool) -> None:
    """Mark messages, by id, to be dead-lettered when the claim is acked."""
    claim = _open_claim(state, id)
    if not reasons and not (replace and claim.rejects):
        return
    if reasons:
        dead_letters.check_can_reject(claim.queue)
    claimed = RangeMap((start, stop, None) for start, stop in claim.positions)
    by_reason: dict[str, list[int]] = {}
    for message_id, position in queue_admin.locate(claim.queue, reasons).items():
        if not claimed.split(position, position + 1)[0]:
            raise NotFound(f"message {message_id} is not in claim {id.number}")
        by_reason.setdefault(reasons[message_id] or dead_letters.REJECTED, []).append(position)
    index, rejects = claim.queue.index, []
    with committing:
        for reason, positions in by_reason.items():
            groups = index.group_by(Column.ATTEMPTS_SPENT, ranges.coalesce(sorted(positions)))
            for spent, alike in groups.items():
                note = dead_letters.write_note(state, claim.queue, reason, "", spent + 1)
                rejects += [(start, stop, note) for start, stop in alike]
        state.commit(records.RejectsNoted(id.queue, id.reader, rejects, replace))


def note_report(
    state: State, queue_name: str, name: str, instance: str, report: ReaderReport
) -> None:
    """Keep a report, cut to size, in place of the last. It is not journalled."""

    def cut(counts: tuple[tuple[str, int], ...]) -> tuple[tuple[str, int], ...]:
        return tuple((of[:_MAX_REPORTED_NAME], rows) for of, rows in counts[:_MAX_REPORTED_COUNTS])

    reader = _existing_reader(state, queue_name, name)
    _check_not_held_by_another(reader, instance)
    error = report.error and report.error[:_MAX_REPORTED_ERROR]
    reader.report = ReaderReport(cut(report.sinks), cut(report.rules), error)
    reader.reported_at_ms = state.now.wall_ms


def release_reader(state: State, queue_name: str, name: str, requeue: bool) -> int:
    """Forget a reader, acking or requeueing its open claim. Returns that claim's size."""
    reader = _existing_reader(state, queue_name, name)
    if reader.connection and reader.connection.open:
        raise ReaderBusy(f"reader {name!r} is running; stop its query first")
    count = ranges.total(reader.claim.positions) if reader.claim else 0
    with committing:
        if reader.claim:
            (_requeue if requeue else _ack)(state, reader, reader.claim)
        state.commit(records.ReaderRemoved(queue_name, name))
    return count


def _existing_reader(state: State, queue_name: str, name: str) -> Reader:
    if reader := state.readers.get((queue_name, name)):
        return reader
    raise NotFound(f"queue {queue_name!r} has no reader {name!r}")


def _check_not_held_by_another(reader: Reader, instance: str) -> None:
    if reader.connection and reader.connection.open and reader.instance != instance:
        raise ReaderBusy(
            f"another query is reading {reader.queue_name!r} as {reader.name!r}; "
            "stop it, or give this one another reader name to divide the messages between them. "
            "A stream that is joined to itself counts as two: join them in foreachBatch"
        )


def _check_progress(reader: Reader | None, done: ClaimId) -> None:
    who = f"reader {done.reader!r} of {done.queue!r}"
    if reader is None:
        if done.epoch:
            raise CheckpointMismatch(
                f"the checkpoint is for a {who} that this broker does not have: it was released, "
                "or this is another broker. Start with a new checkpoint"
            )
    elif done.epoch not in (0, reader.epoch):
        raise CheckpointMismatch(
            f"the checkpoint is from before {who} was released. Start with a new checkpoint"
        )
    elif done.number < reader.acked:
        raise CheckpointMismatch(
            f"{who} has acked claim {reader.acked}, but its checkpoint "
            f"{f'ends at claim {done.number}' if done.epoch else 'is new'}: it was deleted or "
            "rewound. Restore it, or release the reader and start with a new checkpoint"
        )
    elif done.number > reader.number:
        raise CheckpointMismatch(
            f"the checkpoint of {who} ends at claim {done.number}, but the broker has issued only "
            f"{reader.number}: its data was restored from an older backup. Release the reader and "
            "start with a new checkpoint"
        )


def _claim(state: State, reader: Reader | None, request: ClaimRequest) -> Reader | None:
    done = request.done
    queue = queue_admin.ensure_queue(state, done.queue)
    queue.is_used = True
    if queue.paused or not request.max_messages:
        return None
    has_aliases = queue.settings.keep_results_ms or queue.index.aliases
    count = min(request.max_messages, _MAX_CLAIM_WITH_ALIASES if has_aliases else MAX_CLAIM)
    positions = gate.choose_for_claim(state, queue, count, request.max_bytes, request.before)
    if not positions:
        return None
    state.commit(
        records.Claimed(
            queue.generation,
            positions,
            done.reader,
            epoch=reader.epoch if reader else state.new_token(),
            number=done.number + 1,
            # Watermarks rest on this time, so it never goes back.
            claimed_at_ms=max(state.now.wall_ms, reader.claimed_at_ms if reader else 0),
        )
    )
    return state.readers[done.queue, done.reader]


def _open_claim(state: State, id: ClaimId) -> Claim:
    reader = state.readers.get((id.queue, id.reader))
    if reader and reader.claim and (reader.epoch, reader.number) == (id.epoch, id.number):
        return reader.claim
    raise CheckpointMismatch(
        f"claim {id.number} of reader {id.reader!r} on {id.queue!r} is not open: it was acked or "
        "released, so the checkpoint is out of date. Restore a newer one, or release the reader "
        "and start with a new checkpoint"
    )


def _ack(state: State, reader: Reader, claim: Claim) -> None:
    gate.expect_bulk_change(claim.queue, claim.positions)
    by_note: dict[int, Ranges] = {}
    for start, stop, note in claim.rejects.spans:
        ranges.extend(by_note.setdefault(note, []), start, stop)
    for note, positions in by_note.items():
        dead_letters.move_noted(state, claim.queue, positions, note)
    passed = [each for span in claim.positions for each in claim.rejects.split(*span)[1]]
    results.end(state, claim.queue, passed, Fate.DONE)
    state.commit(records.ClaimClosed(reader.queue_name, reader.name))


def _requeue(state: State, reader: Reader, claim: Claim) -> None:
    generation = claim.queue.generation
    gate.expect_bulk_change(claim.queue, claim.positions)
    state.commit(records.Returned(generation, claim.positions, Status.READY, 0, False, False))
    current = queue_admin.ensure_queue(state, reader.queue_name)
    if current is not claim.queue:
        queue_admin.move(state, claim.queue, claim.positions, current, Move.TO_BACK)
    state.commit(records.ClaimClosed(reader.queue_name, reader.name))
