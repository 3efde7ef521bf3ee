"""A shard's snapshot: a table of chunks, which the shard's row names once it is complete."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable

import msgspec
from zlib_ng.zlib_ng import crc32

from headrace.errors import Damaged
from headrace.journal.postgres import schema
from headrace.journal.postgres.ownership import ShardOwnership
from headrace.journal.snapshot_file import in_chunks
from headrace.journal.store import Extent, ReplayPoint
from headrace.wire import sections


class Snapshot(msgspec.Struct):
    """What a shard's row says of its snapshot. The field names belong to the storage format."""

    table: str = ""
    replay_point: ReplayPoint = msgspec.field(default_factory=ReplayPoint, name="mark")
    chunks: int = 0
    size_bytes: int = 0
    needed: list[int] = []  # The starts of extents.


async def find(ownership: ShardOwnership) -> Snapshot:
    query = "SELECT coalesce(snapshot, '{}')::text FROM headrace.shards WHERE number = %s"
    [(text,)] = await ownership.run(query, [ownership.shard])
    snapshot = msgspec.json.decode(text, type=Snapshot)
    if snapshot.table and snapshot.table not in await _tables(ownership):
        raise Damaged(f"the table {snapshot.table} is missing")
    return snapshot


async def read(ownership: ShardOwnership, snapshot: Snapshot) -> AsyncIterator[bytes]:
    query = f"SELECT count, parts, checksum FROM {snapshot.table} WHERE number = %s"
    for number in range(snapshot.chunks):
        [(count, data, checksum)] = await ownership.run(query, [number]) or [(0, b"", None)]
        if crc32(data, count) != checksum:
            raise Damaged(f"the table {snapshot.table} is damaged at row {number}")
        for part in sections.unpack(data, count):
            yield bytes(part)


async def write(
    ownership: ShardOwnership,
    replay_point: ReplayPoint,
    parts: AsyncIterable[bytes],
    needed: Iterable[Extent],
    premise: str,
) -> Snapshot:
    table = f"headrace.snapshot_{ownership.shard}_{ownership.epoch}_{replay_point.sequence}"
    snapshot = Snapshot(table, replay_point, needed=sorted(extent.start for extent in needed))
    await ownership.alter(schema.SNAPSHOT.format(table=table))
    fence = ownership.fence()
    insert = f"INSERT INTO {table} SELECT %s, %s, %b, %s FROM {fence} ON CONFLICT DO NOTHING"
    async for chunk in in_chunks(parts):
        data = sections.pack(chunk)
        await ownership.run(insert, [snapshot.chunks, len(chunk), data, crc32(data, len(chunk))])
        snapshot.chunks += 1
        snapshot.size_bytes += len(data)
    fence = ownership.fence(f"{premise} AND (SELECT count(*) FROM {table}) = {snapshot.chunks}")
    # A try that timed out can arrive late, and must not replace a newer snapshot.
    await ownership.run(
        f"UPDATE headrace.shards SET snapshot = %s::jsonb FROM {fence} WHERE number = %s "
        "AND coalesce((snapshot #>> '{mark,1}')::bigint, 0) <= %s",
        [msgspec.json.encode(snapshot).decode(), ownership.shard, replay_point.sequence],
    )
    for other in await _tables(ownership):
        if other != table:
            await ownership.alter(f"DROP TABLE IF EXISTS {other}", is_current(ownership, snapshot))
    return snapshot


def is_current(ownership: ShardOwnership, snapshot: Snapshot) -> str:
    """The premise, for `ShardOwnership.fence`, that the shard's row names this snapshot."""
    named = f"SELECT snapshot ->> 'table' FROM headrace.shards WHERE number = {ownership.shard}"
    return f"coalesce(({named}), '') = '{snapshot.table}'"


async def _tables(ownership: ShardOwnership) -> list[str]:
    return await schema.tables_like(ownership.database, f"snapshot_{ownership.shard}_")
