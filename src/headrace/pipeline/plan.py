"""A pipeline's schema, rules and transform, as Spark understands them.

Making a plan runs no job and claims nothing. Each mistake is reported with its place in the file.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from functools import reduce
from typing import Any

import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import BooleanType

from headrace.errors import HeadraceError, InvalidArgument
from headrace.name_matching import Names, suggestion
from headrace.pipeline.bulk.file_inputs import as_lookup
from headrace.pipeline.decoding.converters import Unsupported
from headrace.pipeline.decoding.decoder import ORDER, REASON, Decoder
from headrace.pipeline.dedupe import key_columns
from headrace.pipeline.session_isolation import BorrowedSession, ClonedSession, Session
from headrace.pipeline.sinks.queue import as_messages
from headrace.pipeline.spec import PythonTransform, Sink, Spec
from headrace.pipeline.sql_expressions import column
from headrace.pipeline.user_modules import load_function
from headrace.spark.session import cause_of, is_connect

_MESSAGES = "_headrace_messages"  # The alias that marks a pipeline's rows in a plan.

_PARTITION_TYPES = ("string", "boolean", "date", "tinyint", "smallint", "int", "bigint")
_NODE = re.compile(r"^(?P<indent>[ :+-]*)(?P<kind>[A-Z]\w+) ?(?P<first>\w*)", re.MULTILINE)
_ACROSS_ROWS = {
    "Aggregate": "GROUP BY or an aggregate",
    "FlatMapGroupsInArrow": "a function of groups",
    "FlatMapGroupsInPandas": "a function of groups",
    "Window": "a window function",
    "Distinct": "DISTINCT",
    "Deduplicate": "DISTINCT",
    "GlobalLimit": "LIMIT",
}


class TransformFailed(HeadraceError):
    """A Python transform raised on the driver."""


@contextmanager
def planned(spec: Spec, spark: SparkSession) -> Iterator["Plan"]:
    """A plan in a clone of the session, unless a Python transform reaches for the original."""
    with closing(ClonedSession(spark)) as clone:
        try:
            plan = Plan(spec, clone)
        except InvalidArgument as error:
            is_python = isinstance(spec.transform, PythonTransform)
            if not (is_python and isinstance(error.__cause__, PySparkException)):
                raise
        else:
            if plan.stays_in_session:
                yield plan
                return
    session = BorrowedSession(spark)
    with session.in_use():
        plan = Plan(spec, session)
    yield plan


class Plan:
    """Builds the DataFrames for each step of a batch, having tried every step on no rows."""

    def __init__(self, spec: Spec, session: Session) -> None:
        self.spec = spec
        self.session = session
        self.spark = spark = session.spark
        with self._errors_at("schema"):
            self.decoder = self._make_decoder()
        self.decoded_schema = from_arrow_schema(
            self.decoder.output_schema, prefer_timestamp_ntz=True
        )
        self.columns = [field.name for field in self.decoder.fields]
        nothing = spark.createDataFrame([], self.decoded_schema)

        for name, rule in spec.expect.items():
            with self._errors_at("expect", name):
                _check_condition(nothing.select(*map(column, self.columns)), rule)
        if spec.dedupe:
            with self._errors_at("dedupe", "keys"):
                _ = nothing.select(*key_columns(_spelled(spec.dedupe.keys, self.columns))).schema
        for name, location in spec.lookups.items():
            with self._errors_at("lookups", name):
                session.add_view(name, as_lookup(spark, spec.resolve(location)))
        with self._errors_at("transform"):
            self._function = self._load_function()
            output = self.transform(nothing.alias(_MESSAGES))
            self.output_schema = output.schema
            _check_unique(output.columns)
            self.stays_in_session = output.sparkSession is spark
            self.across_rows = _operations_across_rows(output) if spec.transform else []
        for index, sink in enumerate(spec.sinks):
            self._check_sink(index, sink, output)

    def apply_expectations(self, decoded: DataFrame) -> DataFrame:
        """Give a reason to each row for which a rule is not true."""
        reasons = [
            sql.when(~sql.expr(rule).eqNullSafe(True), f"{name}: expected {' '.join(rule.split())}")
            for name, rule in self.spec.expect.items()
        ]
        return decoded.withColumn(REASON, sql.coalesce(REASON, *reasons))

    def transform(self, passed: DataFrame) -> DataFrame:
        messages = passed.select(*map(column, self.columns))
        if isinstance(self.spec.transform, str):
            self.session.add_view("messages", messages)
            return self.spark.sql(self.spec.transform)
        try:
            result = self._function(messages) if self._function else messages
        except (PySparkException, Py4JError):
            raise
        except Exception as error:
            raise TransformFailed(f"{type(error).__name__}: {error}") from error
        if not isinstance(result, DataFrame):
            raise HeadraceError(f"it must return a DataFrame, not {type(result).__name__}")
        return result

    def for_sink(self, sink: Sink, output: DataFrame) -> DataFrame:
        return output.where(sink.where) if sink.where else output

    def count_unmatched(self, output: DataFrame, taken: Collection[int] = ()) -> int:
        """The rows that no sink takes. `taken` is how many each sink took, if that is known."""
        sinks = self.spec.sinks
        if not all(sink.where for sink in sinks):
            return 0
        if len(sinks) == 1:
            return output.count() - sum(taken or [self.for_sink(sinks[0], output).count()])
        # Each filter runs as its sink runs it. Negated or joined, it could throw on other rows.
        numbered = output.withColumn(ORDER, sql.monotonically_increasing_id())
        matched = [self.for_sink(sink, numbered).select(ORDER) for sink in sinks]
        return output.count() - reduce(type(output).union, matched).distinct().count()

    def partitions(self, sink: Sink) -> list[str]:
        return _spelled(sink.partition_by, self.output_schema.names)

    def dedupe_keys(self) -> list[str]:
        return _spelled(self.spec.dedupe.keys, self.columns) if self.spec.dedupe else []

    def _make_decoder(self) -> Decoder:
        source, schema = self.spec.source, None
        if self.spec.columns:
            parsed = self.spark.createDataFrame([], self.spec.columns.strip().rstrip(",")).schema
            if parsed.names == ["value"] and "value" not in self.spec.columns.lower():
                raise HeadraceError("write each column's name and type, like `id string, n int`")
            _check_unique([*parsed.names, *("_" + name for name in source.metadata)])
            if source.format == "binary" or (source.format == "text" and len(parsed) > 1):
                columns = "no schema" if source.format == "binary" else "a schema of one column"
                raise HeadraceError(f"the format {source.format} takes {columns}")
            schema = to_arrow_schema(parsed, timezone="UTC")
        decoder = Decoder(
            source.format,
            schema,
            tuple(source.metadata),
            source.delimiter,
            source.timezone,
            source.timestamp_format,
            source.epoch_unit,
        )
        decoder.check()
        return decoder

    def _load_function(self) -> Callable[[DataFrame], Any] | None:
        if self.spec.transform is None or isinstance(self.spec.transform, str):
            return None
        if callable(target := self.spec.transform.python):
            return target
        return load_function(target, self.spec.folder)

    def _check_sink(self, index: int, sink: Sink, output: DataFrame) -> None:
        if sink.where:
            with self._errors_at("sinks", index, "where"):
                _check_condition(output, sink.where)
        with self._errors_at("sinks", index, "partition_by"):
            partitions = self.partitions(sink)
            if partitions and len(partitions) == len(output.columns):
                raise HeadraceError("at least one column must be left to store in the files")
            for name in partitions:
                kind = output.schema[name].dataType.simpleString()
                if kind not in _PARTITION_TYPES:
                    raise HeadraceError(
                        f"{name} is {kind}; partition by text, an integer or a date"
                    )
        with self._errors_at("sinks", index, sink.kind):
            for field in [] if sink.queue else output.schema:
                if re.search(r"\b(void|interval)\b", field.dataType.simpleString()):
                    raise HeadraceError(f"a table cannot store {field.simpleString()}; cast it")
        with self._errors_at("sinks", index, "key"):
            _ = as_messages(output, sink.key).schema if sink.queue else None

    @contextmanager
    def _errors_at(self, *keys: str | int) -> Iterator[None]:
        """Report a failure at this place in the pipeline file."""
        try:
            yield
        except (
            PySparkException,
            Py4JError,
            HeadraceError,
            Unsupported,
            pa.ArrowException,
        ) as error:
            raise self.spec.error(keys, cause_of(error)) from error
        except Exception as error:
            if keys != ("transform",):
                raise
            raise self.spec.error(keys, f"{type(error).__name__}: {error}") from error


def _check_condition(rows: DataFrame, condition: str) -> None:
    kind = rows.select(sql.expr(condition)).schema[0].dataType
    if not isinstance(kind, BooleanType):
        raise HeadraceError(
            f"this must be true or false for each row, and is {kind.simpleString()}"
        )
    _ = rows.where(condition).schema  # Refuses aggregates.


def _check_unique(names: list[str]) -> None:
    lowered = [name.lower() for name in names]
    for name in names:
        if lowered.count(name.lower()) > 1:
            raise HeadraceError(f"there are two columns named {name}")


def _spelled(names: list[str], known: list[str]) -> list[str]:
    """The names as their columns spell them."""
    columns, found = Names(known), []
    for name in names:
        if (spelling := columns.find(name)) is None:
            raise HeadraceError(f"there is no column {name}; {suggestion(name, known)}")
        found.append(spelling)
    return found


def _operations_across_rows(output: DataFrame) -> list[str]:
    """The parts of a transform that work across messages, and so see one batch at a time.

    One that works across a lookup sees all of it, so it is left out. The analyzed plan is read as
    text, since Spark Connect gives it in no other form.
    """
    found: list[str] = []
    with_messages = {("SubqueryAlias", _MESSAGES)}
    ancestors: list[re.Match[str]] = []
    for node in _NODE.finditer(_analyzed_plan(output)):
        ancestors = [each for each in ancestors if len(each["indent"]) < len(node["indent"])]
        if (node["kind"], node["first"]) in with_messages:
            for each in ancestors:
                if each["kind"] in _ACROSS_ROWS:
                    found.append(_ACROSS_ROWS[each["kind"]])
                elif each["kind"] == "CTERelationDef":
                    with_messages.add(("CTERelationRef", each["first"]))
        ancestors.append(node)
    return list(dict.fromkeys(found))


def _analyzed_plan(rows: Any) -> str:
    if not is_connect(rows.sparkSession):
        return str(rows._jdf.queryExecution().analyzed().toString())
    plans: str = rows._explain_string(extended=True)
    return plans.partition("== Analyzed Logical Plan ==")[2].partition("== Optimized")[0]
