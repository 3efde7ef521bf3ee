"""What an executor does with one text file: sample it, or turn its rows into JSON messages.

A task's input is one row, which has the file's `content` unless the file is local.
"""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from headrace.pipeline.bulk.csv_files import CsvFile
from headrace.pipeline.bulk.json_files import json_objects
from headrace.pipeline.bulk.text_files import ReadOptions, TextFile
from headrace.spark.arrow import Batches

SCHEMA = pa.schema([("value", pa.string()), ("note", pa.string())])


def sample_text_file(file: TextFile, number: int, batches: Batches) -> Batches:
    for given in _with_content(file, batches):
        yield pa.record_batch({"number": [number], "sample": [given.sample()]})


def read_text_file(file: TextFile, format: str, options: ReadOptions, batches: Batches) -> Batches:
    for given in _with_content(file, batches):
        if format == "jsonl":
            chunks = json_objects(given, options)
        else:
            table = CsvFile.examine(given, options)
            path = given.path.encode(errors="replace").decode()  # It need not be UTF-8.
            notes = pa.array([f"{path}: {note}" for note in table.notes()], pa.string())
            yield pa.record_batch([pa.nulls(len(notes), pa.string()), notes], SCHEMA)
            chunks = table.messages()
        for values in chunks:
            yield pa.record_batch([values, pa.nulls(len(values), pa.string())], SCHEMA)


def _with_content(file: TextFile, batches: Batches) -> Iterator[TextFile]:
    for batch in filter(len, batches):
        is_remote = "content" in batch.schema.names
        yield replace(file, content=batch["content"][0].as_py()) if is_remote else file
