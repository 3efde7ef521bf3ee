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
    def __init__(self, state: State) -> None:
        self.size_bytes = 0
        self.work_added = 0  # An estimate, for all parcels so far.
        self._work_taken = 0
        self._state = state
        self._waiting: dict[str, list[PendingPublish]] = {}
        self._reach: dict[str, int] = {}  # Of the waiting queues that copy to others.

    @property
    def is_full(self) -> bool:
        """It holds too much work for a flush, and must be taken in steps."""
        return self.work_added - self._work_taken > _MAX_WORK

    def add(self, queue: str, parcel: PendingPublish) -> None:
        work = len(parcel.bodies) // 16
        if (parcels := self._waiting.get(queue)) is None:
            self._waiting[queue] = [parcel]
            if (known := self._state.queues.get(queue)) and known.settings.copy_to:
                self._reach[queue] = self._count_reached(queue)
            work += RECORD_WORK
        else:
            parcels.append(parcel)
            work += RECORD_WORK if parcel.options else 0
        self.work_added += work * self._reach.get(queue, 1)
        self.size_bytes += sum(map(len, parcel.bodies))

    def flush(self) -> None:
        if self._waiting:
            for _ in self.take():
                pass

    def take(self) -> Steps[None]:
        """Empty it now. The steps store what it held."""
        waiting, self._waiting, self._reach = self._waiting, {}, {}
        self.size_bytes, self._work_taken = 0, self.work_added
        return self._store(waiting)

    def _count_reached(self, queue: str) -> int:
        """It stops counting once there are enough to fill the publish batcher."""
        reached, unvisited = {queue}, [queue]
        while unvisited and len(reached) <= (enough := _MAX_WORK // RECORD_WORK):
            if known := self._state.queues.get(unvisited.pop()):
                unvisited += (fresh := set(known.settings.copy_to[:enough]) - reached)
                reached |= fresh
        return len(reached)

    def _store(self, waiting: dict[str, list[PendingPublish]]) -> Steps[None]:
        for queue, parcels in waiting.items():
            bodies: list[bytes] = []
            for parcel in parcels:
                bodies += parcel.bodies
            options: Sequence[PublishOptions] = ()
            if any(parcel.options for parcel in parcels):
                options = [each.options or PLAIN for each in parcels for _ in each.bodies]
            try:
                [(serial, _, _)] = yield from publishing.publish(
                    self._state, queue, bodies, options
                )
            except HeadraceError:
                yield from self._sort_out(queue, parcels)
                continue
            for parcel in parcels:
                serial += len(parcel.bodies)
                parcel.serial = serial - 1

    def _sort_out(self, queue: str, parcels: list[PendingPublish]) -> Steps[None]:
        """A batch is all or nothing, but these were never one. Halving finds what still fits."""
        no_room: HeadraceError | None = None
        least_refused_bytes = 0  # Where one has no room, none of its size or more has.
        for parcel in parcels:
            start, count = 0, 1
            while bodies := parcel.bodies[start : start + count]:
                if no_room and least_refused_bytes <= len(bodies[0]) <= self._state.limits.max_body:
                    parcel.refused(start, no_room)
                    start, count = start + 1, 1
                    yield 2
                    continue
                options = [parcel.options] * len(bodies) if parcel.options else []
                try:
                    [run] = yield from publishing.publish(self._state, queue, bodies, options)
                except HeadraceError as error:
                    if len(bodies) == 1:
                        parcel.refused(start, error)
                        start += 1
                        if isinstance(error, QueueFull | LimitReached) and not options:
                            no_room, least_refused_bytes = error, len(bodies[0])
                    count = max(1, len(bodies) // 2)
                    yield RECORD_WORK
                else:
                    parcel.serial = run.serial + run.length - 1
                    start, count = start + len(bodies), 2 * count
