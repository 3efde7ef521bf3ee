"""The journal in PostgreSQL. Only a cluster imports this, so only a cluster needs psycopg.

`database` runs statements, each on a `connection` of its pool, and repeats them through an outage.
`store_url` reads where it is. `schema` has the tables, and the version of what they hold.

A broker that opens a shard begins a new epoch (`ownership`), and every write checks that epoch, so
a former owner can commit nothing.

`store` keeps a shard's journal as a table for each extent and a row for each frame. It uses
`snapshots` for the shard's snapshot, `read_ahead` to read bodies with few queries, and
`obsolete_tables` to give space back.

A statement that a running broker sends is a constant of its module. The simulated database of the
tests knows each one by that name.
"""

from importlib.util import find_spec

from headrace.errors import InvalidArgument

if find_spec("psycopg") is None:
    raise InvalidArgument("a store in PostgreSQL needs an extra: pip install 'headrace[cluster]'")
