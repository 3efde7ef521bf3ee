"""The queue sink. Each row becomes a JSON message, unless its only column is `value`."""

from hashlib import blake2b

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import StructType

from headrace.client.blocking_client import Client
from headrace.pipeline.sql_expressions import row_as_json
from headrace.spark import staged_writes
from headrace.spark.claims import Progress


class QueueTarget:
    """Commits each batch under its number, which the broker remembers, so a repeat is dropped."""

    def __init__(self, client: Client, queue: str, key: str | None, owner: str) -> None:
        """`owner` tells this sink from every other, of any pipeline."""
        self._client = client
        self._queue = queue
        self._key = key
        self._name = "sink:" + blake2b(f"{owner}\0{queue}".encode(), digest_size=8).hexdigest()

    def check_access(self) -> None:
        self._client.stats(self._queue)

    def check_schema(self, schema: StructType) -> None:
        """A queue takes any rows."""

    def recover(self, held: bool) -> None:
        if held:
            staged_writes.abort(self._client, self._name)

    def stage(self, rows: DataFrame) -> staged_writes.StagedMessages:
        prefix = f"{self._name}:{staged_writes.new_prefix()}"
        return staged_writes.stage_all(
            as_messages(rows, self._key), self._client, prefix, self._queue
        )

    def discard(self, staged: staged_writes.StagedMessages) -> None:
        staged_writes.abort(self._client, staged.prefix)

    def commit(self, staged: staged_writes.StagedMessages, batch: Progress, again: bool) -> None:
        writer = f"{self._name}:{batch.epoch:016x}"
        staged_writes.commit(self._client, staged.prefix, staged.tokens, writer, batch.number)


def as_messages(rows: DataFrame, key: str | None) -> DataFrame:
    keys = [message_key(key).alias("key")] if key else []
    return rows.select(message_body(rows).alias("value"), *keys)


def message_body(rows: DataFrame) -> Column:
    if rows.dtypes in ([("value", "string")], [("value", "binary")]):
        return sql.coalesce(sql.col("value").cast("binary"), sql.lit(b""))
    return row_as_json(rows)


def message_key(expression: str) -> Column:
    return sql.expr(expression).cast("string")
