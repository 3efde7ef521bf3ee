"""Finding the rows that make a pipeline's SQL or Python throw, so that the others can pass."""

import re

import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from headrace.pipeline.decoding.decoder import ORDER, REASON
from headrace.pipeline.plan import Plan
from headrace.pipeline.sinks.queue import as_messages
from headrace.spark.session import SparkFailed, cause_of

SPARK_ERRORS = (PySparkException, Py4JError)

_THROWN = "_headrace_thrown"
_SAMPLES = 16
_FEW = 2  # So few rows prove nothing against a transform by all failing.
_NOT_A_ROWS_FAULT = re.compile(
    "ExecutorLostFailure|OutOfMemory|No space left|FAILED_READ_FILE|SparkContext|cancelled|"
    r"headrace\.errors\.|ModuleNotFoundError|ConnectionRefusedError"
)


class Isolator:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def culprits(self, decoded: DataFrame, known_good: DataFrame | None) -> dict[int, str]:
        """The reason for each row, by its ORDER, that fails on its own.

        Raises if the fault is not that of some rows. `known_good` has passed before.
        """
        rows = decoded.where(decoded[REASON].isNull()).toArrow()
        if len(rows) == 0 or (cause := self._failure(rows)) is None:
            return {}
        if not self._works_on_something(rows, known_good):
            raise SparkFailed(
                f"it fails on every row, so the run has stopped with nothing lost: {cause}"
            )
        found: dict[int, str] = {}
        self._search(rows, cause, found)
        return found

    def _works_on_something(self, rows: pa.Table, known_good: DataFrame | None) -> bool:
        count = min(len(rows), _SAMPLES)
        samples = [rows.slice(len(rows) * each // count, 1) for each in range(count)]
        if any(self._failure(sample, judging=False) is None for sample in samples):
            return True
        if known_good is not None:
            return self._failure_of(known_good, judging=False) is None
        nulls = pa.table([pa.nulls(1, each.type) for each in rows.schema], rows.schema.names)
        return len(rows) <= _FEW and self._failure(nulls, judging=False) is None

    def _search(self, rows: pa.Table, cause: str, found: dict[int, str]) -> None:
        """These rows fail together. Halve them until each culprit stands alone."""
        if len(rows) == 1:
            found[rows[ORDER][0].as_py()] = cause
            return
        for half in (rows.slice(0, len(rows) // 2), rows.slice(len(rows) // 2)):
            if (its_cause := self._failure(half)) is not None:
                self._search(half, its_cause, found)

    def _failure(self, rows: pa.Table, judging: bool = True) -> str | None:
        local = self._plan.spark.createDataFrame(rows, self._plan.decoded_schema)
        return self._failure_of(local, judging)

    def _failure_of(self, rows: DataFrame, judging: bool) -> str | None:
        """Unless `judging`, the transform also gets the rows that a rule would hold back."""
        plan, step = self._plan, "expect"
        try:
            if plan.spec.expect:
                judged = plan.judge(rows)
                judged.agg({REASON: "count"}).collect()
                rows = judged.where(judged[REASON].isNull()) if judging else rows
            step = "transform"
            output = plan.transform(rows)
            _evaluate(output)
            for number, sink in enumerate(plan.spec.sinks, 1):
                step = f"sink {number}"
                if sink.where or sink.key:
                    _evaluate(as_messages(plan.for_sink(sink, output), sink.key))
        except SPARK_ERRORS as error:
            if _NOT_A_ROWS_FAULT.search(cause_of(error)):
                raise
            return f"{step}: {cause_of(error)}"
        return None


def with_reasons(decoded: DataFrame, reasons: dict[int, str]) -> DataFrame:
    """Mark the culprits as rejected. No rule or transform is evaluated on a rejected row."""
    if not reasons:
        return decoded
    table = pa.table({ORDER: list(reasons), _THROWN: list(reasons.values())})
    joined = decoded.join(sql.broadcast(decoded.sparkSession.createDataFrame(table)), ORDER, "left")
    return joined.withColumn(REASON, sql.coalesce(REASON, _THROWN)).drop(_THROWN)


def _evaluate(rows: DataFrame) -> None:
    rows.write.format("noop").mode("overwrite").save()
