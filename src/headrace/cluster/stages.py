"""Staged writes across shards. `core.register` has the rules; this carries them out."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

from headrace.broker.soon import Soon
from headrace.cluster import scatter
from headrace.cluster.envoy import Envoy, together
from headrace.cluster.keeper import Keeper
from headrace.cluster.producers import partly_done
from headrace.cluster.shard import Shard
from headrace.cluster.shard_session import ShardSession
from headrace.core import register, staging
from headrace.core.outcomes import Request
from headrace.core.publishing import Draft
from headrace.core.register import Whereabouts
from headrace.core.retries import part_of
from headrace.errors import Unavailable

ORPHANED_MS = 60_000

_REGISTER = register.SHARD


async def stage(
    envoy: Envoy, token: str, queue: str, draft: Draft, request: Request | None
) -> None:
    """Copies are staged too, so that each shard can later publish its part alone."""
    count = len(draft.bodies)
    with envoy.naming(request) as named:

        def look(shard: int, names: list[str]) -> Awaitable[scatter.Prospects]:
            return envoy.call(shard, ShardSession.look_ahead_of_stage, names, count, named)

        parts = await envoy.by_shard(await scatter.trace(envoy, [queue], look))
        listing = token, queue, list(parts), count
        await envoy.call(_REGISTER, ShardSession.enlist, *listing, part_of(named, b"list"))
        content = draft.bodies, draft.options
        with partly_done():
            await together(
                envoy.call(shard, ShardSession.stage_part, token, names, *content, named)
                for shard, names in parts.items()
            )


async def commit(
    envoy: Envoy, tokens: list[str], writer: str, number: int, request: Request | None
) -> int | None:
    with envoy.naming(request) as request:
        offer = tokens, writer, number, request
        parts, is_new = await envoy.call(_REGISTER, ShardSession.look_up_commit, *offer)
        if is_new:
            await _on_each_shard(envoy, ShardSession.admit_parts, parts)
        count = await envoy.call(_REGISTER, ShardSession.decide, *offer)
        with partly_done():
            if count is None:
                await _on_each_shard(envoy, ShardSession.drop_parts, parts)
            await _publish_decided(envoy)
        return count


async def abort(envoy: Envoy, prefix: str) -> int:
    parts = await envoy.call(_REGISTER, ShardSession.abort_listed, prefix)
    await _on_each_shard(envoy, ShardSession.drop_parts, parts)
    return len(parts)


async def tidy(envoy: Envoy, keeper: Keeper) -> NoReturn:
    """Finish the commits and aborts of callers that went away."""
    while True:
        await asyncio.sleep(keeper.lease_seconds)
        for shard in filter(None, map(keeper.serving, envoy.shards)):
            with suppress(Unavailable):
                if register.decided(shard.broker.engine.state):
                    await _publish_decided(envoy)
                await _drop_orphans(envoy, shard)


async def _publish_decided(envoy: Envoy) -> None:
    """Those of other callers too, since an earlier batch of the same writer may be among them."""
    if parts := await envoy.call(_REGISTER, ShardSession.decided):
        await _on_each_shard(envoy, ShardSession.publish_parts, parts)
        await envoy.call(_REGISTER, ShardSession.unlist, list(parts))


async def _drop_orphans(envoy: Envoy, shard: Shard) -> None:
    engine = shard.broker.engine
    if idle := staging.idle_for(engine.state, ORPHANED_MS):
        unlisted = await envoy.call(_REGISTER, ShardSession.unlisted, idle)
        still_idle = set(staging.idle_for(engine.state, ORPHANED_MS))
        if shard.is_serving:
            engine.apply(staging.close, [token for token in unlisted if token in still_idle])


async def _on_each_shard(
    envoy: Envoy, step: Callable[[ShardSession, list[str]], Soon[None]], parts: Whereabouts
) -> None:
    by_shard: dict[int, list[str]] = {}
    for token, shards in parts.items():
        for shard in shards:
            by_shard.setdefault(shard, []).append(token)
    await together(envoy.call(shard, step, tokens) for shard, tokens in by_shard.items())
