"""The tables of a cluster, and the version of what they hold.

A change to the tables needs a migration. `wire.feature_levels` explains the version.
"""

import secrets
from typing import NamedTuple

from headrace.journal.postgres.database import Database, Refused
from headrace.wire.feature_levels import NEWEST_STORED_VERSION
from headrace.wire.options import BASE_LEVEL

FENCED = "HR001"  # The SQLSTATE of `fence`.

_ALREADY_THERE = ("23505", "42710", "42P06", "42P07")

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

# It came after the first release, which ignores it. So it is added to a cluster of any version.
_ADD_EVICTIONS = """
CREATE TABLE headrace.evictions (
    id text,
    evicted_at timestamptz,
    address text NOT NULL,
    cause text NOT NULL,
    PRIMARY KEY (id, evicted_at)
)
"""

# Each shard also has tables that come and go, since dropping one gives its space back at once.
# Bodies are stored uncompressed, so that a part of them can be read alone. A repeat must not alter
# the table again, since by then a dump may have locked it.
CREATE_EXTENT = """
DO $$ BEGIN IF to_regclass('{table}') IS NULL THEN
    CREATE TABLE IF NOT EXISTS {table} (
        address bigint PRIMARY KEY,
        sequence bigint NOT NULL,
        blocks bytea NOT NULL,
        records bytea NOT NULL,
        checksum bigint NOT NULL
    ) WITH (toast_tuple_target = 8160);
    ALTER TABLE {table} ALTER blocks SET STORAGE EXTERNAL, ALTER records SET STORAGE EXTERNAL;
END IF; END $$
"""
CREATE_SNAPSHOT = """
DO $$ BEGIN IF to_regclass('{table}') IS NULL THEN
    CREATE TABLE IF NOT EXISTS {table} (
        number integer PRIMARY KEY,
        count integer NOT NULL,
        parts bytea NOT NULL,
        checksum bigint NOT NULL
    );
    ALTER TABLE {table} ALTER parts SET STORAGE EXTERNAL;
END IF; END $$
"""
HAS_TABLE = "SELECT to_regclass($1) IS NOT NULL"
MAY_CREATE = "SELECT has_schema_privilege('headrace', 'CREATE')"
LIST_TABLES = """
SELECT tablename::text FROM pg_tables WHERE schemaname = 'headrace' AND starts_with(tablename, $1)
"""
READ_VERSION = "SELECT version FROM headrace.cluster"
READ_CLUSTER = "SELECT id, shards, importing FROM headrace.cluster"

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
    if not await _has_table(database, "headrace.cluster"):
        return None
    [(version,)] = await database.attempt(READ_VERSION)
    if version > NEWEST_STORED_VERSION:
        raise Refused(
            f"the cluster at {database.location} has schema version {version}, and this Headrace "
            f"reads version {NEWEST_STORED_VERSION}; upgrade Headrace"
        )
    [row] = await database.attempt(READ_CLUSTER)
    return ClusterRecord(*row)


async def find_or_create(
    database: Database, shard_count: int, importing: bool = False
) -> ClusterRecord:
    """If several brokers start at once, one of them creates the cluster."""
    while (cluster_record := await find(database)) is None:
        fields = {"id": secrets.token_hex(8), "shard_count": shard_count, "importing": importing}
        create = _CREATE.format(fenced=FENCED, version=BASE_LEVEL, **fields)
        await _create(database, "headrace.cluster", create)
    if await database.attempt(MAY_CREATE) != [(True,)]:  # Or it would fail only once a table fills.
        raise Refused(
            f"this role may not create tables at {database.location}, as a broker must do now and "
            "then; run GRANT CREATE ON SCHEMA headrace TO the role"
        )
    await _create(database, "headrace.evictions", _ADD_EVICTIONS)
    return cluster_record


async def finish_import(database: Database, cluster_record: ClusterRecord) -> None:
    await database.run(
        "UPDATE headrace.cluster SET importing = false WHERE id = $1", [cluster_record.id]
    )


async def tables_like(database: Database, prefix: str) -> list[str]:
    """The qualified names of the tables that begin with this prefix, in order."""
    return sorted(f"headrace.{name}" for (name,) in await database.run(LIST_TABLES, [prefix]))


async def remove(database: Database) -> None:
    """Drops a table at a time, since one transaction can hold only so many locks."""
    for prefix in ("journal_", "snapshot_"):
        for table in await tables_like(database, prefix):
            await database.run(f"DROP TABLE IF EXISTS {table}")
    tables = "headrace.shards, headrace.brokers, headrace.evictions, headrace.cluster"
    await database.run(f"DROP TABLE IF EXISTS {tables}; DROP FUNCTION IF EXISTS headrace.fence")


async def _has_table(database: Database, table: str) -> bool:
    return await database.attempt(HAS_TABLE, [table]) == [(True,)]


async def _create(database: Database, table: str, statements: str) -> None:
    """Unless the table is there, or another broker is making it at this moment."""
    try:
        if not await _has_table(database, table):
            await database.attempt(statements)
    except Refused as refusal:
        if refusal.sqlstate not in _ALREADY_THERE or not await _has_table(database, table):
            raise
