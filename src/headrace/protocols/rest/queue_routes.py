"""Routes that look at queues and administer them."""

import msgspec

from headrace.core.index.keyed_heap import NEVER
from headrace.core.name_checks import with_dead_letters
from headrace.protocols.http.exchange import Exchange
from headrace.protocols.rest import shapes
from headrace.protocols.rest.operation import Operations

operation = Operations()

_REMOVABLE = ("ttl", "max_depth", "max_bytes")


@operation("GET", "/queues")
async def queues(exchange: Exchange, query: shapes.ListOptions) -> shapes.Queues:
    """List queues by name, with their stats."""
    page = [
        shapes.from_view(shapes.Stats, each)
        for each in await exchange.durable(exchange.session.queues(query.after, query.limit))
    ]
    return shapes.Queues(page, page[-1].name if len(page) == query.limit else None)


@operation("GET", "/queues/{queue}")
async def stats(exchange: Exchange, queue: str) -> shapes.Stats:
    """Count a queue's messages."""
    return shapes.from_view(shapes.Stats, await exchange.durable(exchange.session.stats(queue)))


@operation("DELETE", "/queues/{queue}")
async def delete(exchange: Exchange, queue: str) -> shapes.Affected:
    """Purge a queue and forget its settings. Its dead-letter queue stays."""
    return shapes.Affected(await exchange.durable(exchange.session.delete(queue)))


@operation("GET", "/queues/{queue}/consumers")
async def consumers(exchange: Exchange, queue: str) -> shapes.Consumers:
    """List a queue's subscribers."""
    found = await exchange.durable(exchange.session.consumers(queue))
    return shapes.Consumers([shapes.from_view(shapes.Consumer, each) for each in found])


@operation("GET", "/queues/{queue}/settings")
async def settings(exchange: Exchange, queue: str) -> shapes.Settings:
    """Show a queue's settings."""
    return shapes.from_view(
        shapes.Settings, await exchange.durable(exchange.session.settings(queue))
    )


@operation("PATCH", "/queues/{queue}/settings")
async def configure(exchange: Exchange, queue: str, body: shapes.SettingChanges) -> shapes.Settings:
    """Change the settings that are named, and leave the others."""
    changes: list[tuple[str, str]] = []
    for name, value in msgspec.to_builtins(body).items():
        if name == "copy_to":
            changes += [(name, target) for target in value or [""]]
        elif value is None:
            changes.append((name, "none" if name in _REMOVABLE else "default"))
        else:
            changes.append((name, shapes.spell(value)))
    await exchange.durable(exchange.session.configure(queue, changes))
    return await settings(exchange, queue)


@operation("PUT", "/queues/{queue}/bindings/{pattern}")
async def bind(exchange: Exchange, queue: str, pattern: str) -> None:
    """Copy matching topic messages to a queue. `*` is one word, and `#` (`%23`) any number."""
    await exchange.durable(exchange.session.bind(queue, pattern))


@operation("DELETE", "/queues/{queue}/bindings/{pattern}")
async def unbind(exchange: Exchange, queue: str, pattern: str) -> shapes.Unbound:
    """Remove a binding."""
    return shapes.Unbound(await exchange.durable(exchange.session.unbind(queue, pattern)))


@operation("POST", "/queues/{queue}/pause")
async def pause(exchange: Exchange, queue: str) -> None:
    """Stop deliveries and claims. Publishing goes on."""
    await exchange.durable(exchange.session.set_paused(queue, True))


@operation("POST", "/queues/{queue}/resume")
async def resume(exchange: Exchange, queue: str) -> None:
    """Deliver again."""
    await exchange.durable(exchange.session.set_paused(queue, False))


@operation("POST", "/queues/{queue}/purge")
async def purge(exchange: Exchange, queue: str) -> shapes.Affected:
    """Drop every message that Spark has not claimed."""
    return shapes.Affected(await exchange.durable(exchange.session.purge(queue)))


@operation("POST", "/queues/{queue}/redrive")
async def redrive(exchange: Exchange, queue: str, body: shapes.Redrive) -> shapes.Affected:
    """Move dead letters back to their queue. Any that die again meanwhile are not moved twice."""
    session, limit = exchange.session, body.limit or NEVER
    if body.ids is not None:
        ids = body.ids[:limit]
        return shapes.Affected(await session.durable(session.redrive(queue, len(ids), ids, NEVER)))
    dead = await session.durable(session.stats(with_dead_letters(queue)[1]))
    moved, before = 0, dead["next_position"]
    while moved < limit:
        if not (step := await session.durable(session.redrive(queue, limit - moved, [], before))):
            break
        moved += step
    return shapes.Affected(moved)


@operation("POST", "/compact")
async def compact(exchange: Exchange) -> shapes.Compaction:
    """Free now the disk space of messages that are gone."""
    return shapes.Compaction(**await exchange.session.compact())


@operation("GET", "/readers")
async def readers(exchange: Exchange, query: shapes.ReaderFilter) -> shapes.Readers:
    """List the Spark queries and pipelines that have read a queue, or any queue."""
    found = [
        each | {"epoch": str(each["epoch"]), "seen_at": shapes.instant(each.pop("seen_at_ms"))}
        for each in await exchange.durable(exchange.session.readers(query.queue))
    ]
    return shapes.Readers(msgspec.convert(found, list[shapes.Reader]))


@operation("DELETE", "/queues/{queue}/readers/{reader}")
async def release_reader(
    exchange: Exchange, queue: str, reader: str, query: shapes.ReaderFate
) -> shapes.Affected:
    """Forget a reader that has stopped. The count is that of its open claim."""
    return shapes.Affected(
        await exchange.durable(exchange.session.release_reader(queue, reader, query.requeue))
    )
