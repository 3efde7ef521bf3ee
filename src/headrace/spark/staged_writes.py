"""Writing rows to queues: each task attempt stages its own, and the driver commits the winners."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace.client.blocking_client import Client
from headrace.client.operations import bulk
from headrace.client.values import Outgoing
from headrace.errors import InvalidArgument, Unavailable
from headrace.spark.arrow import Batches
from headrace.spark.code_shipping import Task
from headrace.spark.slices import waiting_client

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_OPTIONAL = ("key", "headers", "priority", "delay")
_CALL_BYTES = 2**20
_RESULT = pa.schema(
    {
        "token": pa.string(),
        "size": pa.int64(),
        "notes": pa.list_(pa.string()),
        "origin": pa.int64(),
    }
)


@dataclass(frozen=True)
class StagedMessages:
    """What one Spark job has staged at the broker, for the driver to commit or abort."""

    prefix: str
    tokens: list[str]
    rows: int
    notes: list[str]


def new_prefix() -> str:
    """A prefix for all the tokens of one write, by which they can be aborted together."""
    return secrets.token_hex(12) + ":"


def stage(url: str, prefix: str, queue: str | None, batches: Batches) -> str | None:
    """Returns this attempt's token, or None if it had no rows."""
    with waiting_client(url) as client:
        return _stage(client, prefix, queue, batches)


def stage_all(rows: "DataFrame", client: Client, prefix: str, queue: str) -> StagedMessages:
    """Spark returns the output of one attempt at each task, so these are the winners, in order.

    A row that has a `note` is no message: the note is only passed back. If rows have an `origin`,
    a number, then those of each origin are staged apart, and the lowest origin comes first.
    """
    task: Any = Task(_stage_task, client._url_with_key, prefix, queue)
    columns = "token string, size bigint, notes array<string>, origin bigint"
    try:
        results = rows.mapInArrow(task, columns).collect()
    except BaseException:
        abort(client, prefix)
        raise
    results.sort(key=lambda each: each.origin)
    tokens = [each.token for each in results if each.token]
    notes = [note for each in results for note in each.notes]
    return StagedMessages(prefix, tokens, sum(each.size for each in results), notes)


def commit(
    client: Client, prefix: str, tokens: Sequence[str], writer: str = "", number: int = 0
) -> int | None:
    """How many messages were published. None if the writer had already committed this number."""
    try:
        return client._run(bulk.commit_stages(tokens, writer, number))
    finally:
        # What failed attempts left, or everything if the commit was refused. It expires anyway.
        with suppress(Unavailable):
            abort(client, prefix)


def abort(client: Client, prefix: str) -> None:
    client._run(bulk.abort_stages(prefix))


def pieces(rows: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Halve until each part makes a request of modest size."""
    if len(rows) > 1 and rows.nbytes > _CALL_BYTES:
        yield from pieces(rows.slice(0, len(rows) // 2))
        yield from pieces(rows.slice(len(rows) // 2))
    elif len(rows):
        yield rows


def outgoing(rows: pa.RecordBatch) -> list[Any]:
    columns = {name.lower(): rows[name] for name in rows.schema.names}
    if columns["value"].null_count:
        raise InvalidArgument("the column value has a null; a message needs a body, even if empty")
    bodies: list[bytes] = columns["value"].cast(pa.binary()).to_numpy(zero_copy_only=False).tolist()
    options = {
        name: column.to_pylist()
        for name in _OPTIONAL
        if (column := columns.get(name)) is not None and column.null_count < len(column)
    }
    if not options:
        return bodies
    if "key" in options:
        try:
            options["key"] = columns["key"].cast(pa.string()).to_pylist()
        except pa.ArrowInvalid:
            raise InvalidArgument("key is not UTF-8") from None
    if "headers" in options:
        options["headers"] = [dict(pairs or ()) for pairs in options["headers"]]
    if "delay" in options and not pa.types.is_duration(columns["delay"].type):
        options["delay"] = columns["delay"].cast(pa.float64()).to_pylist()
    return [
        Outgoing(
            body, **{name: value for name, value in zip(options, values, strict=True) if value}
        )
        for body, *values in zip(bodies, *options.values(), strict=True)
    ]


def _by_queue(batch: pa.RecordBatch, queue: str | None) -> Iterator[tuple[str, pa.RecordBatch]]:
    if queue is not None:
        yield queue, batch
        return
    names = next(batch[name] for name in batch.schema.names if name.lower() == "queue")
    if names.null_count:
        raise InvalidArgument("the column queue has a null")
    for name in names.unique():
        yield name.as_py(), batch.filter(pc.equal(names, name))


def _stage(client: Client, prefix: str, queue: str | None, batches: Batches) -> str | None:
    token = None
    for batch in batches:
        for name, rows in _by_queue(batch, queue):
            for piece in pieces(rows):
                token = token or prefix + secrets.token_hex(8)
                client._run(bulk.stage(token, name, outgoing(piece)))
    return token


def _stage_task(url: str, prefix: str, queue: str, batches: Batches) -> Batches:
    def messages(run: Iterable[tuple[int, pa.RecordBatch]], result: dict[str, Any]) -> Batches:
        for _, batch in run:
            if "note" in batch.schema.names and batch["note"].null_count < len(batch):
                result["notes"] += batch["note"].drop_null().to_pylist()
                batch = batch.filter(batch["note"].is_null())
            result["size"] += len(batch)
            yield batch

    results = []
    with waiting_client(url) as client:
        for origin, run in groupby(_by_origin(batches), itemgetter(0)):
            result: dict[str, Any] = {"origin": origin, "size": 0, "notes": []}
            result["token"] = _stage(client, prefix, queue, messages(run, result))
            results.append(result)
    yield pa.RecordBatch.from_pylist(results, _RESULT)


def _by_origin(batches: Batches) -> Iterator[tuple[int, pa.RecordBatch]]:
    for batch in batches:
        if "origin" not in batch.schema.names:
            yield 0, batch
            continue
        runs, rows = pc.run_end_encode(batch["origin"]), batch.drop_columns("origin")
        bounds = pairwise([0, *runs.run_ends.to_pylist()])
        for origin, (start, stop) in zip(runs.values.to_pylist(), bounds, strict=True):
            yield origin, rows.slice(start, stop - start)
