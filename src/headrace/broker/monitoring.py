"""The part of a session that tells an operator what is going on."""

from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any

from headrace.broker.caller import Caller
from headrace.broker.grants import Right
from headrace.broker.scheduler import TimeSlicer
from headrace.core.index.run import Run
from headrace.core.name_checks import with_dead_letters
from headrace.core.rules import dead_letters
from headrace.core.views import diagnosis, overview, queue_views
from headrace.core.views.overview import Order, Overview, OverviewBuilder
from headrace.errors import Damaged
from headrace.wire import views
from headrace.wire.cluster import Cluster
from headrace.wire.ids import IdRun

_QUEUES_PER_STEP = 250

_Groups = list[tuple[dead_letters.DeadLetterReason, list[IdRun]]]


class Monitoring(Caller):
    def vitals(self) -> views.Vitals:
        """Of the broker as a whole. They tell nothing of any one queue, so any key will do."""
        self.grants()
        broker, store = self._broker, self._engine.store
        journal_bytes = broker.compactor.disk_bytes()
        live_bytes = min(broker.compactor.live_bytes(), journal_bytes)
        return views.Vitals(
            connections=len(broker.sessions),
            max_connections=self.limits.max_connections,
            messages=self._engine.state.depth,
            max_messages=self.limits.max_messages,
            live_bytes=live_bytes,
            dead_bytes=journal_bytes - live_bytes,
            snapshot_bytes=store.snapshot_bytes,
            room_bytes=store.room_bytes(),
        )

    def cluster(self) -> Cluster:
        self.grants()
        return Cluster()

    def directions(self) -> dict[str, Any]:
        """What a client needs to go straight to the owner of a queue, if that could be another."""
        return {}

    def look_locally(self) -> None:
        """From now on, leave out what other brokers own."""

    def status(self, queue: str) -> views.Status:
        (grants := self.grants()).require(Right.LOOK, queue)
        return self._apply(diagnosis.status, queue, grants.allow(Right.CONSUME, queue))

    async def survey(
        self, order: Order, skip: int, limit: int, match: str = "", folded: bool = False
    ) -> Overview:
        """An overview of the queues that the caller may look at, and the rows of some of them."""
        tally = OverviewBuilder(
            partial(self.grants().allow, Right.LOOK), order, skip + limit, match, folded
        )
        scheduler, rows = self._engine.scheduler, []
        for names in _in_steps(list(self._engine.state.queues)):
            await scheduler.admit()
            self._apply(tally.count, names)
        ranks = {name: rank for rank, name in tally.leaders()[skip:]}
        for names in _in_steps(list(ranks)):
            await scheduler.admit()
            rows += self._apply(overview.rows, names)
        await self.synced()
        return Overview(tally.totals, tally.matching, rows, ranks)

    def dead_letter_groups(
        self, queue: str, cursor: int, limit: int
    ) -> Awaitable[tuple[_Groups, int]]:
        """A page of the ids of a queue's dead letters, by why they died. No body is read."""
        self.grants().require(Right.CONSUME, dead := with_dead_letters(queue)[1])
        runs, cursor = self._apply(queue_views.browse, dead, "ready", cursor, limit, to_read=False)
        return self._broker.loader.start(self._group(runs, cursor))

    async def _group(self, runs: list[Run], cursor: int) -> tuple[_Groups, int]:
        await self.synced()
        slicer = TimeSlicer(self._engine.clock)
        groups: dict[dead_letters.DeadLetterReason, list[IdRun]] = {}
        for run in runs:
            ids = IdRun(run.origin.serial, run.origin.boot_id, len(run))
            groups.setdefault(await self._reason_in(run.origin.note), []).append(ids)
            await slicer.pace()
        return list(groups.items()), cursor

    async def _reason_in(self, note: int) -> dead_letters.DeadLetterReason:
        if not note:  # It was published straight to the dead-letter queue.
            return dead_letters.DeadLetterReason("", "")
        try:
            return dead_letters.reason_in(await self._broker.loader.blocks.get(note))
        except Damaged as damage:
            return dead_letters.DeadLetterReason(damage.code, "")


def _in_steps(names: Sequence[str]) -> list[Sequence[str]]:
    return [names[at : at + _QUEUES_PER_STEP] for at in range(0, len(names), _QUEUES_PER_STEP)]
