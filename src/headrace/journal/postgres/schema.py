"""The tables of a cluster, and the version of what they hold.

A change to the tables needs a migration. `wire.feature_levels` explains the version.
"""

import secrets
from typing import NamedTuple

from headrace.journal.postgres.database import Database, Refused
from headrace.wire.feature_levels import NEWEST_STORED_VERSION
from headrace.wire.options import BASE_LEVEL

FENCED = "HR001"  # The SQLSTATE of `fence`.

_ALREADY_THERE = ("23505", "42P06", "42P07")

_CREATE = """
CREATE SCHEMA IF NOT EXISTS headrace;

CREATE TABLE headrace.cluster (
    id text PRIMARY KEY,
    version integer NOT NULL,
    shards integer NOT NULL,
    importing boolean NOT NULL
);

CREATE TABLE headrace.brokers (
    id text PRIMARY KEY,
    lease_until timestamptz NOT NULL,
    card jsonb NOT NULL
);

CREATE TABLE headrace.shards (
    number integer PRIMARY KEY,
    owner text REFERENCES headrace.brokers ON DELETE SET NULL,
    epoch bigint NOT NULL DEFAULT 0,
    snapshot jsonb
);

-- Every write to a shard's tables calls this. Its lock makes a takeover wait for a write that is
-- under way, so the next owner sees all that the last one will ever have committed.
CREATE FUNCTION headrace.fence(shard bigint, broker text, held bigint) RETURNS void AS $$
BEGIN
    PERFORM FROM headrace.shards WHERE number = shard AND owner = broker AND epoch = held FOR SHARE;
    IF NOT FOUND THEN
        RAISE 'epoch % of shard % is over', held, shard USING ERRCODE = '{fenced}';
    END IF;
END
$$ LANGUAGE plpgsql;

INSERT INTO headrace.cluster VALUES ('{id}', {version}, {shard_count}, {importing});
INSERT INTO headrace.shards (number) SELECT generate_series(0, {shard_count} - 1);
"""

# Each shard also has tables that come and go, since dropping one gives its space back at once.
# Bodies are stored uncompressed, so that a part of them can be read alone.
EXTENT = """
CREATE TABLE IF NOT EXISTS {table} (
    address bigint PRIMARY KEY,
    sequence bigint NOT NULL,
    blocks bytea NOT NULL,
    records bytea NOT NULL,
    checksum bigint NOT NULL
) WITH (toast_tuple_target = 8160);
ALTER TABLE {table} ALTER blocks SET STORAGE EXTERNAL, ALTER records SET STORAGE EXTERNAL
"""
SNAPSHOT = """
CREATE TABLE IF NOT EXISTS {table} (
    number integer PRIMARY KEY,
    count integer NOT NULL,
    parts bytea NOT NULL,
    checksum bigint NOT NULL
);
ALTER TABLE {table} ALTER parts SET STORAGE EXTERNAL
"""

# A broker can register only while it reads the cluster's version. The lock makes one that is
# joining at this moment come wholly before or wholly after. If it came before, it is removed here.
# That takes its shards and fences its writes, so it never reads what is stored next.
RAISE_VERSION = """
LOCK TABLE headrace.brokers IN EXCLUSIVE MODE;
UPDATE headrace.cluster SET version = {version} WHERE version < {version};
DELETE FROM headrace.brokers WHERE coalesce((card ->> 'level')::integer, 1) < {version}
"""


class ClusterRecord(NamedTuple):
    """What is settled when a cluster is made."""

    id: str
    shard_count: int
    importing: bool


async def find(database: Database) -> ClusterRecord | None:
    [(exists,)] = await database.attempt("SELECT to_regclass('headrace.cluster') IS NOT NULL")
    if not exists:
        return None
    [(version,)] = await database.attempt("SELECT version FROM headrace.cluster")
    if version > NEWEST_STORED_VERSION:
        raise Refused(
            f"the cluster at {database.location} has schema version {version}, and this Headrace "
            f"reads version {NEWEST_STORED_VERSION}; upgrade Headrace"
        )
    [row] = await database.attempt("SELECT id, shards, importing FROM headrace.cluster")
    return ClusterRecord(*row)


async def find_or_create(
    database: Database, shard_count: int, importing: bool = False
) -> ClusterRecord:
    """If several brokers start at once, one of them creates the cluster."""
    while (cluster_record := await find(database)) is None:
        fields = {"id": secrets.token_hex(8), "shard_count": shard_count, "importing": importing}
        try:
            await database.attempt(_CREATE.format(fenced=FENCED, version=BASE_LEVEL, **fields))
        except Refused as refusal:
            if refusal.sqlstate not in _ALREADY_THERE or await find(database) is None:
                raise
    return cluster_record


async def finish_import(database: Database, cluster_record: ClusterRecord) -> None:
    await database.run(
        "UPDATE headrace.cluster SET importing = false WHERE id = %s", [cluster_record.id]
    )


async def tables_like(database: Database, prefix: str) -> list[str]:
    """The qualified names of the tables that begin with this prefix, in order."""
    query = "SELECT tablename::text FROM pg_tables WHERE schemaname = 'headrace'"
    rows = await database.run(f"{query} AND starts_with(tablename, %s)", [prefix])
    return sorted(f"headrace.{name}" for (name,) in rows)


async def remove(database: Database) -> None:
    """Drops a table at a time, since one transaction can hold only so many locks."""
    for prefix in ("journal_", "snapshot_"):
        for table in await tables_like(database, prefix):
            await database.run(f"DROP TABLE IF EXISTS {table}")
    tables = "headrace.shards, headrace.brokers, headrace.cluster"
    await database.run(f"DROP TABLE IF EXISTS {tables}; DROP FUNCTION IF EXISTS headrace.fence")
