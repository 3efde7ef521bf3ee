"""Single publishes from all connections, gathered so that they are stored as batches."""

from collections.abc import Sequence

import msgspec

from headrace.broker.durable import Refused
from headrace.core.rules import publishing
from headrace.core.rules.publishing import PLAIN
from headrace.core.state import State
from headrace.core.steps import RECORD_WORK, Steps
from headrace.errors import HeadraceError, LimitReached, QueueFull
from headrace.wire.options import PublishOptions

_MAX_WORK = 30_000  # Of a flush, which cannot pause.


class PendingPublish(msgspec.Struct):
    """Bodies from one sender. None has a dedup id, so stored together their ids are one run."""

    bodies: list[bytes]
    refused: Refused
    options: PublishOptions | None = None
    serial: int = 0  # Of its last body, once stored.


class PublishBatcher:
    """Holds publishes until the next rule or seal, and then stores one batch for each queue."""

    def __init__(self, state: State) -> None:
        self.size_bytes = 0
        self.work_added = 0  # An estimate, of all publishes so far.
        self._work_taken = 0
        self._state = state
        self._waiting: dict[str, list[PendingPublish]] = {}
        self._fan_out: dict[str, int] = {}  # Of the waiting queues that copy to others.

    @property
    def is_full(self) -> bool:
        """Whether it holds too much work for a flush, and so must be taken in steps."""
        return self.work_added - self._work_taken > _MAX_WORK

    def add(self, queue: str, pending: PendingPublish) -> None:
        work = len(pending.bodies) // 16
        if (publishes := self._waiting.get(queue)) is None:
            self._waiting[queue] = [pending]
            if (known := self._state.queues.get(queue)) and known.settings.copy_to:
                self._fan_out[queue] = self._count_fan_out(queue)
            work += RECORD_WORK
        else:
            publishes.append(pending)
            work += RECORD_WORK if pending.options else 0
        self.work_added += work * self._fan_out.get(queue, 1)
        self.size_bytes += sum(map(len, pending.bodies))

    def flush(self) -> None:
        if self._waiting:
            for _ in self.take():
                pass

    def take(self) -> Steps[None]:
        """Empty it now. The steps store what it held."""
        waiting, self._waiting, self._fan_out = self._waiting, {}, {}
        self.size_bytes, self._work_taken = 0, self.work_added
        return self._store(waiting)

    def _count_fan_out(self, queue: str) -> int:
        """It stops counting once there are enough to fill the publish batcher."""
        reached, unvisited = {queue}, [queue]
        while unvisited and len(reached) <= (enough := _MAX_WORK // RECORD_WORK):
            if known := self._state.queues.get(unvisited.pop()):
                unvisited += (fresh := set(known.settings.copy_to[:enough]) - reached)
                reached |= fresh
        return len(reached)

    def _store(self, waiting: dict[str, list[PendingPublish]]) -> Steps[None]:
        for queue, publishes in waiting.items():
            bodies: list[bytes] = []
            for pending in publishes:
                bodies += pending.bodies
            options: Sequence[PublishOptions] = ()
            if any(pending.options for pending in publishes):
                options = [each.options or PLAIN for each in publishes for _ in each.bodies]
            try:
                [(serial, _, _)] = yield from publishing.publish(
                    self._state, queue, bodies, options
                )
            except HeadraceError:
                yield from self._store_what_fits(queue, publishes)
                continue
            for pending in publishes:
                serial += len(pending.bodies)
                pending.serial = serial - 1

    def _store_what_fits(self, queue: str, publishes: list[PendingPublish]) -> Steps[None]:
        """The batch was refused, but each body deserves its own answer. Halving finds what fits."""
        no_room: HeadraceError | None = None
        least_refused_bytes = 0  # Where one has no room, none of its size or more has.
        for pending in publishes:
            start, count = 0, 1
            while bodies := pending.bodies[start : start + count]:
                if no_room and least_refused_bytes <= len(bodies[0]) <= self._state.limits.max_body:
                    pending.refused(start, no_room)
                    start, count = start + 1, 1
                    yield 2
                    continue
                options = [pending.options] * len(bodies) if pending.options else []
                try:
                    [run] = yield from publishing.publish(self._state, queue, bodies, options)
                except HeadraceError as error:
                    if len(bodies) == 1:
                        pending.refused(start, error)
                        start += 1
                        if isinstance(error, QueueFull | LimitReached) and not options:
                            no_room, least_refused_bytes = error, len(bodies[0])
                    count = max(1, len(bodies) // 2)
                    yield RECORD_WORK
                else:
                    pending.serial = run.serial + run.length - 1
                    start, count = start + len(bodies), 2 * count
