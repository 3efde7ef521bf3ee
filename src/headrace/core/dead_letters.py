"""Moving messages to `<queue>.dlq`.

The content stays where it is. The added headers are stored once, as a note: a block with one
empty message. Redrive drops the note, which leaves the message exactly as it was published.
"""

from headrace.core import admin, records
from headrace.core.entities import Queue
from headrace.core.names import DEAD_LETTER_SUFFIX, is_dead_letter_queue
from headrace.core.ranges import Ranges
from headrace.core.records import Move
from headrace.core.state import State
from headrace.errors import InvalidArgument
from headrace.wire.batch import Extra
from headrace.wire.block import Block

MAX_ATTEMPTS = "max_attempts"
REJECTED = "rejected"
MAX_TEXT_CHARACTERS = 4096


def check_can_reject(queue: Queue) -> None:
    if is_dead_letter_queue(queue.name):
        raise InvalidArgument(
            f"{queue.name!r} is a dead-letter queue, so nothing in it can be rejected; "
            "ack the message to drop it"
        )


def move(state: State, queue: Queue, positions: Ranges, reason: str, error: str = "") -> None:
    for spent, alike in queue.table.group_by(Extra.ATTEMPTS_SPENT, positions).items():
        move_noted(state, queue, alike, write_note(state, queue, reason, error, spent + 1))


def write_note(state: State, queue: Queue, reason: str, error: str, attempts: int) -> int:
    headers = {
        "headrace-reason": reason[:MAX_TEXT_CHARACTERS],
        "headrace-error": error[:MAX_TEXT_CHARACTERS],
        "headrace-attempts": str(attempts),
        "headrace-queue": queue.name,
    }
    return state.output.add_block(Block.build([b""], headers=[headers]).encode())


def move_noted(state: State, queue: Queue, positions: Ranges, note: int) -> None:
    dead = admin.ensure_queue(state, queue.name + DEAD_LETTER_SUFFIX)
    expires_at_ms = admin.expiry(state, dead)
    state.commit(
        records.Moved(
            queue.generation, positions, dead.generation, Move.DEAD_LETTER, note, expires_at_ms
        )
    )
