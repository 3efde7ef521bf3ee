"""Running a pipeline: claim a batch, write it to the sinks, save the checkpoint, ack, and repeat.

The broker's claims already number the batches and replay them, so each is a plain Spark job and
there is no streaming query. That is what lets a row that makes a rule throw be set aside, where it
would end a stream, and lets the same loop run under Spark Connect.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from headrace.errors import HeadraceError, QueueFull
from headrace.pipeline.bound_pipeline import BoundPipeline
from headrace.pipeline.checkpoint import CheckpointState
from headrace.pipeline.decoding.decoder import ID, ORDER, REASON, UNITS, UNKNOWN, guessed_units
from headrace.pipeline.failing_rows import SPARK_ERRORS, FailingRowFinder, with_reasons
from headrace.pipeline.output_files import StagedFiles
from headrace.pipeline.sql_expressions import column
from headrace.pipeline.summary import MAX_UNKNOWN_FIELDS, Summary, warnings_about
from headrace.spark import arrow
from headrace.spark.claims import Claim
from headrace.spark.session import cores
from headrace.spark.slices import read_slices, split

_POLL_SECONDS = 1.0  # Also the longest wait for an idle run to notice that it should stop.


def start(bound: BoundPipeline, warn: Callable[[str], None]) -> CheckpointState:
    """Check everything, and take the reader. Nothing is claimed yet."""
    bound.check_access()
    saved = bound.check_progress()
    warnings = bound.warnings()  # Taking the reader makes the queue, even a mistyped one.
    bound.hold_reader(saved.progress)
    bound.check_tables()
    for warning in warnings:
        warn(warning)
    return saved


def run(
    bound: BoundPipeline,
    saved: CheckpointState,
    until_empty: bool,
    stop: threading.Event,
    on_batch: Callable[[Summary], None],
    warn: Callable[[str], None],
) -> Summary:
    reader, source = bound.reader, bound.spec.source
    processor = BatchProcessor(bound)
    total = Summary()
    total.written.update(dict.fromkeys([label for label, _, _ in bound.sinks], 0))
    wait = 0 if until_empty else _POLL_SECONDS
    while not stop.is_set():
        claim = reader.advance(saved.progress, source.max_messages, source.max_bytes, wait=wait)
        if claim is None:
            if until_empty:
                break
            continue
        began = time.monotonic()
        warned = warnings_about(total)
        with bound.plan.session.in_use():
            saved = _process(bound, processor, saved, claim, total)
        for warning in warnings_about(total):
            if warning not in warned:
                warn(warning)
        on_batch(total)
        backlog = bound.client.stats(reader.queue)
        batch_is_waiting = (
            backlog.ready >= source.max_messages or backlog.size_bytes >= source.max_bytes
        )
        if not (until_empty or (backlog.ready and batch_is_waiting)):
            stop.wait(began + bound.spec.every - time.monotonic())
    return total


def _process(
    bound: BoundPipeline,
    processor: "BatchProcessor",
    saved: CheckpointState,
    claim: Claim,
    total: Summary,
) -> CheckpointState:
    staged = processor.stage(claim)
    # If the broker has restarted meanwhile, another run may hold the reader now. This would raise.
    bound.reader.advance(saved.progress, max_messages=0)
    processor.commit(staged, claim, again=total.batches == 0)
    if bound.seen:
        bound.seen.expire(claim)
    saved = bound.advanced(saved, claim.progress, claim.size)
    bound.checkpoint.save(saved)
    bound.reader.advance(saved.progress, max_messages=0)
    total.add(staged.summary)
    return saved


@dataclass
class StagedBatch:
    """A batch that is staged in every sink, and committed in none."""

    summary: Summary
    rejects: list[tuple[str, str]]
    passed: DataFrame
    sinks: list[Any] = field(default_factory=list)
    archive: StagedFiles | None = None
    keys: StagedFiles | None = None


class BatchProcessor:
    """Takes one claim into the sinks.

    Everything is staged first, where no reader sees it. Then the rejects are noted against the
    claim, and each sink is committed. Any of this can be repeated, so after a crash the claim is
    done again.
    """

    def __init__(self, bound: BoundPipeline) -> None:
        self._bound = bound
        self._plan = bound.plan
        self._spark = bound.plan.spark
        self._finder = FailingRowFinder(bound.plan, bound.limits)
        self._has_example = False

    def stage(self, claim: Claim) -> StagedBatch:
        decoder = self._plan.decoder
        read = partial(decoder.decode_slice, partial(claim.fetch, self._bound.client._url_with_key))
        decoded = read_slices(
            self._spark, self._bounds(claim), read, decoder.output_schema
        ).persist()
        try:
            earlier = self._bound.checkpoint.load_rejects(claim.progress)
            try:
                staged = self._try_to_stage(claim, decoded, earlier)
            except SPARK_ERRORS:
                # Nearly every batch has no row that throws, so none pays to look for one.
                if not (reasons := self._finder.find_failing_rows(decoded, self._known_good())):
                    raise
                staged = self._try_to_stage(claim, with_reasons(decoded, reasons), earlier)
            if not self._has_example and staged.summary.passed:
                self._bound.checkpoint.save_example(staged.passed.drop(UNITS).limit(1).toArrow())
                self._has_example = True
        finally:
            with suppress(*SPARK_ERRORS):
                decoded.unpersist()
        return staged

    def commit(self, staged: StagedBatch, claim: Claim, again: bool) -> None:
        """`again` says that an earlier run may have committed some of this claim."""
        bound = self._bound
        bound.reader.reject(claim, staged.rejects)
        if not all(sink.parquet for sink in bound.spec.sinks):
            # Such a sink cannot take a batch back. So a replay keeps these rejects, even if the
            # rules have changed, or a row could end in neither that sink nor the dead letters.
            bound.checkpoint.save_rejects(claim.progress, staged.rejects)
        # The archive goes first, so that no table ever holds a row that it cannot be rebuilt with.
        if bound.archive and staged.archive:
            bound.archive.commit(staged.archive, claim.progress, again)
        for (label, _, target), in_sink in zip(bound.sinks, staged.sinks, strict=True):
            try:
                target.commit(in_sink, claim.progress, again)
            except QueueFull as error:
                raise HeadraceError(
                    f"{label}: {error}; nothing is lost, but this batch is published whole, so "
                    "make room for all of it or raise the cap, and run again"
                ) from error
            except (OSError, HeadraceError) as error:
                raise HeadraceError(f"{label}: {error}; nothing is lost, run again") from error
        # The keys go last, so that no row is remembered unless every sink has it.
        if bound.seen and staged.keys:
            bound.seen.commit(staged.keys, claim, again)

    def _try_to_stage(
        self, claim: Claim, decoded: DataFrame, earlier: dict[str, str] | None
    ) -> StagedBatch:
        bound, plan = self._bound, self._plan
        checked = (
            plan.apply_expectations(decoded) if earlier is None else with_reasons(decoded, earlier)
        )
        rejects, unknown_fields, epoch_units = _findings(checked)
        rows = passed = checked.where(checked[REASON].isNull())
        duplicates = 0
        if bound.seen:
            repeats = bound.seen.duplicates(passed, claim).toArrow()
            if duplicates := len(repeats):
                rows = passed.join(
                    sql.broadcast(self._spark.createDataFrame(repeats)), ORDER, "anti"
                )

        kept = claim.size - len(rejects) - duplicates
        summary = Summary(claim.size, kept, len(rejects), duplicates, 1, Counter(), unknown_fields)
        summary.epoch_units = epoch_units
        staged = StagedBatch(
            summary, rejects, passed.select(*map(column, plan.decoded_schema.names))
        )
        with ExitStack() as always, ExitStack() as on_failure:
            output = plan.transform(rows)
            if plan.spec.transform and len(bound.sinks) > 1:  # All must get the same rows.
                always.callback(output.persist().unpersist)
            for label, sink, target in bound.sinks:
                staged.sinks.append(in_sink := target.stage(bound.rows_for(sink, output)))
                on_failure.callback(target.discard, in_sink)
                summary.written[label] = in_sink.rows
            summary.unmatched = plan.count_unmatched(output, summary.written.values())
            if bound.archive:
                staged.archive = bound.archive.stage(self._originals(claim, rejects))
                on_failure.callback(bound.archive.discard, staged.archive)
            if bound.seen:
                staged.keys = bound.seen.stage(passed)
            on_failure.pop_all()
        return staged

    def _originals(self, claim: Claim, rejects: list[tuple[str, str]]) -> DataFrame:
        read = partial(claim.fetch_numbered, self._bound.client._url_with_key)
        schema = arrow.SCHEMA.append(pa.field("place", pa.int64()))
        messages = read_slices(self._spark, self._bounds(claim), read, schema)
        if not rejects:
            return messages.withColumn("rejected", sql.lit(None).cast("string"))
        ids, reasons = zip(*rejects, strict=True)
        table = self._spark.createDataFrame(pa.table({"id": ids, "rejected": reasons}))
        return messages.join(sql.broadcast(table), "id", "left")

    def _bounds(self, claim: Claim) -> list[tuple[int, int]]:
        return split(claim.size, None, cores(self._spark))

    def _known_good(self) -> DataFrame | None:
        row = self._bound.checkpoint.load_example()
        if row is None:
            return None
        row = row.append_column(UNITS, pa.nulls(len(row), pa.string()))  # It is stored without.
        if not row.schema.equals(self._plan.decoder.output_schema):
            return None
        return self._spark.createDataFrame(row, self._plan.decoded_schema)


def _findings(
    checked: DataFrame,
) -> tuple[list[tuple[str, str]], Counter[str], dict[str, list[str]]]:
    """The rejected ids with their reasons, how often each unknown field came, and the units."""
    rejected = checked[REASON].isNotNull()
    notable = checked.where(rejected | checked[UNKNOWN].isNotNull() | checked[UNITS].isNotNull())
    rejected_id = sql.when(rejected, checked[ID]).alias(ID)
    table = notable.select(rejected_id, REASON, UNKNOWN, UNITS).toArrow()
    rejects = table.filter(table[REASON].is_valid())
    names = pc.list_flatten(pc.split_pattern(table[UNKNOWN].drop_null(), "\n"))
    counts = Counter(
        {each["values"]: each["counts"] for each in pc.value_counts(names).to_pylist()}
    )
    return (
        list(zip(rejects[ID].to_pylist(), rejects[REASON].to_pylist(), strict=True)),
        Counter(dict(counts.most_common(MAX_UNKNOWN_FIELDS))),
        guessed_units(table[UNITS]),
    )
