"""A pipeline's record of the last batch that all its sinks have. Part of the storage format."""

import json
from dataclasses import asdict, dataclass, field

from pyspark.sql import SparkSession

from headrace.errors import CheckpointMismatch
from headrace.pipeline.storage import storage_for
from headrace.spark.claims import Progress

_VERSION = 1


@dataclass(frozen=True)
class Saved:
    queue: str
    reader: str
    epoch: int = 0
    number: int = 0
    dedupe_keys: list[str] = field(default_factory=list)  # With their types.
    archive: str | None = None  # Set only if every batch so far is in it.

    @property
    def progress(self) -> Progress:
        return Progress(self.epoch, self.number)


class Checkpoint:
    def __init__(self, spark: SparkSession, folder: str) -> None:
        self.folder = folder
        self.storage = storage_for(spark, folder)
        self._path = folder + "/progress.json"

    def load(self) -> Saved | None:
        if (data := self.storage.read(self._path)) is None:
            return None
        try:
            content = json.loads(data)
            if content.pop("version") > _VERSION:
                raise CheckpointMismatch(f"{self._path} was written by a newer Headrace")
            return Saved(**content)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise CheckpointMismatch(
                f"{self._path} is damaged; `headrace pipeline reset` makes a new one"
            ) from None

    def save(self, saved: Saved) -> None:
        self.storage.write(self._path, json.dumps({"version": _VERSION, **asdict(saved)}).encode())
