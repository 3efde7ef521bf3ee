"""Dropping a row whose keys were read a short while before.

The keys of each batch are kept, hashed, as Parquet files in the checkpoint. Time is that of the
claim, which never goes back, so no row is ever late. A redriven row is never a duplicate, and nor
is one whose keys are all null.
"""

import secrets
from functools import reduce
from operator import and_

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql

from headrace.pipeline.decoding.decoder import CLAIMED_AT, ORDER, REDRIVES
from headrace.pipeline.output_files import OutputFiles, StagedFiles, batch_label
from headrace.pipeline.sql_expressions import column
from headrace.spark.claims import Claim

_HASH = ["_headrace_high", "_headrace_low"]
_SCHEMA = f"{_HASH[0]} bigint, {_HASH[1]} bigint, {CLAIMED_AT} timestamp"
_MAX_FILES = 64


def key_columns(keys: list[str]) -> list[Column]:
    """128 bits of hash. Spark's hash skips a null, so where the nulls are goes in too."""
    parts = [part for key in keys for part in (column(key).isNull(), column(key))]
    return [sql.xxhash64(sql.lit(name), *parts).alias(name) for name in _HASH]


def drop_duplicates(rows: DataFrame, keys: list[str], within: float) -> DataFrame:
    """What batch after batch would have dropped, over many batches at once."""
    claimed_at_ms = sql.unix_millis(CLAIMED_AT)
    alike = Window.partitionBy(*key_columns(keys)).orderBy(CLAIMED_AT, ORDER)
    repeated = claimed_at_ms - sql.lag(claimed_at_ms).over(alike) <= within * 1000
    marked = rows.withColumn(_HASH[0], repeated & (rows[REDRIVES] == 0) & ~_keyless(keys))
    return marked.where(~marked[_HASH[0]].eqNullSafe(True)).drop(_HASH[0])


class SeenKeys:
    """The hashed keys of recent batches, against which each new batch is checked."""

    def __init__(self, files: OutputFiles, keys: list[str], within: float) -> None:
        self.files = files
        self._keys = keys
        self._within_ms = round(within * 1000)

    def duplicates(self, passed: DataFrame, claim: Claim) -> DataFrame:
        """The ORDER of each duplicate."""
        keyed = self._keyed(passed)
        first = Window.partitionBy(*_HASH).orderBy(ORDER)
        repeats = keyed.withColumn("rank", sql.row_number().over(first)).where("rank > 1")
        repeats = repeats.select(ORDER, REDRIVES)
        if earlier := self._within_window(claim):
            seen = self._read(earlier, claim).join(
                sql.broadcast(keyed.select(*_HASH)), _HASH, "semi"
            )
            seen_before = keyed.join(sql.broadcast(seen.select(*_HASH).distinct()), _HASH, "semi")
            repeats = repeats.union(seen_before.select(ORDER, REDRIVES)).distinct()
        return repeats.where(f"{REDRIVES} = 0").select(ORDER)

    def stage(self, passed: DataFrame) -> StagedFiles:
        return self.files.stage(self._keyed(passed).select(*_HASH, CLAIMED_AT))

    def commit(self, staged: StagedFiles, claim: Claim, again: bool) -> None:
        self.files.publish(staged, _label(claim), again)

    def expire(self, claim: Claim) -> None:
        """Drop the files that have left the window, and keep the rest few."""
        current, kept = self.files.own(_label(claim)), self._within_window(claim)
        expired = self.files.own().keys() - {*kept, *current}
        self.files.storage.remove(f"{self.files.folder}/{path}" for path in expired)
        if len(kept) > _MAX_FILES:
            merged = self.files.stage(self._read(kept, claim).coalesce(1 + _MAX_FILES // 16))
            newest_ms = max(map(self._time_of, kept))
            self.files.swap(kept, merged, f"{newest_ms}-{secrets.token_hex(5)}")

    def _keyed(self, passed: DataFrame) -> DataFrame:
        with_keys = passed.where(~_keyless(self._keys))
        return with_keys.select(*key_columns(self._keys), ORDER, REDRIVES, CLAIMED_AT)

    def _within_window(self, claim: Claim) -> list[str]:
        """Not the claim's own files, which an interrupted run may have left."""
        oldest_ms = claim.claimed_at_ms - self._within_ms
        others = [path for path in self.files.own() if self.files.label_of(path) != _label(claim)]
        return [path for path in others if self._time_of(path) >= oldest_ms]

    def _read(self, paths: list[str], claim: Claim) -> DataFrame:
        recent = sql.unix_millis(CLAIMED_AT) >= claim.claimed_at_ms - self._within_ms
        return self.files.read(paths, _SCHEMA).where(recent)

    def _time_of(self, path: str) -> int:
        return int(self.files.label_of(path).partition("-")[0])


def _label(claim: Claim) -> str:
    return f"{claim.claimed_at_ms}-{batch_label(claim.progress)}"


def _keyless(keys: list[str]) -> Column:
    return reduce(and_, [column(key).isNull() for key in keys])
