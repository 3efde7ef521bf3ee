"""Where a pipeline's rows go: a `parquet` folder, a `delta` table or a `queue`.

Each sink of a spec becomes a `Target`. A batch is staged in every target before it is committed in
any, and a target that is given the same batch again keeps one copy of its rows. `delta_features`
refuses the Delta tables whose rules a pipeline cannot uphold.
"""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from headrace.errors import HeadraceError
from headrace.spark.claims import Progress


class Incompatible(HeadraceError):
    """The table that is there cannot take the pipeline's rows as they are now."""


class Target(Protocol):
    """What a run needs from each kind of sink."""

    def check_access(self) -> None: ...

    def check_schema(self, schema: StructType) -> None:
        """Raises `Incompatible`."""

    def recover(self, held: bool) -> None:
        """Tidy up after a killed run. Unless the reader is `held`, another may be at work."""

    def stage(self, rows: DataFrame) -> Any:
        """Write where nobody looks. The result has the number of `rows`."""

    def discard(self, staged: Any) -> None: ...

    def commit(self, staged: Any, batch: Progress, again: bool) -> None:
        """Durably, and so that each row is there once even if this batch was committed before."""


@runtime_checkable
class TableTarget(Protocol):
    """A target that keeps its rows, so that it can also be rebuilt and compacted."""

    def check_rebuild(self, force: bool) -> None:
        """Raises if the table may not be replaced."""

    def rebuild(
        self,
        rows: Callable[[bool], DataFrame],
        done: Progress,
        open_batch: Progress | None,
        force: bool,
    ) -> Callable[[], int]:
        """Stage new content. Returns what puts it in place, and gives the number of rows.

        `done` is the last batch that every sink has.
        `rows` is told whether to include the batch that is open, which the next run does again.
        """

    def compact(self, open_batch: Progress | None) -> tuple[int, int]:
        """Merge small files. Returns how many files there were, and are."""


def check_evolution(
    table: StructType, table_partitions: list[str], rows: StructType, partitions: list[str]
) -> None:
    """A column may be added. Nothing else may change."""
    if table_partitions != partitions:
        old, new = (", ".join(each) or "nothing" for each in (table_partitions, partitions))
        raise Incompatible(f"the table is partitioned by {old}, and the pipeline now by {new}")
    kinds = {field.name: field.dataType.simpleString() for field in rows}
    for field in table:
        old = field.dataType.simpleString()
        if field.name not in kinds:
            raise Incompatible(
                f"the table has the column {field.name}, which the rows now lack (if another "
                "writer added it, add it to this pipeline too)"
            )
        if kinds[field.name] != old:
            raise Incompatible(f"{field.name} is {old} in the table, and now {kinds[field.name]}")
