"""Splitting a file into bodies, whatever saved it and however it arrives."""

import codecs
import io

import pytest

from headrace.cli.messages import batches_of_lines
from headrace.errors import InvalidArgument


class Pipe(io.BytesIO):
    def __init__(self, data, step):
        super().__init__(data)
        self._step = step

    def read1(self, size):
        return super().read1(self._step)


def lines(data, step=2**20):
    return [line for batch in batches_of_lines(Pipe(data, step), "file") for line in batch]


@pytest.mark.parametrize("step", [1, 2, 5, 2**20])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_endings_and_blank_lines_are_dropped(encoding, ending, step):
    text = "\ufeff" + ending.join(["one", "", " two ", " \t", "drei 📦"])
    assert lines(text.encode(encoding), step) == [b"one", b" two ", "drei 📦".encode()]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_is_recognised_without_a_mark(encoding):
    assert lines("one\r\ntwo\r\n".encode(encoding)) == [b"one", b"two"]


def test_other_bytes_pass_unchanged():
    assert lines(b"caf\xe9\na\rb\x0c\n\xff") == [b"caf\xe9", b"a\rb\x0c", b"\xff"]


@pytest.mark.parametrize("data", [b"", b"\n\r\n", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_an_empty_file_has_no_lines(data):
    assert lines(data) == []


def test_a_line_is_passed_on_before_the_next_has_come():
    pipe = Pipe(b"a\nb\n", 2)
    assert (next(batches_of_lines(pipe, "file")), pipe.tell()) == ([b"a"], 2)


def test_broken_utf16_is_refused():
    with pytest.raises(InvalidArgument, match="file begins as utf-16 but is not"):
        lines("one".encode("utf-16") + b"\0")
