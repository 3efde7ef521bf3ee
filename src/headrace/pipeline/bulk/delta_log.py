"""What a Delta table's log says that the table holds."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import InvalidArgument
from headrace.pipeline.delta_paths import openable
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


@dataclass(frozen=True)
class Snapshot:
    """A table's latest version."""

    schema: dict[str, Any]
    is_mapped: bool  # Files store the columns under names of their own.
    files: list[str]
    partitions: dict[str, pa.Array]  # Each partition column's value for each file.
    deleted: dict[str, pa.Array]  # The numbers of a file's rows that its deletion vector hides.

    @classmethod
    def read(cls, folder: str) -> "Snapshot":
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
