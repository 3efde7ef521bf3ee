"""Moving messages to `<queue>.dlq`, and back.

The content stays where it is. The added headers are stored once, as a note: a block with one
empty message. Redrive drops the note, which leaves the message exactly as it was published.
"""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.core import queue_activity, records
from headrace.core.entities import Queue
from headrace.core.index import ranges
from headrace.core.index.ranges import Ranges
from headrace.core.index.run import WAITING
from headrace.core.records import Move
from headrace.core.rules import publishing, queue_admin
from headrace.core.rules.planning import Reservations, committing
from headrace.core.state import State
from headrace.core.steps import Steps, finish
from headrace.errors import InvalidArgument
from headrace.wire import tracebacks
from headrace.wire.batch import Column
from headrace.wire.block import Block
from headrace.wire.names import DEAD_LETTER_SUFFIX, is_dead_letter_queue, with_dead_letters
from headrace.wire.options import PublishOptions

MAX_ATTEMPTS = "max_attempts"
REJECTED = "rejected"
_REASON = "headrace-reason"
_ERROR = "headrace-error"
MAX_TEXT_CHARACTERS = 4096
MAX_REDRIVE = 10_000  # In one call. Clients repeat it for more.
_MOVED_PER_STEP = 500
_RUN_WORK = 20  # To move one run. Messages that died one by one are a run each.


class DeadLetterReason(NamedTuple):
    """Why messages died, without the ids that would tell one from another."""

    reason: str
    error: str


def check_can_reject(queue: Queue) -> None:
    if is_dead_letter_queue(queue.name):
        raise InvalidArgument(
            f"{queue.name!r} is a dead-letter queue, so nothing in it can be rejected; "
            "ack the message to drop it"
        )


def move(state: State, queue: Queue, positions: Ranges, reason: str, error: str = "") -> None:
    for spent, alike in queue.index.group_by(Column.ATTEMPTS_SPENT, positions).items():
        move_noted(state, queue, alike, write_note(state, queue, reason, error, spent + 1))


def write_note(state: State, queue: Queue, reason: str, error: str, attempts: int) -> int:
    error, traceback = tracebacks.split(error)
    headers = {
        _REASON: reason[:MAX_TEXT_CHARACTERS],
        _ERROR: error[:MAX_TEXT_CHARACTERS],
        "headrace-attempts": str(attempts),
        "headrace-queue": queue.name,
    }
    if traceback:
        headers["headrace-traceback"] = traceback
    return state.output.add_block(Block.build([b""], headers=[headers]).encode())


def is_note(block: Block) -> bool:
    return len(block) == 1 and not block.body(0) and _REASON in block.headers(0)


def reason_in(note: Block) -> DeadLetterReason:
    headers = note.headers(0)
    return DeadLetterReason(
        queue_activity.kind_of(headers[_REASON]), queue_activity.kind_of(headers[_ERROR])
    )


def move_noted(state: State, queue: Queue, positions: Ranges, note: int) -> None:
    dead = queue_admin.ensure_queue(state, queue.name + DEAD_LETTER_SUFFIX)
    queue_admin.move(state, queue, positions, dead, Move.DEAD_LETTER, note)


def redrive(state: State, name: str, limit: int, ids: list[str], before: int) -> Steps[int]:
    """Move dead letters back: these ids, or else the first few at positions below `before`."""
    dead = _dead_letters_of(state, name)
    if ids:
        positions = queue_admin.locate_waiting(dead, ids)
    else:
        count = min(limit, MAX_REDRIVE)
        positions, _ = dead.index.select(dead.index.codes(*WAITING), count, within=(0, before))
    size_bytes, total = 0, ranges.total(positions)
    for run in dead.index.runs(positions):
        size_bytes += sum(run.sizes)
        yield _RUN_WORK // 4
    if not positions:
        return 0
    source = with_dead_letters(name)[0]
    yield from publishing.reserve_room(state, {source: (total, size_bytes)}, Reservations())
    with committing:
        target = queue_admin.ensure_queue(state, source)
        for done in range(0, total, _MOVED_PER_STEP):
            some = list(ranges.window(positions, done, _MOVED_PER_STEP))
            runs = sum(1 for _ in dead.index.runs(some))
            queue_admin.move(state, dead, some, target, Move.REDRIVE)
            yield _RUN_WORK * runs
    return total


def repair(
    state: State,
    name: str,
    ids: list[str],
    bodies: Sequence[bytes],
    options: Sequence[PublishOptions],
) -> int:
    """Redrive these dead letters with new bodies, keys and headers. They keep their ids."""
    dead = _dead_letters_of(state, name)
    if not ids or len(set(ids)) < len(ids):
        raise InvalidArgument("name at least one message to repair, and each only once")
    validated = finish(publishing.validate(state.limits, bodies, options))
    positions = queue_admin.locate_waiting(dead, ids)
    source = with_dead_letters(name)[0]
    growth = {source: (len(ids), sum(validated.sizes))}
    finish(publishing.reserve_room(state, growth, Reservations()))
    located = queue_admin.locate(dead, ids).values()
    with committing:
        target = queue_admin.ensure_queue(state, source)
        contents = [
            (run.address, slot, size)
            for run in publishing.write(state, validated)
            for slot, size in enumerate(run.sizes, run.slot)
        ]
        rewritten = [(at, *content) for at, content in zip(located, contents, strict=True)]
        state.commit(records.Rewritten(dead.generation, rewritten))
        queue_admin.move(state, dead, positions, target, Move.REDRIVE)
    return len(ids)


def _dead_letters_of(state: State, name: str) -> Queue:
    return queue_admin.queue_or_blank(state, with_dead_letters(name)[1])
