"""What an executor does with one text file: turn each of its rows into a JSON message."""

from collections.abc import Iterator
from itertools import islice

import pyarrow as pa

from headrace.pipeline.bulk.csv_files import CsvFile
from headrace.pipeline.bulk.text_files import Reading, TextFile
from headrace.pipeline.decoding import bodies
from headrace.spark.slices import Batches

SCHEMA = pa.schema([("value", pa.string()), ("note", pa.string())])

_CHUNK_LINES = 5000


def read_text_file(path: str, format: str, reading: Reading, batches: Batches) -> Batches:
    """The input is one row, which has the file's `content` unless the file is local."""
    for batch in batches:
        if not len(batch):
            continue
        file = TextFile(
            path, batch["content"][0].as_py() if "content" in batch.schema.names else None
        )
        if format == "jsonl":
            chunks = json_lines(file, reading)
        else:
            table = CsvFile.examine(file, reading)
            notes = pa.array([f"{path}: {note}" for note in table.notes()], pa.string())
            yield pa.record_batch([pa.nulls(len(notes), pa.string()), notes], SCHEMA)
            chunks = table.messages()
        for values in chunks:
            yield pa.record_batch([values, pa.nulls(len(values), pa.string())], SCHEMA)


def json_lines(file: TextFile, reading: Reading) -> Iterator[pa.Array]:
    """Each line as it is, once it is known to be one JSON object."""
    with file.open(file.encoding(reading.encoding)) as text:
        stripped = (
            (number, line.strip(" \t\r\n\ufeff\x1a")) for number, line in enumerate(text, 1)
        )
        numbered = ((number, line) for number, line in stripped if line)
        while chunk := list(islice(numbered, _CHUNK_LINES)):
            numbers, lines = zip(*chunk, strict=True)
            values, reasons = pa.array(lines, pa.string()), dict[int, str]()
            bodies.json_objects(values.cast(pa.binary()), reasons)
            if reasons:
                problem = reasons[min(reasons)].replace("the body", "this line", 1)
                raise file.error(
                    f"{problem}; JSON Lines has one object a line", numbers[min(reasons)]
                )
            yield values
