"""Publishing to queues on several shards: those that a queue copies to, or that a topic reaches.

Every shard is asked first. Then the copies are stored, and last the queues that were published to.
Each step is named after the request, so a retry completes whatever is missing and repeats nothing.
"""

from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b

from headrace.cluster import peer_api
from headrace.cluster.request_ids import partly_done
from headrace.cluster.shard_client import ShardClient, gather_all
from headrace.core.rules.idempotency import RequestId, part_of
from headrace.core.rules.publishing import CrossShardPublish, ValidatedBatch, validate
from headrace.core.settings import Limits
from headrace.core.sharding.fan_out_publish import AdmissionResult, PublishSize
from headrace.core.steps import sort
from headrace.errors import Unroutable
from headrace.wire.ids import IdRun
from headrace.wire.options import PublishOptions

Admissions = dict[str, AdmissionResult]


async def publish(
    shard_client: ShardClient,
    limits: Limits,
    queue: str,
    bodies: Sequence[bytes],
    options: Sequence[PublishOptions],
    request: RequestId | None,
) -> list[IdRun]:
    with shard_client.naming(request) as request:
        try:
            return await shard_client.call(peer_api.Publish(queue, bodies, options, request))
        except CrossShardPublish:
            batch = await shard_client.scheduler.complete(validate(limits, bodies, options))
        sources = await shard_client.call_on(
            shard_client.shard_of(queue), peer_api.Precheck([queue], PublishSize.of(batch), request)
        )
        repeats = sources[queue].repeats
        if repeats:
            batch = batch.only([place for place in range(len(bodies)) if place not in repeats])
        copies = await _Copies.admitted(
            shard_client, sources, [queue] if batch.bodies else [], batch, request
        )
        with partly_done():
            await copies.store(shard_client)
            fresh = batch.bodies, batch.options
            return await shard_client.call(peer_api.StoreSource(queue, *fresh, repeats, request))


async def publish_topic(
    shard_client: ShardClient, routing_key: str, batch: ValidatedBatch, request: RequestId | None
) -> dict[str, IdRun]:
    with shard_client.naming(request) as request:
        size = PublishSize.of(batch)
        sources = _merged(
            await gather_all(
                shard_client.call_on(shard, peer_api.PrecheckTopic(routing_key, size, request))
                for shard in shard_client.shards
            )
        )
        if not sources:
            raise Unroutable(f"no queue is bound to the routing key {routing_key!r}")
        ids = {name: each.repeats[0] for name, each in sources.items() if each.repeats}
        fresh = [name for name in sources if name not in ids]
        copies = await _Copies.admitted(shard_client, sources, fresh, batch, request)
        homes = await shard_client.by_shard(fresh)
        with partly_done():
            await copies.store(shard_client)
            [body], [options] = batch.bodies, batch.options
            for stored in await gather_all(
                shard_client.call_on(shard, peer_api.StoreBound(names, body, options, request))
                for shard, names in homes.items()
            ):
                ids |= stored
        return {name: ids[name] for name in await shard_client.scheduler.complete(sort(list(ids)))}


async def trace_copies(
    shard_client: ShardClient,
    names: Sequence[str],
    precheck: Callable[[int, list[str]], Awaitable[Admissions]],
    known: Container[str] = (),
) -> list[str]:
    """These queues and all that they copy to, directly or not, apart from those already known."""
    found: Admissions = {}
    while unseen := [
        name for name in dict.fromkeys(names) if name not in found and name not in known
    ]:
        homes = await shard_client.by_shard(unseen)
        level = _merged(await gather_all(precheck(*each) for each in homes.items()))
        found |= level
        names = [name for each in level.values() for name in each.copy_to]
    return list(found)


@dataclass(slots=True)
class _Copies:
    """The queues that get copies of one publish, once every shard has admitted them."""

    names: list[str]
    batch: ValidatedBatch
    dedup_window_ms: int
    request: RequestId

    @classmethod
    async def admitted(
        cls,
        shard_client: ShardClient,
        sources: Admissions,
        fresh: list[str],
        batch: ValidatedBatch,
        request: RequestId,
    ) -> "_Copies":
        batch, request = _with_own_dedup_ids(batch, sources), part_of(request, b"copy")
        size = PublishSize.of(batch)

        def precheck(shard: int, names: list[str]) -> Awaitable[Admissions]:
            return shard_client.call_on(shard, peer_api.Precheck(names, size, request))

        direct = [name for source in fresh for name in sources[source].copy_to]
        names = await trace_copies(shard_client, direct, precheck, known=sources)
        # A copy that remembered for longer than a source would miss a message that it takes.
        return cls(names, batch, min(each.dedup_window_ms for each in sources.values()), request)

    async def store(self, shard_client: ShardClient) -> None:
        content = self.batch.bodies, self.batch.options, self.dedup_window_ms
        await gather_all(
            shard_client.call_on(shard, peer_api.StoreCopies(names, *content, self.request))
            for shard, names in (await shard_client.by_shard(self.names)).items()
        )


def _with_own_dedup_ids(batch: ValidatedBatch, sources: Admissions) -> ValidatedBatch:
    """Scope the ids, so that a caller's retry repeats no copy and they clash with no others."""
    if not any(each.dedup_id for each in batch.options):
        return batch
    origin = repr(sorted((name, each.generation) for name, each in sources.items()))
    scope = blake2b(origin.encode(), digest_size=16).hexdigest()
    options = [
        replace(each, dedup_id=scope + each.dedup_id) if each.dedup_id else each
        for each in batch.options
    ]
    return replace(batch, options=options)


def _merged(parts: list[Admissions]) -> Admissions:
    return {name: result for part in parts for name, result in part.items()}
