"""A Delta table, without Delta's jars: executors write Parquet, and the driver commits it."""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from deltalake import CommitProperties, DeltaTable, Schema, Transaction
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction, create_table_with_add_actions
from pyarrow import parquet
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from headrace.errors import HeadraceError
from headrace.fsync import sync_path
from headrace.pipeline.file_set import FileSet, Staged, batch_label
from headrace.pipeline.locations import is_local
from headrace.pipeline.sinks import Incompatible, check_evolution
from headrace.pipeline.sinks.parquet import partition_values
from headrace.spark.claims import Progress


class DeltaTarget:
    def __init__(self, files: FileSet, partition_by: list[str], schema: StructType) -> None:
        self.files = files
        self.partition_by = partition_by
        self.recover = files.recover
        self.discard = files.discard
        self._schema = schema
        self._synced: set[Path] = set()

    def check_access(self) -> None:
        self.files.check_access()
        with self._explained():
            self._table()
            self._delta_schema()

    def check_schema(self, schema: StructType) -> None:
        with self._explained():
            if (table := self._table()) is None:
                return
            existing = StructType.fromJson(json.loads(table.schema().to_json()))
            check_evolution(existing, table.metadata().partition_columns, schema, self.partition_by)
            # Files are added as they are, so nothing that Delta would enforce on them may be set.
            rules = [key for key in table.metadata().configuration if key.startswith(_ENFORCED)]
            rules += [f"{field.name} NOT NULL" for field in existing if not field.nullable]
        if rules:
            raise Incompatible(f"the table has {rules[0]}, which the pipeline cannot uphold")

    def stage(self, rows: DataFrame) -> Staged:
        return self.files.stage(rows, self.partition_by)

    def commit(self, staged: Staged, batch: Progress, again: bool) -> None:
        with self._explained():
            if again and self._has(batch):
                self.discard(staged)
            else:
                added = self.files.publish(staged, batch_label(batch), again)
                self._commit(added, "append", [Transaction(_application(batch), batch.number)])
        self._sync_log()

    def rebuild(
        self, rows: Callable[[bool], DataFrame], open_batch: Progress | None
    ) -> Callable[[], int]:
        """An open batch that is already in the table will be skipped later, so it stays in."""
        with self._explained():
            staged = self.stage(rows(open_batch is not None and self._has(open_batch)))

        def replace() -> int:
            added = self.files.publish(staged, f"rebuilt-{secrets.token_hex(5)}", again=False)
            with self._explained():
                self._commit(added, "overwrite", [])
            self._sync_log()
            return staged.rows

        return replace

    def compact(self, open_batch: Progress | None) -> tuple[int, int]:
        with self._explained():
            if (table := self._table()) is None:
                return 0, 0
            before = len(table.file_uris())
            table.optimize.compact()
            after = table.file_uris()
        if is_local(self.files.folder):
            for path in Path(self.files.folder).rglob("*"):
                sync_path(path)
            sync_path(self.files.folder)
        return before, len(after)

    def _table(self) -> DeltaTable | None:
        folder = self.files.folder
        if is_local(folder) and not Path(folder, "_delta_log").exists():
            return None
        return DeltaTable(folder) if DeltaTable.is_deltatable(folder) else None

    def _has(self, batch: Progress) -> bool:
        """deltalake records transactions, and leaves it to us to look at them."""
        table = self._table()
        return (
            table is not None
            and (table.transaction_version(_application(batch)) or 0) >= batch.number
        )

    def _delta_schema(self) -> Schema:
        return Schema.from_json(self._schema.toNullable().json())

    def _commit(
        self, files: dict[str, int], mode: Literal["append", "overwrite"], marks: list[Transaction]
    ) -> None:
        now_ms, schema = int(time.time() * 1000), self._delta_schema()
        actions = [
            AddAction(path, size, partition_values(path), now_ms, True, self._statistics(path))
            for path, size in files.items()
        ]
        properties = CommitProperties(app_transactions=marks)
        table = self._table()
        if table is None or mode == "overwrite":
            create_table_with_add_actions(
                self.files.folder,
                schema,
                actions,
                "error" if table is None else mode,
                self.partition_by,
                commit_properties=properties,
            )
            return
        known = {field.name for field in table.schema().fields}
        if added := [field for field in schema.fields if field.name not in known]:
            table.alter.add_columns(added)
        table.create_write_transaction(
            [*actions], mode, table.schema(), self.partition_by, commit_properties=properties
        )

    def _statistics(self, path: str) -> str:
        if not is_local(self.files.folder):
            return "{}"
        return json.dumps(
            {"numRecords": parquet.read_metadata(f"{self.files.folder}/{path}").num_rows}
        )

    def _sync_log(self) -> None:
        if is_local(self.files.folder):
            log = Path(self.files.folder, "_delta_log")
            entries = set(log.iterdir())
            for path in (*(entries - self._synced), log, log.parent):
                sync_path(path)
            self._synced = entries - {log / "_last_checkpoint"}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (DeltaError, ValueError) as error:
            raise HeadraceError(f"the Delta table {self.files.folder}: {error}") from error


_ENFORCED = ("delta.constraints.", "delta.columnMapping.")


def _application(batch: Progress) -> str:
    return f"headrace:{batch.epoch:016x}"
