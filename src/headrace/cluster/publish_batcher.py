"""Single publishes from all of a member's connections, sent to their shards as batches.

A queue has one batch under way at a time, which keeps each sender's order through a failover.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.broker.api import to_client_error
from headrace.broker.durable import Refused
from headrace.broker.futures import try_set_result
from headrace.cluster import cross_shard_publish
from headrace.cluster.shard_client import ShardClient
from headrace.core.rules.publishing import PLAIN, validate
from headrace.core.settings import Limits
from headrace.core.steps import finish
from headrace.errors import HeadraceError, OutcomeUnknown, Unavailable
from headrace.wire.ids import format_ids
from headrace.wire.options import PublishOptions

_BATCH_BYTES = 4 * 2**20


@dataclass(slots=True)
class _PendingPublish:
    bodies: list[bytes]
    options: PublishOptions | None
    refused: Refused
    stored: asyncio.Future[str]


class ClusterPublishBatcher:
    def __init__(self, shard_client: ShardClient, limits: Limits) -> None:
        self._shard_client = shard_client
        self._limits = limits
        self._waiting: dict[str, deque[_PendingPublish]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def add(
        self, queue: str, bodies: list[bytes], options: PublishOptions | None, refused: Refused
    ) -> asyncio.Future[str]:
        """Done once each body is stored or refused, with the id of the last, if that was stored."""
        parcel = _PendingPublish(
            bodies, options, refused, asyncio.get_running_loop().create_future()
        )
        if queue not in self._waiting:
            self._waiting[queue] = deque()
            self._tasks.add(task := asyncio.create_task(self._send_all(queue)))
            task.add_done_callback(self._tasks.remove)
        self._waiting[queue].append(parcel)
        return parcel.stored

    async def _send_all(self, queue: str) -> None:
        waiting = self._waiting[queue]
        while waiting:
            parcels, size_bytes = [], 0
            while waiting and size_bytes < _BATCH_BYTES:
                parcels.append(waiting.popleft())
                size_bytes += sum(map(len, parcels[-1].bodies))
            if not await self._send(queue, parcels):
                outage = Unavailable("the queue has no broker now, and the message was not stored")
                while waiting:  # Or each batch would wait out the same outage in its turn.
                    _settle(parcel := waiting.popleft(), [outage] * len(parcel.bodies))
        del self._waiting[queue]

    async def _send(self, queue: str, parcels: list[_PendingPublish]) -> bool:
        """Returns False if the queue was out of reach."""
        bodies = [body for parcel in parcels for body in parcel.bodies]
        options: list[PublishOptions] = []
        if any(parcel.options for parcel in parcels):
            options = [each.options or PLAIN for each in parcels for _ in each.bodies]
        outcome = await self._try(queue, bodies, options)
        if isinstance(outcome, list):
            start = 0
            for parcel in parcels:
                try_set_result(parcel.stored, outcome[(start := start + len(parcel.bodies)) - 1])
            return True
        fates = await self._sort_out(queue, bodies, options, outcome)
        for parcel in reversed(parcels):
            _settle(parcel, fates[-len(parcel.bodies) :])
            del fates[-len(parcel.bodies) :]
        return not _is_outage(outcome)

    async def _sort_out(
        self, queue: str, bodies: list[bytes], options: list[PublishOptions], refusal: HeadraceError
    ) -> list[str | HeadraceError]:
        """A batch is all or nothing, but these were never one. Halving finds what still fits."""
        fates: list[str | HeadraceError] = [refusal] * len(bodies)
        if len(bodies) == 1 or _is_outage(refusal):
            return fates
        options = options or [PLAIN] * len(bodies)
        sizes: dict[int, int] = {}
        for place, (body, own) in enumerate(zip(bodies, options, strict=True)):
            try:
                await self._shard_client.scheduler.admit()
                [sizes[place]] = finish(validate(self._limits, [body], [own])).sizes
            except HeadraceError as flaw:
                fates[place] = flaw
        places, step = list(sizes), len(sizes)
        while some := places[:step]:
            outcome = await self._try(
                queue, [bodies[at] for at in some], [options[at] for at in some]
            )
            if isinstance(outcome, list):
                for place, id in zip(some, outcome, strict=True):
                    fates[place] = id
                del places[:step]
            elif len(some) > 1 and not _is_outage(outcome):
                step = len(some) // 2
            else:  # Where one has no room, none of its size or more has.
                least_bytes = 0 if _is_outage(outcome) else sizes[some[0]]
                for place in places:
                    fates[place] = outcome
                places = [place for place in places if sizes[place] < least_bytes]
                step = len(places)
        return fates

    async def _try(
        self, queue: str, bodies: Sequence[bytes], options: Sequence[PublishOptions]
    ) -> list[str] | HeadraceError:
        try:
            ids = await cross_shard_publish.publish(
                self._shard_client, self._limits, queue, bodies, options, None
            )
        except Exception as error:
            return to_client_error(error)
        return format_ids(ids)


def _settle(parcel: _PendingPublish, fates: Sequence[str | HeadraceError]) -> None:
    for index, fate in enumerate(fates):
        if isinstance(fate, HeadraceError):
            parcel.refused(index, fate)
    try_set_result(parcel.stored, fates[-1] if isinstance(fates[-1], str) else "")


def _is_outage(error: HeadraceError) -> bool:
    return isinstance(error, Unavailable | OutcomeUnknown)
