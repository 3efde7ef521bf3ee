"""The data source's writers. A batch is written all or nothing, and a stream exactly once."""

from dataclasses import dataclass
from typing import Any

from pyspark import TaskContext
from pyspark.sql import types
from pyspark.sql.datasource import (
    DataSourceArrowWriter,
    DataSourceStreamArrowWriter,
    WriterCommitMessage,
)

from headrace.client.blocking_client import connect
from headrace.errors import InvalidArgument
from headrace.spark import staged_writes
from headrace.spark.arrow import Batches
from headrace.spark.code_shipping import Shipped
from headrace.spark.options import Options
from headrace.spark.slices import waiting_client

_TEXT = (types.StringType, types.BinaryType)
_COLUMNS: dict[str, tuple[Any, str]] = {
    "value": (_TEXT, "string or binary"),
    "key": (_TEXT, "string or binary"),
    "queue": (types.StringType, "string"),
    "headers": (types.MapType, "map<string,string>"),
    "priority": (types.IntegralType, "an integer"),
    "delay": ((types.NumericType, types.DayTimeIntervalType), "seconds or an interval"),
}


@dataclass
class _TaskResult(WriterCommitMessage):
    """What a task tells the driver: the token that it staged under, if it had any rows."""

    prefix: str
    token: str | None
    writer: str = ""


class _Writer(Shipped):
    """What both writers share: checking the columns, committing and aborting."""

    def __init__(self, options: Options, schema: types.StructType, overwrite: bool) -> None:
        self.url = options.url
        self.queue = options.text("queue")
        if overwrite:
            raise InvalidArgument('a queue can only be added to; use the mode "append"')
        columns = {field.name.lower(): field.dataType for field in schema}
        if "value" not in columns:
            raise InvalidArgument(
                "the rows need a column named value, such as to_json(struct(*)) AS value"
            )
        if self.queue is None and "queue" not in columns:
            raise InvalidArgument('name the queue with .option("queue", ...) or a column queue')
        for name, (wanted, spelled) in _COLUMNS.items():
            if name in columns and not isinstance(columns[name], (wanted, types.NullType)):
                found = columns[name].simpleString()
                raise InvalidArgument(f"the column {name} must be {spelled}, not {found}")

    def _commit(self, messages: list[Any], number: int) -> None:
        if messages:
            tokens = [message.token for message in messages if message.token]
            with waiting_client(self.url) as client:
                staged_writes.commit(client, messages[0].prefix, tokens, messages[0].writer, number)

    def _abort(self, prefix: str) -> None:
        with connect(self.url) as client:
            staged_writes.abort(client, prefix)


class BatchWriter(_Writer, DataSourceArrowWriter):
    """Publishes a DataFrame's rows together, once every task has staged its own."""

    def __init__(self, options: Options, schema: types.StructType, overwrite: bool) -> None:
        super().__init__(options, schema, overwrite)
        self.prefix = staged_writes.new_prefix()
        connect(self.url).close()  # Tasks would wait patiently for a broker that was never there.

    def write(self, iterator: Batches) -> WriterCommitMessage:
        token = staged_writes.stage(self.url, self.prefix, self.queue, iterator)
        return _TaskResult(self.prefix, token)

    def commit(self, messages: list[WriterCommitMessage | None]) -> None:
        self._commit(messages, 0)

    def abort(self, messages: list[WriterCommitMessage | None]) -> None:
        self._abort(self.prefix)


class StreamWriter(_Writer, DataSourceStreamArrowWriter):
    """Publishes each micro-batch once, since the broker remembers each query's last batch."""

    def write(self, iterator: Batches) -> WriterCommitMessage:
        # Only tasks are told the query's id, so it travels back in their commit messages.
        context = TaskContext.get()
        assert context is not None
        writer = f"query:{context.getLocalProperty('sql.streaming.queryId')}"
        prefix = f"{writer}:{context.getLocalProperty('streaming.sql.batchId')}:"
        token = staged_writes.stage(self.url, prefix, self.queue, iterator)
        return _TaskResult(prefix, token, writer)

    def commit(self, messages: list[WriterCommitMessage | None], batchId: int) -> None:
        self._commit(messages, batchId)

    def abort(self, messages: list[WriterCommitMessage | None], batchId: int) -> None:
        for prefix in {message.prefix for message in messages if isinstance(message, _TaskResult)}:
            self._abort(prefix)
