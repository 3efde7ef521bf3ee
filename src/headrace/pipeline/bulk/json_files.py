"""Reading a file of JSON objects: one on each line, or all in one array."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO

import pyarrow as pa

from headrace.pipeline.bulk.text_files import ReadOptions, TextFile
from headrace.pipeline.decoding import bodies

_CHUNK_OBJECTS = 5000
_CHUNK_CHARACTERS = 2**20
_MAX_ITEM_CHARACTERS = 2**27
_BLANKS = " \t\r\n\ufeff\x1a"
_NOT_BLANK = re.compile(f"[^{_BLANKS}]")
_LINE_BREAK = re.compile(r"[\r\n][ \t\r\n]*")  # JSON allows none inside a string.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str)

Numbered = Iterator[tuple[int, str]]
"""Pieces of JSON, each after the number of the line on which it begins."""


def json_objects(file: TextFile, options: ReadOptions) -> Iterator[pa.Array]:
    """Each line or item as it is written, once it is known to be one JSON object."""
    encoding = file.encoding(options.encoding)
    with file.open(encoding) as text:
        is_array = _Cursor(text, file).peek() == "["
    with file.open(encoding) as text:
        numbered = _items(_Cursor(text, file)) if is_array else _lines(text)
        while chunk := list(islice(numbered, _CHUNK_OBJECTS)):
            numbers, pieces = zip(*chunk, strict=True)
            values, reasons = pa.array(pieces, pa.string()), dict[int, str]()
            bodies.json_objects(values.cast(pa.binary()), reasons)
            if reasons:
                row = min(reasons)
                problem = reasons[row].replace("the body", "this item" if is_array else "this line")
                hint = "" if is_array else "; JSON Lines has one object a line"
                raise file.error(problem + hint, numbers[row])
            yield values


class _Cursor:
    """A place in a file of JSON, of which only a part is in memory."""

    def __init__(self, source: IO[str], file: TextFile) -> None:
        self.file = file
        self.line = 1
        self._source = source
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> str:
        while True:
            try:
                return self._advance(_DECODER.raw_decode(self._text, self._at)[1])
            except RecursionError:
                raise self.file.error("this item is nested too deeply", self.line) from None
            except json.JSONDecodeError as error:
                # The value may only be cut short by the end of what has been read.
                line = self.line + self._text.count("\n", self._at, error.pos)
                if len(self._text) - self._at > _MAX_ITEM_CHARACTERS or not self._read_more():
                    raise self.file.error(f"this is not valid JSON ({error.msg})", line) from None

    def _advance(self, to: int) -> str:
        passed, self._at = self._text[self._at : to], to
        self.line += passed.count("\n")
        return passed

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        more = self._source.read(max(_CHUNK_CHARACTERS, len(rest)))
        self._text, self._at = rest + more, 0
        return bool(more)


def _lines(text: IO[str]) -> Numbered:
    stripped = ((number, line.strip(_BLANKS)) for number, line in enumerate(text, 1))
    return ((number, line) for number, line in stripped if line)


def _items(cursor: _Cursor) -> Numbered:
    cursor.skip("[")
    while not cursor.skip("]"):
        if not cursor.peek():
            raise cursor.file.error("the array is never closed; the file may be cut short")
        yield cursor.line, _LINE_BREAK.sub("", cursor.value())
        if not cursor.skip(",") and cursor.peek() not in ("]", ""):
            raise cursor.file.error("a comma is missing before this item", cursor.line)
    if cursor.peek():
        problem = "more follows the array; give one array, or one object a line"
        raise cursor.file.error(problem, cursor.line)
