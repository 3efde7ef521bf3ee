import json

import duckdb
import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder
from pyarrow import parquet


def numbered(start, stop, **fields):
    return [json.dumps({"n": n, **fields}) for n in range(start, stop)]


def in_parquet(folder, column="n"):
    """The column's values, sorted, once two plain readers have agreed on them."""
    values = sorted(parquet.read_table(folder)[column].to_pylist())
    found = duckdb.execute(f"SELECT {column} FROM read_parquet(?)", [f"{folder}/**/*.parquet"])
    assert sorted(value for (value,) in found.fetchall()) == values
    return values


def in_delta(folder, column="n"):
    return sorted(delta_table(folder)[column].to_pylist())


def delta_table(folder):
    """By SQL, since `to_pyarrow_table` cannot read every table in every version."""
    query = QueryBuilder().register("rows", DeltaTable(folder))
    return pa.table(query.execute("SELECT * FROM rows").read_all())


def browse_all(client, queue):
    page = client.browse(queue, limit=10_000)
    messages = page.messages
    while page.cursor:
        page = client.browse(queue, limit=10_000, cursor=page.cursor)
        messages += page.messages
    return messages


def in_queue(client, queue, field="n"):
    return sorted(message.json()[field] for message in browse_all(client, queue))


def dead_letters(client, queue):
    return {
        each.body: each.headers["headrace-reason"] for each in browse_all(client, queue + ".dlq")
    }
