"""Each reader of users' files gives the right text, whatever encoding the file was saved in."""

import io
import subprocess
import sys

import pytest

from headrace.cli.messages import batches_of_lines
from headrace.errors import InvalidArgument
from headrace.pipeline.bulk.text_files import TextFile
from headrace.yaml_file import YamlFile

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
UNICODE += ["utf-32", "utf-32-le", "utf-32-be"]
SHORT = ["a\né", "n\n£5\n", "a\nSão\n", "n\r\n20°C", "id\n€3\n", "a\n…", "a\n1\n", "n\nÅÄÖ\n\x1a"]
LIKE_SOMETHING_ELSE = [
    "a\x01b\né\x012\n",
    "MZ,BMI\né,1\n",
    "ID3,x\né,1\n",
    "BMI,x\né,1\n",
    "OTTO\né\n",
    "PAR1,PAR2\né,1\n",
    "html\n<meta charset=windows-1252>é\n",
    "html\n<meta charset=utf-8>é\n",
]


def read(content):
    file = TextFile("in.csv", content)
    with file.open(file.encoding(None)) as text:
        return text.read()


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_short_files(encoding):
    texts = SHORT + LIKE_SOMETHING_ELSE
    assert [read(text.encode(encoding)) for text in texts] == texts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-32-be", "cp1252"])
@pytest.mark.parametrize("before", [4095, 4096, 8191, 3_000_000])
@pytest.mark.parametrize("end", ["é", "é\n", "€x" * 5000], ids=["last", "line", "many"])
def test_the_first_letter_beyond_ascii_may_come_late(encoding, before, end):
    text = ("tea,1\n" * (before // 6 + 1))[:before] + end
    is_right = read(text.encode(encoding)) == text  # A diff of megabytes would take minutes.
    assert is_right


@pytest.mark.parametrize("encoding", UNICODE)
def test_other_scripts(encoding):
    text = "id,名前\n" + ("1," + "日本語のテキストと📦とМоскваとελλάδα" * 9 + "\n") * 100
    assert read(text.encode(encoding)).splitlines() == text.splitlines()


@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_files_joined_in_two_encodings_are_refused(encodings):
    content = (b"tea\n" * 9000).join("café\n".encode(each) for each in encodings)
    with pytest.raises(InvalidArgument, match="--encoding"):
        read(content)


@pytest.mark.parametrize("encoding", UNICODE)
def test_lines_become_utf8(encoding):
    assert list(batches_of_lines(io.BytesIO("a\né\n".encode(encoding)), "f")) == [
        [b"a", "é".encode()]
    ]


@pytest.mark.parametrize("content", [b"id\0a\nid\0b\n", b"\x08\x01\0binary\xff\n"])
def test_lines_with_zero_bytes_are_not_taken_for_utf16(content):
    assert list(batches_of_lines(io.BytesIO(content), "f")) == [content.splitlines()]


@pytest.mark.parametrize("encoding", UNICODE)
def test_yaml_may_be_in_any_unicode_encoding(tmp_path, encoding):
    (tmp_path / "a.yaml").write_text("a: é\n", encoding)
    assert YamlFile(tmp_path / "a.yaml").content == {"a": "é"}


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ("a: 1\nb: é\n".encode("cp1252"), ":2: this is not UTF-8; save it as UTF-8"),
        ("a:\xa01\nb: 2\n".encode(), "line 1 has a no-break space"),
        ("a: 1\nb:\xa02\n".encode(), "line 2 has a no-break space"),
        (b"```yaml\na: 1\n```\n", ":1: .* remove the code fence"),
    ],
)
def test_yaml_that_cannot_be_read_names_the_cause(tmp_path, content, error):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(InvalidArgument, match=error):
        YamlFile(tmp_path / "a.yaml")


def test_a_broker_reads_its_files_without_loading_the_detector(tmp_path):
    (tmp_path / "a.yaml").write_text("data_dir: données\n", "utf-16")
    code = """if True:
        import pathlib, sys, headrace.cli, headrace.server.process
        headrace.server.config.load(pathlib.Path("a.yaml"), {})
        print("chardet" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"False\n"
