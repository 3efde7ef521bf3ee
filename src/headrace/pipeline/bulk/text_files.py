"""Opening a text file that people saved: compressed or not, in whatever encoding."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from headrace.errors import InvalidArgument
from headrace.text import evident_encoding

_CHUNK_BYTES = 2**20
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe1-\xef][\x80-\xbf]{2}")


@dataclass(frozen=True)
class Reading:
    """What the user has settled. None leaves it to be worked out from the file."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header_row: int | None = None
    columns: tuple[str, ...] = ()  # For a file without a header.
    text: tuple[str, ...] = ()  # Columns that are never numbers.


@dataclass(frozen=True)
class TextFile:
    path: str
    content: bytes | None = None  # Given if the file is not on a local disk.

    @contextmanager
    def open(self, encoding: str) -> Iterator[IO[str]]:
        try:
            with self._binary() as binary:
                yield io.TextIOWrapper(binary, encoding, newline="")
        except UnicodeError:
            raise self.error(f"this is not {encoding}; name its encoding with --encoding") from None

    def encoding(self, chosen: str | None) -> str:
        """UTF-8 if all of the file is, and otherwise what Windows saves."""
        if chosen:
            try:
                name = codecs.lookup(chosen).name
            except LookupError:
                raise InvalidArgument(f"--encoding: {chosen!r} is not an encoding") from None
            return "utf-8-sig" if name == "utf-8" else name
        with self._binary() as binary:
            chunk = binary.read(_CHUNK_BYTES)
            if evident := evident_encoding(chunk):
                return evident
            if b"\0" in chunk[:1024]:
                raise self.error("this is not a text file; save a spreadsheet as CSV first")
            decoder, valid, has_utf8 = codecs.getincrementaldecoder("utf-8")(), True, False
            while True:
                has_utf8 = has_utf8 or (not chunk.isascii() and bool(_UTF8_CHARACTER.search(chunk)))
                try:
                    decoder.decode(chunk, final=not chunk)
                except UnicodeDecodeError:
                    valid = False
                if not chunk:
                    break
                chunk = binary.read(_CHUNK_BYTES)
        if has_utf8 and not valid:
            raise self.error("only part of this is UTF-8; name its encoding with --encoding")
        return "utf-8" if valid else "cp1252"

    def error(self, problem: str, line: int | None = None) -> InvalidArgument:
        return InvalidArgument(f"{self.path}{f':{line}' if line else ''}: {problem}")

    @contextmanager
    def _binary(self) -> Iterator[IO[bytes]]:
        try:
            with (
                Path(self.path).open("rb")
                if self.content is None
                else io.BytesIO(self.content) as raw
            ):
                yield (
                    cast(IO[bytes], gzip.GzipFile(fileobj=raw))
                    if self.path.lower().endswith(".gz")
                    else raw
                )
        except FileNotFoundError:
            raise self.error(
                "an executor cannot see this file; put it where they all can"
            ) from None
        except (OSError, EOFError) as error:
            raise self.error(getattr(error, "strerror", None) or str(error)) from None
