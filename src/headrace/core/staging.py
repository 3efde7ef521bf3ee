"""Rules for bulk writes: many tasks stage messages, then one commit publishes them all, once."""

from collections.abc import Iterator, Sequence

from headrace.core import admin, publishing, records
from headrace.core.entities import Queue
from headrace.core.names import check_name, check_queue_name
from headrace.core.publishing import Options, Written
from headrace.core.run import PRIORITY_OF
from headrace.core.state import State
from headrace.errors import CheckpointMismatch, InvalidArgument, LimitReached, NotFound
from headrace.wire.batch import Extra

ABANDONED_MS = 86_400_000
MAX_WRITERS = 100_000


def stage(
    state: State, token: str, name: str, bodies: Sequence[bytes], options: Sequence[Options]
) -> None:
    check_name(token, "a stage's token")
    check_queue_name(name)
    if any(each.dedup_id or each.ttl_ms for each in options):
        raise InvalidArgument("a staged message cannot have a dedup id or a TTL of its own")
    draft = publishing.measure(state, bodies, options)
    publishing.check_total(state, len(bodies))
    known = state.stages[token].queues.get(name) if token in state.stages else None
    if known is None and len(state.generations) - len(state.queues) >= state.limits.max_queues:
        raise LimitReached("the broker has as many stages as its max_queues allows")
    generation = known.generation if known else state.next_generation
    state.commit(records.StageTouched(token, generation, name, state.now.wall_ms))
    if bodies:
        publishing.index(state, state.generations[generation], publishing.write(state, draft))


def commit(state: State, tokens: list[str], writer: str, number: int) -> int | None:
    """Publish the stages in order, and return how many messages they held.

    A named writer's numbers must rise. If this one was also its last, the stages are dropped
    instead, and the result is None.
    """
    tokens = list(dict.fromkeys(tokens))
    if writer:
        check_name(writer, "a writer's name")
        if number < (last := state.writers.get(writer, -1)):
            raise CheckpointMismatch(
                f"this writer has committed batch {last}, and now offers batch {number}: its "
                "checkpoint was rewound. Restore it, or start with a new checkpoint"
            )
        if number == last:
            _close(state, [token for token in tokens if token in state.stages])
            return None
        if writer not in state.writers and len(state.writers) >= MAX_WRITERS:
            raise LimitReached(f"the broker remembers at most {MAX_WRITERS:,} streaming writers")
    for token in tokens:
        if token not in state.stages:
            raise NotFound(f"the stage {token!r} was aborted or has expired; write it again")

    staged = [queue for token in tokens for queue in state.stages[token].queues.values()]
    copies = [
        (each, name) for each in staged for name in publishing.with_copies(state, [each.name])
    ]
    loads: dict[str, tuple[int, int]] = {}
    for source, name in copies:
        count, size_bytes = loads.get(name, (0, 0))
        loads[name] = count + source.table.depth, size_bytes + source.table.size_bytes
    total = sum(queue.table.depth for queue in staged)
    publishing.admit(state, loads)
    publishing.check_total(state, sum(count for count, _ in loads.values()) - total)

    for source, name in copies:
        publishing.index(state, admin.ensure_queue(state, name), _written(source))
    _close(state, tokens)
    if writer:
        state.commit(records.WriterAdvanced(writer, number))
    return total


def abort(state: State, prefix: str) -> int:
    """Drop the stages whose tokens begin like this: a whole job's, failed attempts included."""
    check_name(prefix, "a prefix of tokens")
    tokens = tokens_like(state, prefix)
    _close(state, tokens)
    return len(tokens)


def tokens_like(state: State, prefix: str) -> list[str]:
    return [token for token in state.stages if token.startswith(prefix)]


def destinations(state: State, tokens: list[str]) -> set[str]:
    return {
        name for token in tokens if token in state.stages for name in state.stages[token].queues
    }


def expire(state: State) -> None:
    oldest_ms = state.now.wall_ms - ABANDONED_MS
    _close(state, [token for token, each in state.stages.items() if each.touched_at_ms < oldest_ms])


def _close(state: State, tokens: list[str]) -> None:
    for token in tokens:
        state.commit(records.StageClosed(token))


def _written(staged: Queue) -> Iterator[Written]:
    """Delays are counted afresh, from the commit."""
    for page in staged.table.pages:
        for run in page.live_runs():
            origin, due = run.origin, run.extras.get(Extra.DUE_AT)
            delay_ms = due[0] - origin.published_at_ms if due and due[0] else 0
            yield Written(
                origin.address, origin.slot, run.sizes, PRIORITY_OF[run.codes[0]], delay_ms
            )
