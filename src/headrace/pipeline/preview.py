"""What a pipeline would make of the first few messages. Nothing is consumed or written."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from headrace.client.blocking_client import Client
from headrace.pipeline.decoding.decoder import ID, ORDER, REASON, UNKNOWN
from headrace.pipeline.decoding.inference import SAMPLE, propose_schema
from headrace.pipeline.dedupe import drop_duplicates
from headrace.pipeline.failing_rows import FailingRowFinder, with_reasons
from headrace.pipeline.plan import Plan, planned
from headrace.pipeline.sink_limits import SinkLimits
from headrace.pipeline.spec import Spec
from headrace.spark.frozen_views import frozen_view


@dataclass(frozen=True)
class Preview:
    """The rows, rejects and counts that the first few messages would give."""

    schema: str | None  # Proposed, and used here, if the pipeline has none.
    read: int
    rows: DataFrame
    rejects: list[tuple[str, str]]
    unknown_fields: list[str]
    sink_rows: list[int]
    unmatched: int


def _first_messages(client: Client, queue: str, count: int) -> pa.Table:
    with frozen_view(client, queue) as view:
        return view.head(client._url_with_key, count, claimed_at_ms=time.time_ns() // 1_000_000)


def _proposed_schema(spec: Spec, client: Client) -> str | None:
    if spec.columns or spec.source.format not in ("json", "csv"):
        return None
    bodies = _first_messages(client, spec.source.queue, SAMPLE)["value"].to_pylist()
    return propose_schema(bodies, spec.source.format, spec.source.delimiter)


@contextmanager
def preview(spec: Spec, spark: SparkSession, client: Client, count: int) -> Iterator[Preview]:
    """The rows can be read only inside the context."""
    proposal = _proposed_schema(spec, client)
    spec = spec.model_copy(update={"columns": proposal}) if proposal else spec
    with planned(spec, spark) as plan, plan.session.in_use():
        yield _preview(plan, client, count, proposal)


def _preview(plan: Plan, client: Client, count: int, proposal: str | None) -> Preview:
    spec = plan.spec
    messages = _first_messages(client, spec.source.queue, count)
    table = pa.Table.from_batches(
        list(plan.decoder.decode_all(messages.to_batches())), plan.decoder.output_schema
    )
    decoded = plan.spark.createDataFrame(table, plan.decoded_schema)
    failing = FailingRowFinder(plan, SinkLimits(plan, client)).find_failing_rows(decoded, None)
    checked = plan.apply_expectations(with_reasons(decoded, failing))
    passed = checked.where(checked[REASON].isNull())
    if spec.dedupe:
        passed = drop_duplicates(passed, plan.dedupe_keys(), spec.dedupe.within).orderBy(ORDER)
    output = plan.transform(passed)
    rejects = checked.where(checked[REASON].isNotNull()).select(ID, REASON).collect()
    unknown = {name for names in table[UNKNOWN].drop_null() for name in names.as_py().split("\n")}
    return Preview(
        proposal,
        len(messages),
        output,
        [(id, reason) for id, reason in rejects],
        sorted(unknown),
        [plan.for_sink(sink, output).count() for sink in spec.sinks],
        plan.count_unmatched(output),
    )
