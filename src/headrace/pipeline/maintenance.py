"""Rebuilding, resetting and compacting a pipeline's tables and checkpoint, between its runs."""

from dataclasses import replace
from functools import partial
from typing import Any

from pyspark.sql import DataFrame

from headrace.errors import CheckpointMismatch, HeadraceError
from headrace.pipeline.bound_pipeline import BoundPipeline
from headrace.pipeline.decoding.decoder import REASON, UNITS, guessed_units
from headrace.pipeline.dedupe import drop_duplicates
from headrace.pipeline.output_files import batch_label
from headrace.pipeline.sinks import TableTarget
from headrace.pipeline.spec import Sink
from headrace.pipeline.summary import Summary
from headrace.spark.claims import Progress
from headrace.spark.code_shipping import Task


def reset(bound: BoundPipeline) -> Progress:
    """Write a checkpoint that agrees with the broker. A batch left open is done again, once."""
    known = bound.known_to_broker()
    progress = Progress(known.epoch, known.acked) if known else Progress()
    try:
        old = bound.checkpoint.load()
    except CheckpointMismatch:
        old = None
    saved = old or bound.blank_checkpoint()
    bound.check_owner(saved)
    bound.hold_reader(progress)
    if progress.number and not old:
        saved = replace(saved, archive=None)  # Nothing shows that it goes back to the start.
    saved = bound.advanced(saved, progress)
    if old and old.dedupe_keys != saved.dedupe_keys:
        bound.checkpoint.storage.remove([f"{bound.checkpoint.folder}/seen"])
    bound.checkpoint.save(saved)
    return progress


def compact(bound: BoundPipeline) -> dict[str, tuple[int, int]]:
    """For each table, its number of files before and after."""
    claim = bound.hold_reader(bound.check_progress().progress)
    tables: dict[str, TableTarget] = {
        label: target for label, _, target in bound.sinks if isinstance(target, TableTarget)
    }
    if bound.archive:
        tables[f"archive {bound.spec.archive}"] = bound.archive
    open_batch = claim.progress if claim else None
    with bound.plan.session.in_use():
        return {label: table.compact(open_batch) for label, table in tables.items()}


def rebuild(bound: BoundPipeline, force: bool) -> Summary:
    """Replace each table with what the pipeline, as it is now, makes of the archive.

    Messages that were rejected stay out: they are dead letters, and come back by redrive.
    """
    with bound.plan.session.in_use():
        return _rebuild(bound, force)


def _rebuild(bound: BoundPipeline, force: bool) -> Summary:
    plan, spec, archive = bound.plan, bound.spec, bound.archive
    if archive is None:
        raise spec.error(["archive"], "a rebuild needs the original messages, and none are kept")
    bound.check_access()
    saved = bound.check_progress()
    claim = bound.hold_reader(saved.progress)
    open_batch = claim.progress if claim else None
    bound.check_rebuild(force)
    every_file = list(archive.files.own())
    unsettled = archive.files.own(batch_label(claim.progress)) if claim else {}
    settled = [path for path in every_file if path not in unsettled]
    if not settled:
        raise HeadraceError(f"the archive in {archive.files.folder} is empty; nothing was changed")
    complete = (
        saved.archive == spec.archive and archive.files.read(settled).count() >= saved.archived
    )
    if not (complete or force):
        raise spec.error(
            ["archive"],
            "it may not hold every message behind the tables, so a rebuild could lose rows; "
            "pass --force to rebuild from what it has",
        )

    def checked(paths: list[str]) -> DataFrame:
        decode: Any = Task(plan.decoder.decode_all)
        # A claim that was requeued after it had been archived is there twice.
        originals = (
            archive.files.read(paths).where("rejected IS NULL").dropDuplicates(["id", "redrives"])
        )
        return plan.apply_expectations(originals.mapInArrow(decode, plan.decoded_schema))

    def kept(rows: DataFrame) -> DataFrame:
        passed = rows.where(rows[REASON].isNull())
        return (
            drop_duplicates(passed, plan.dedupe_keys(), spec.dedupe.within)
            if spec.dedupe
            else passed
        )

    rows = checked(settled).persist()
    output = plan.transform(kept(rows)).persist()

    def rows_for(sink: Sink, with_open_batch: bool) -> DataFrame:
        return bound.rows_for(
            sink, plan.transform(kept(checked(every_file))) if with_open_batch else output
        )

    try:
        # Every table is staged before any is replaced, so a transform that throws changes nothing.
        replacements = {
            label: target.rebuild(partial(rows_for, sink), saved.progress, open_batch, force)
            for label, sink, target in bound.sinks
            if isinstance(target, TableTarget)
        }
        read, rejected = rows.count(), rows.where(rows[REASON].isNotNull()).count()
        passed = kept(rows).count()
        summary = Summary(read, passed, rejected, read - passed - rejected)
        summary.unmatched = plan.count_unmatched(output)
        summary.epoch_units = guessed_units(rows.select(UNITS).dropna().toArrow()[UNITS])
        summary.written.update(
            {label: put_in_place() for label, put_in_place in replacements.items()}
        )
    finally:
        output.unpersist()
        rows.unpersist()
    return summary
