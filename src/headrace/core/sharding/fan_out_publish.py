"""One shard's part in a publish that reaches several.

Every shard is asked first, with `precheck` and `admit`, and may refuse. After that none may refuse
to `store`, or some would have the messages and others not. Nothing is reserved in between, so
publishes that race can take a queue a little past its caps.
"""

from collections.abc import Sequence

import msgspec

from headrace.core.rules import publishing, queue_admin
from headrace.core.rules.planning import Reservations, committing
from headrace.core.rules.publishing import LOOKUP_WORK, ValidatedBatch
from headrace.core.state import State
from headrace.core.steps import Steps
from headrace.wire.ids import IdRun
from headrace.wire.options import PublishOptions


class PublishSize(msgspec.Struct):
    """All that a shard must know of some messages to say whether they fit."""

    sizes: list[int] = []
    dedup_ids: dict[int, str] = {}  # By the message's place in the batch.

    @classmethod
    def of(cls, validated: ValidatedBatch) -> "PublishSize":
        places = enumerate(validated.options)
        return cls(
            validated.sizes.tolist(), {at: each.dedup_id for at, each in places if each.dedup_id}
        )


class AdmissionResult(msgspec.Struct):
    """What a publish would do in one queue."""

    copy_to: tuple[str, ...]
    repeats: dict[int, IdRun]  # By place, the first ids of those whose dedup ids it has seen.
    generation: int
    dedup_window_ms: int


def precheck(
    state: State, names: list[str], size: PublishSize
) -> Steps[dict[str, AdmissionResult]]:
    results = {}
    for name in names:
        queue = queue_admin.queue_or_blank(state, name)
        repeats = {}
        for place, dedup_id in size.dedup_ids.items():
            if first := publishing.seen(state, name, dedup_id):
                repeats[place] = first
            yield LOOKUP_WORK
        copy_to, window_ms = queue.settings.copy_to, queue.settings.dedup_window_ms
        results[name] = AdmissionResult(copy_to, repeats, queue.generation, window_ms)
        yield LOOKUP_WORK
    return results


def admit(state: State, results: dict[str, AdmissionResult], size: PublishSize) -> Steps[None]:
    """Check that the messages which are not repeats fit in each of these queues."""
    count, size_bytes = len(size.sizes), sum(size.sizes)
    growth = {
        name: (count - len(repeats), size_bytes - sum(size.sizes[place] for place in repeats))
        for name, each in results.items()
        if len(repeats := each.repeats) < count
    }
    yield from publishing.reserve_room(state, growth, reserved := Reservations())
    publishing.check_total(state, reserved.total_growth)
    publishing.check_dedup_room(state, len(size.dedup_ids) * len(growth))


def store(
    state: State,
    names: list[str],
    bodies: Sequence[bytes],
    options: Sequence[PublishOptions],
    dedup_window_ms: int | None = None,
) -> Steps[dict[str, list[IdRun]]]:
    """Store in just these queues, past any cap. Each uses its own dedup window if given none."""
    validated = yield from publishing.validate(state.limits, bodies, options)
    ids = {}
    with committing:
        if not any(each.dedup_id for each in options):
            runs = yield from publishing.write_all(state, validated)
            for name in names:
                ids[name] = [IdRun(state.next_serial, state.boot_id, len(bodies))]
                yield from publishing.index_all(state, queue_admin.ensure_queue(state, name), runs)
            return ids
        for name in names:
            ids[name], fresh, serials = yield from publishing.split_duplicates(
                state, name, validated, Reservations()
            )
            if fresh:
                queue = queue_admin.ensure_queue(state, name)
                runs = yield from publishing.write_all(state, validated.only(fresh))
                yield from publishing.index_all(state, queue, runs)
                yield from publishing.remember(state, name, serials, dedup_window_ms)
    return ids


def with_repeats(fresh: list[IdRun], repeats: dict[int, IdRun]) -> list[IdRun]:
    """The ids of a whole batch, from those of the messages that were stored."""
    if not repeats:
        return fresh
    ids = [
        IdRun(serial + at, boot_id, 1) for serial, boot_id, count in fresh for at in range(count)
    ]
    stored = iter(ids)
    return [repeats.get(place) or next(stored) for place in range(len(ids) + len(repeats))]
