"""The Parquet sink: a folder of files that any reader can open as it is."""

import secrets
from collections.abc import Callable
from urllib.parse import unquote

from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from headrace.pipeline.output_files import OutputFiles, StagedFiles, batch_label
from headrace.pipeline.sinks import check_evolution
from headrace.spark.claims import Progress

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_SMALL_FILE_BYTES = 32 * 2**20
_MERGED_FILE_BYTES = 128 * 2**20


class ParquetTarget:
    """Names files after their batch, so that a repeat replaces them. The archive is one too."""

    def __init__(self, files: OutputFiles, partition_by: list[str]) -> None:
        self.files = files
        self.partition_by = partition_by
        self.check_access = files.check_access
        self.recover = files.recover
        self.discard = files.discard

    def check_schema(self, schema: StructType) -> None:
        paths = [
            path
            for path in self.files.storage.files(self.files.folder)
            if path.endswith(".parquet")
        ]
        if paths:
            # Columns are only ever added, so the first and the last few files show them all.
            by_name = sorted(paths, key=lambda path: path.rpartition("/")[2])
            table = self.files.read({*by_name[:3], *by_name[-3:]}).schema
            check_evolution(table, list(partition_values(by_name[-1])), schema, self.partition_by)

    def stage(self, rows: DataFrame) -> StagedFiles:
        return self.files.stage(rows, self.partition_by)

    def commit(self, staged: StagedFiles, batch: Progress, again: bool) -> None:
        self.files.publish(staged, batch_label(batch), again)

    def check_rebuild(self, force: bool) -> None:
        """Only this pipeline's files are replaced, so no other writer loses any."""

    def rebuild(
        self,
        rows: Callable[[bool], DataFrame],
        done: Progress,
        open_batch: Progress | None,
        force: bool,
    ) -> Callable[[], int]:
        staged = self.stage(rows(False))

        def replace() -> int:
            self.files.swap(self.files.own(), staged, _merged_label())
            return staged.rows

        return replace

    def compact(self, open_batch: Progress | None) -> tuple[int, int]:
        own = self.files.own()
        unsettled = self.files.own(batch_label(open_batch) + "-") if open_batch else {}
        by_folder: dict[str, list[str]] = {}
        for path, size in own.items():
            if size < _SMALL_FILE_BYTES and path not in unsettled:
                by_folder.setdefault(path[: path.rfind("/") + 1], []).append(path)
        for folder, paths in by_folder.items():
            if len(paths) > 1:
                count = 1 + sum(own[path] for path in paths) // _MERGED_FILE_BYTES
                staged = self.files.stage(self.files.read(paths).coalesce(count))
                self.files.swap(paths, staged, _merged_label(), within=folder)
        return len(own), len(self.files.own())


def partition_values(path: str) -> dict[str, str | None]:
    pairs = [folder.partition("=") for folder in path.split("/")[:-1]]
    return {
        unquote(name): None if value == NULL_PARTITION else unquote(value)
        for name, equals, value in pairs
        if equals
    }


def _merged_label() -> str:
    return f"{0:016x}-{secrets.token_hex(5)}"  # Sorts before every batch, as older rows should.
