"""The Delta sink, without Delta's jars: executors write Parquet, and the driver commits it."""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, Schema, Transaction, write_deltalake
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction, create_table_with_add_actions
from pyarrow import parquet
from pyspark.sql import DataFrame
from pyspark.sql.types import BooleanType, StructField, StructType

from headrace.errors import HeadraceError
from headrace.fsync import sync_path
from headrace.pipeline.locations import is_local, misread_part, openable
from headrace.pipeline.output_files import OutputFiles, StagedFiles, batch_label
from headrace.pipeline.sinks import check_evolution, delta_features
from headrace.pipeline.sinks.parquet import partition_values
from headrace.pipeline.storage import LocalStorage
from headrace.spark.claims import Progress


class DeltaTarget:
    """Commits each batch with its number as a transaction, by which it knows a repeat."""

    def __init__(self, files: OutputFiles, partition_by: list[str], schema: StructType) -> None:
        self.files = files
        self.partition_by = partition_by
        self.recover = files.recover
        self.discard = files.discard
        self._schema = schema.toNullable()
        self._synced: set[Path] = set()

    def check_access(self) -> None:
        self.files.check_access()
        with self._opened() as table:
            _delta_schema(self._schema)
            if table:
                delta_features.check_upheld(table, self._schema)

    def check_schema(self, schema: StructType) -> None:
        with self._opened() as table:
            if table:
                existing, partitions = (
                    delta_features.schema_of(table),
                    table.metadata().partition_columns,
                )
                check_evolution(existing, partitions, schema, self.partition_by)

    def has_rows(self) -> bool:
        with self._opened() as table:
            return bool(table and table.file_uris())

    def has(self, batch: Progress) -> bool:
        with self._opened() as table:
            return _has(table, batch)

    def stage(self, rows: DataFrame) -> StagedFiles:
        return self.files.stage(rows, self.partition_by)

    def commit(self, staged: StagedFiles, batch: Progress, again: bool) -> None:
        with self._opened() as table:
            if again and _has(table, batch):
                self.discard(staged)
            else:
                if table:  # Someone may have set a rule since the run began.
                    delta_features.check_upheld(table, self._schema)
                added = self.files.publish(staged, batch_label(batch), again)
                self._append(table, added, [_mark(batch)])
        self._sync_log()

    def check_rebuild(self, force: bool) -> None:
        with self._opened() as table:
            if table:
                self._check_replaceable(table, force)

    def rebuild(
        self,
        rows: Callable[[bool], DataFrame],
        done: Progress,
        open_batch: Progress | None,
        force: bool,
    ) -> Callable[[], int]:
        """An open batch that is already in the table will be skipped later, so it stays in."""
        staged = self.stage(rows(open_batch is not None and self.has(open_batch)))

        def replace() -> int:
            with self._opened() as table:
                if table:  # Another writer may have come while the rows were staged.
                    self._check_replaceable(table, force)
                added = self.files.publish(staged, f"rebuilt-{secrets.token_hex(5)}", again=False)
                marks = [] if not done.number or _has(table, done) else [_mark(done)]
                if table:
                    self._overwrite(table, added, marks)
                else:
                    self._append(None, added, marks)
            self._sync_log()
            return staged.rows

        return replace

    def compact(self, open_batch: Progress | None) -> tuple[int, int]:
        with self._opened() as table:
            if table is None:
                return 0, 0
            if part := misread_part(self.files.folder):
                raise HeadraceError(
                    f"deltalake cannot compact {self.files.folder}, since its path has {part!r}; "
                    "move the table, or rebuild it"
                )
            before = len(table.file_uris())
            table.optimize.compact()
            _note_merged_files(table, self.files)
            after = len(table.file_uris())
        if is_local(self.files.folder):
            for path in Path(self.files.folder).rglob("*"):
                sync_path(path)
            sync_path(self.files.folder)
        return before, after

    def _check_replaceable(self, table: DeltaTable, force: bool) -> None:
        if delta_features.is_append_only(table):
            raise HeadraceError(
                "the table is append-only; unset delta.appendOnly, or rebuild into a new path"
            )
        if not (force or _has_only_own_rows(table, self.files)):
            raise HeadraceError(
                "some of the table's rows may come from another writer, and a rebuild would delete "
                "them; rebuild into a new path, or pass --force to replace the whole table"
            )

    def _append(
        self, table: DeltaTable | None, files: dict[str, int], marks: list[Transaction]
    ) -> None:
        if table is None:
            self._create()
            with self._opened() as created:
                assert created is not None
                self._append(created, files, marks)
            return
        known = {field.name for field in table.schema().fields}
        if added := [each for each in _delta_schema(self._schema).fields if each.name not in known]:
            table.alter.add_columns(added)
        table.create_write_transaction(
            [*self._actions(files)],
            "append",
            table.schema(),
            self.partition_by,
            commit_properties=CommitProperties(app_transactions=marks),
        )

    def _create(self) -> None:
        """Without rows, so that it does no harm if another pipeline is a moment faster."""
        if is_local(self.files.folder):
            LocalStorage().make_folder(Path(self.files.folder, "_delta_log"))
        with openable(self.files.folder) as location:
            try:
                create_table_with_add_actions(
                    location,
                    _delta_schema(self._schema),
                    [],
                    "error",
                    self.partition_by,
                    commit_properties=CommitProperties(max_commit_retries=0),
                )
            except DeltaError:
                if not DeltaTable.is_deltatable(location):
                    raise
        self.check_schema(self._schema)

    def _overwrite(
        self, table: DeltaTable, files: dict[str, int], marks: list[Transaction]
    ) -> None:
        """Only the rows and columns change. The table keeps its id, properties and comments."""
        comments = {field.name: field.metadata for field in delta_features.schema_of(table)}
        schema = StructType(
            [
                StructField(
                    each.name, each.dataType, True, each.metadata | comments.get(each.name, {})
                )
                for each in self._schema
            ]
        )
        delta_features.allow_types(table, schema)
        if table.metadata().partition_columns != self.partition_by:
            self._repartition(table, schema)
        table.create_write_transaction(
            [*self._actions(files)],
            "overwrite",
            _delta_schema(schema),
            self.partition_by,
            commit_properties=CommitProperties(app_transactions=marks),
        )

    def _repartition(self, table: DeltaTable, schema: StructType) -> None:
        """deltalake changes the partitioning only in a write of its own, which empties the table.

        If the rows never follow, the extra column makes the next run ask for another rebuild.
        """
        marked = StructType([*schema, StructField("unfinished_rebuild", BooleanType())])
        write_deltalake(
            table,
            pa.schema(_delta_schema(marked).to_arrow()).empty_table(),
            partition_by=self.partition_by,
            mode="overwrite",
            schema_mode="overwrite",
        )

    def _actions(self, files: dict[str, int]) -> list[AddAction]:
        now_ms = int(time.time() * 1000)
        return [
            AddAction(path, size, partition_values(path), now_ms, True, self._statistics(path))
            for path, size in files.items()
        ]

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
                with suppress(FileNotFoundError):  # It was another writer's draft.
                    sync_path(path)
            self._synced = entries - {log / "_last_checkpoint"}

    @contextmanager
    def _opened(self) -> Iterator[DeltaTable | None]:
        """The table's latest version, or None if there is no table yet."""
        folder = self.files.folder
        try:
            with openable(folder) as location:
                has_log = not is_local(folder) or Path(folder, "_delta_log").exists()
                exists = has_log and DeltaTable.is_deltatable(location)
                yield DeltaTable(location) if exists else None
        except (DeltaError, ValueError) as error:
            if isinstance(error, HeadraceError):
                raise
            raise HeadraceError(f"the Delta table {folder}: {error}") from error


def _has(table: DeltaTable | None, batch: Progress) -> bool:
    """deltalake records transactions, and leaves it to us to look at them."""
    return (
        table is not None and (table.transaction_version(_application(batch)) or 0) >= batch.number
    )


def _mark(batch: Progress) -> Transaction:
    return Transaction(_application(batch), batch.number)


def _delta_schema(schema: StructType) -> Schema:
    return Schema.from_json(schema.json())


def _application(batch: Progress) -> str:
    return f"headrace:{batch.epoch:016x}"


def _has_only_own_rows(table: DeltaTable, files: OutputFiles) -> bool:
    """Whether all of a table's rows are this pipeline's. False if the log is too short to tell.

    A file's name says which pipeline wrote it. Compaction gives files other names, so those are
    traced back through the log to the files that they were merged from.
    """
    noted = set(json.loads(files.storage.read(_note_path(files)) or "[]"))

    def unexplained(names: set[str]) -> set[str]:
        return {name for name in names - noted if not files.is_own(name)}

    pending = unexplained(_live_names(table))
    for version in range(table.version(), -1, -1):
        entry = pending and files.storage.read(f"{files.folder}/_delta_log/{version:020}.json")
        if not entry:
            break
        actions = [json.loads(line) for line in entry.splitlines() if line.strip()]
        added = [each["add"] for each in actions if "add" in each]
        if origins := [each for each in added if _name(each["path"]) in pending]:
            if any(each["dataChange"] for each in origins):
                return False
            merged = {_name(each["remove"]["path"]) for each in actions if "remove" in each}
            pending = pending - {_name(each["path"]) for each in origins} | unexplained(merged)
    return not pending


def _note_merged_files(table: DeltaTable, files: OutputFiles) -> None:
    """The log expires, so after its own compaction a pipeline notes which files it merged."""
    if _has_only_own_rows(table, files):
        merged = sorted(name for name in _live_names(table) if not files.is_own(name))
        files.storage.write(_note_path(files), json.dumps(merged).encode())


def _note_path(files: OutputFiles) -> str:
    """Readers and vacuums pass over a folder whose name begins with an underscore."""
    return f"{files.folder}/_headrace/{files.tag}.json"


def _live_names(table: DeltaTable) -> set[str]:
    return set(map(_name, table.file_uris()))


def _name(path: str) -> str:
    return unquote(path.rpartition("/")[2])
