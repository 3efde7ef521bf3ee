"""A CSV file as columns. It is read twice: once to check all of it, and once to use it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from headrace.pipeline.bulk.csv_layout import Layout, find_layout, records
from headrace.pipeline.bulk.csv_numbers import Evidence, as_plain_numbers, decimal_marks
from headrace.pipeline.bulk.text_files import Reading, TextFile
from headrace.spelling import suggestion

_CHUNK_ROWS = 5000


@dataclass(frozen=True)
class CsvFile:
    file: TextFile
    layout: Layout
    names: dict[int, str]  # By position. Columns with neither a name nor a value are left out.
    marks: dict[str, str]  # The decimal mark of each column that is numbers.

    @classmethod
    def examine(cls, file: TextFile, reading: Reading) -> "CsvFile":
        layout = find_layout(file, reading)
        names = {index: name for index, name in enumerate(layout.names) if name}
        for name in set(reading.text) - set(layout.names):
            raise file.error(f"--text: there is no column {name}; {suggestion(name, layout.names)}")
        evidence = [Evidence() for _ in layout.names]
        for columns in _chunks(file, layout):
            for index, cells in enumerate(columns):
                evidence[index].add(cells)
                if cells.null_count < len(cells):
                    names.setdefault(index, f"column{index + 1}")
        candidates = {
            name: evidence[index] for index, name in names.items() if name not in reading.text
        }
        marks = decimal_marks(file, candidates, layout.delimiter, reading.decimal)
        return cls(file, layout, dict(sorted(names.items())), marks)

    def notes(self) -> list[str]:
        """What was guessed, for the user to see."""
        notes = []
        if self.layout.encoding == "cp1252":
            notes.append("read as Windows-1252; if that is wrong, use --encoding")
        if self.layout.title_rows:
            notes.append(f"skipped what stands above the header on line {self.layout.header_line}")
        if "," in self.marks.values():
            notes.append("read commas as decimal marks")
        return notes

    def chunks(self) -> Iterator[dict[str, pa.Array]]:
        """Text columns, with the numbers spelled plainly and empty cells null."""
        for columns in _chunks(self.file, self.layout):
            named = {name: columns[index] for index, name in self.names.items()}
            yield named | {
                name: as_plain_numbers(named[name], mark) for name, mark in self.marks.items()
            }

    def messages(self) -> Iterator[pa.Array]:
        for columns in self.chunks():
            parts: list[object] = []
            for name, cells in columns.items():
                values = cells if name in self.marks else _json_strings(cells)
                opening = "," if parts else "{"
                parts += [
                    f"{opening}{json.dumps(name, ensure_ascii=False)}:",
                    values.fill_null("null"),
                ]
            yield pc.binary_join_element_wise(*parts, "}", "")


def _chunks(file: TextFile, layout: Layout) -> Iterator[list[pa.Array]]:
    rows = _rows(file, layout)
    while chunk := list(islice(rows, _CHUNK_ROWS)):
        columns = [pa.array(cells, pa.string()) for cells in zip(*chunk, strict=True)]
        yield [pc.if_else(pc.equal(cells, ""), None, cells) for cells in columns]


def _rows(file: TextFile, layout: Layout) -> Iterator[list[str]]:
    width = len(layout.names)
    named = max((index for index, name in enumerate(layout.names, 1) if name), default=0)
    with file.open(layout.encoding) as text:
        for _ in islice(text, layout.header_line):
            pass
        for line, cells in records(text, layout.delimiter, file, layout.header_line, layout.padded):
            if len(cells) != width:
                if len(cells) < named or any(cells[width:]):
                    raise file.error(
                        f"this row has {len(cells)} fields, and the header has {width}; mend the "
                        "row, or check --delimiter and --header-row",
                        line,
                    )
                cells = (cells + [""] * width)[:width]
            # Files that were joined repeat their header. One word proves nothing.
            if cells != layout.names or named < 2 or not layout.header_line:
                yield cells


def _json_strings(cells: pa.Array) -> pa.Array:
    distinct = cells.dictionary_encode()
    quoted = list(map(json.encoder.encode_basestring, distinct.dictionary.to_pylist()))
    return pa.array(quoted, pa.string()).take(distinct.indices)
