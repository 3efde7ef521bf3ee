"""A shard's snapshot: a table of chunks, which the shard's row names once it is complete."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable

import msgspec
from zlib_ng.zlib_ng import crc32

from headrace.errors import Damaged
from headrace.journal.postgres import schema
from headrace.journal.postgres.tenure import Tenure
from headrace.journal.snapshot_file import in_chunks
from headrace.journal.store import Extent, Mark
from headrace.wire import sections


class Snapshot(msgspec.Struct):
    """As the shard's row has it. This is the storage format."""

    table: str = ""
    mark: Mark = msgspec.field(default_factory=Mark)
    chunks: int = 0
    size_bytes: int = 0
    needed: list[int] = []  # The starts of extents.


async def find(tenure: Tenure) -> Snapshot:
    query = "SELECT coalesce(snapshot, '{}')::text FROM headrace.shards WHERE number = %s"
    [(text,)] = await tenure.run(query, [tenure.shard])
    snapshot = msgspec.json.decode(text, type=Snapshot)
    if snapshot.table and snapshot.table not in await _tables(tenure):
        raise Damaged(f"the table {snapshot.table} is missing")
    return snapshot


async def read(tenure: Tenure, snapshot: Snapshot) -> AsyncIterator[bytes]:
    query = f"SELECT count, parts, checksum FROM {snapshot.table} WHERE number = %s"
    for number in range(snapshot.chunks):
        [(count, data, checksum)] = await tenure.run(query, [number]) or [(0, b"", None)]
        if crc32(data, count) != checksum:
            raise Damaged(f"the table {snapshot.table} is damaged at row {number}")
        for part in sections.unpack(data, count):
            yield bytes(part)


async def write(
    tenure: Tenure, mark: Mark, parts: AsyncIterable[bytes], needed: Iterable[Extent], premise: str
) -> Snapshot:
    table = f"headrace.snapshot_{tenure.shard}_{tenure.epoch}_{mark.sequence}"
    snapshot = Snapshot(table, mark, needed=sorted(extent.start for extent in needed))
    await tenure.alter(schema.SNAPSHOT.format(table=table))
    fence = tenure.fence()
    insert = f"INSERT INTO {table} SELECT %s, %s, %b, %s FROM {fence} ON CONFLICT DO NOTHING"
    async for chunk in in_chunks(parts):
        data = sections.pack(chunk)
        await tenure.run(insert, [snapshot.chunks, len(chunk), data, crc32(data, len(chunk))])
        snapshot.chunks += 1
        snapshot.size_bytes += len(data)
    fence = tenure.fence(f"{premise} AND (SELECT count(*) FROM {table}) = {snapshot.chunks}")
    # A try that timed out can arrive late, and must not replace a newer snapshot.
    await tenure.run(
        f"UPDATE headrace.shards SET snapshot = %s::jsonb FROM {fence} WHERE number = %s "
        "AND coalesce((snapshot #>> '{mark,1}')::bigint, 0) <= %s",
        [msgspec.json.encode(snapshot).decode(), tenure.shard, mark.sequence],
    )
    for other in await _tables(tenure):
        if other != table:
            await tenure.alter(f"DROP TABLE IF EXISTS {other}", is_current(tenure, snapshot))
    return snapshot


def is_current(tenure: Tenure, snapshot: Snapshot) -> str:
    """As a premise."""
    named = f"SELECT snapshot ->> 'table' FROM headrace.shards WHERE number = {tenure.shard}"
    return f"coalesce(({named}), '') = '{snapshot.table}'"


async def _tables(tenure: Tenure) -> list[str]:
    return await schema.tables_like(tenure.database, f"snapshot_{tenure.shard}_")
