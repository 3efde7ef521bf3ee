"""Reading a Delta table without Delta's jars: the driver reads the log, and executors the files.

The folder alone cannot be trusted. It keeps files that the table has dropped, its files may lack
newer columns or store them under other names, and only the log has the partitions' values.
"""

import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import StringType, StructField, StructType

from headrace.errors import InvalidArgument
from headrace.pipeline.bulk.formats import DELTA_LOG
from headrace.pipeline.locations import openable, to_read
from headrace.pipeline.sql_expressions import column
from headrace.pipeline.storage import storage_for
from headrace.spark.session import require_packages

if TYPE_CHECKING:
    from deltalake import DeltaTable

_READABLE_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}

_SCHEME_AND_HOST = r"^[a-z][a-z0-9+.-]*:(//[^/]*)?"
_PARTITION_FOLDERS = re.compile(r"(/[^/]+=[^/]*)*$")
_FILE, _ROW = "_headrace_file", "_headrace_row"


@dataclass(frozen=True)
class TableVersion:
    """What a Delta table's log says that its latest version holds."""

    schema: dict[str, Any]
    is_mapped: bool  # Files store the columns under names of their own.
    files: list[str]
    partitions: dict[str, pa.Array]  # Each partition column's value for each file.
    deleted: dict[str, pa.Array]  # The numbers of a file's rows that its deletion vector hides.

    @classmethod
    def read(cls, folder: str) -> "TableVersion":
        with _opened(folder) as table:
            mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none")
            features = set(table.protocol().reader_features or ())
            if mapping not in ("none", "name"):
                raise NotImplementedError(f"Headrace cannot read column mapping by {mapping}")
            if unknown := features - _READABLE_FEATURES:
                raise NotImplementedError(
                    f"Headrace cannot read a table with {', '.join(sorted(unknown))}"
                )

            def located(uri: str) -> str:
                path = unquote(uri.removeprefix(table.table_uri.rstrip("/") + "/"))
                if path.startswith("/") or re.match(r"[a-z0-9]+:/", path):
                    raise NotImplementedError(
                        f"Headrace cannot read a file outside the table, as {path} is"
                    )
                return f"{folder}/{path}"

            added = pa.table(table.get_add_actions())
            vectors = pa.table(table.deletion_vectors()) if "deletionVectors" in features else None
            return cls(
                json.loads(table.schema().to_json()),
                mapping == "name",
                [located(uri) for uri in added["path"].to_pylist()],
                {
                    name: pc.struct_field(added["partition"], [name])
                    for name in table.metadata().partition_columns
                },
                {
                    located(uri.as_py()): pc.indices_nonzero(pc.invert(kept.values)).cast(
                        pa.int64()
                    )
                    for uri, kept in zip(*(vectors.columns if vectors else ()), strict=True)
                },
            )


@contextmanager
def _opened(folder: str) -> Iterator["DeltaTable"]:
    require_packages("deltalake")  # Only those who use Delta need it.
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    try:
        with openable(folder) as location:
            yield DeltaTable(location)
    except (DeltaError, NotImplementedError, OSError) as error:
        raise InvalidArgument(f"the Delta table {folder}: {error}") from None


def is_table(spark: SparkSession, folder: str) -> bool:
    return storage_for(spark, folder).exists(f"{folder}/{DELTA_LOG}")


def read_table(spark: SparkSession, folder: str) -> DataFrame:
    version = TableVersion.read(folder)
    shown = StructType.fromJson(_plain_type(version.schema, physical=False))
    stored = StructType.fromJson(_plain_type(version.schema, physical=version.is_mapped))
    if not version.files:
        return spark.createDataFrame([], shown)
    pairs = list(zip(stored, shown, strict=True))
    in_files = StructType([old for old, new in pairs if new.name not in version.partitions])
    reader = spark.read.schema(in_files).option("recursiveFileLookup", True)
    rows = reader.option("ignoreMissingFiles", False).parquet(*map(to_read, version.files))
    metadata = rows.metadataColumn("_metadata")
    rows = rows.select(
        *(
            column(old.name).cast(new.dataType).alias(new.name)
            for old, new in pairs
            if new.name not in version.partitions
        ),
        _path_of(metadata["file_path"]).alias(_FILE),
        metadata["row_index"].alias(_ROW),
    )
    if version.partitions or version.deleted:
        rows = _with_partitions(spark, rows, version, shown)
    if version.deleted:
        rows = rows.join(_deleted_rows(spark, version), [_FILE, _ROW], "left_anti")
    return rows.select(*map(column, shown.names))


def check_parts(spark: SparkSession, locations: list[str]) -> None:
    """Refuses Parquet from inside a table, if the table has dropped any of its rows."""
    by_folder: dict[str, list[str]] = {}
    for location in locations:
        parent = _PARTITION_FOLDERS.sub("", location.rpartition("/")[0], count=1)
        by_folder.setdefault(parent, []).append(location)
    for folder, parts in by_folder.items():
        if not re.sub(_SCHEME_AND_HOST, "", folder) or not is_table(spark, folder):
            continue
        version, storage = TableVersion.read(folder), storage_for(spark, folder)
        whole = set(version.files) - version.deleted.keys()
        for part in parts:
            names = [] if part.endswith(".parquet") else storage.files(part)
            if not whole.issuperset([f"{part}/{name}" for name in names] or [part]):
                raise InvalidArgument(
                    f"{part} holds what is no longer in its Delta table; give the table's folder, "
                    f"{folder}"
                )


def _with_partitions(
    spark: SparkSession, rows: DataFrame, version: TableVersion, schema: StructType
) -> DataFrame:
    """A file that is not found in the log fails the job, rather than lose or gain rows."""
    files = pa.table({_FILE: list(map(_path, version.files)), **version.partitions})
    fields = [StructField(_FILE, StringType()), *(schema[name] for name in version.partitions)]
    known = spark.createDataFrame(files, StructType(fields))
    joined = rows.join(sql.broadcast(known), rows[_FILE] == known[_FILE], "left")
    problem = sql.concat(rows[_FILE], sql.lit(" is not in the Delta table's log"))
    return joined.where(sql.assert_true(known[_FILE].isNotNull(), problem).isNull()).drop(
        known[_FILE]
    )


def _deleted_rows(spark: SparkSession, version: TableVersion) -> DataFrame:
    numbers = pa.array(version.deleted.values(), pa.list_(pa.int64()))
    files = spark.createDataFrame(pa.table({_FILE: [*map(_path, version.deleted)], _ROW: numbers}))
    return files.withColumn(_ROW, sql.explode(_ROW))


def _path(location: str) -> str:
    return posixpath.normpath(re.sub(_SCHEME_AND_HOST, "", location))


def _path_of(uri: Column) -> Column:
    """As `_path` spells it. `url_decode` is meant for forms, in which a plus is a space."""
    path = sql.regexp_replace(uri, _SCHEME_AND_HOST, "")
    return sql.url_decode(sql.replace(path, sql.lit("+"), sql.lit("%2B")))


def _plain_type(kind: Any, physical: bool) -> Any:
    """A type of the log's schema, without metadata, and with fields named as files have them."""
    if not isinstance(kind, dict):
        return kind
    if kind["type"] != "struct":
        return {key: _plain_type(value, physical) for key, value in kind.items()}
    fields = [
        {
            "name": each["metadata"]["delta.columnMapping.physicalName"]
            if physical
            else each["name"],
            "type": _plain_type(each["type"], physical),
        }
        for each in kind["fields"]
    ]
    return {"type": "struct", "fields": fields}
