"""A CSV file as people save it gives the same messages as a clean one, or says what to settle."""

import gzip

import pytest

from headrace.errors import InvalidArgument
from headrace.pipeline.bulk.csv_files import CsvFile
from headrace.pipeline.bulk.file_tasks import json_lines
from headrace.pipeline.bulk.text_files import Reading, TextFile

CLEAN = 'code,name,n,price\n007,"Café, ""large""\nmug",6,1234.50\n12,,-1,0.85\n'
SEMICOLONS = 'code;name;n;price\n007;"Café, ""large""\nmug";6;1234.50\n12;;-1;0.85\n'
MESSAGES = [
    '{"code":"007","name":"Café, \\"large\\"\\nmug","n":6,"price":1234.50}',
    '{"code":"12","name":null,"n":-1,"price":0.85}',
]


def messages(content, name="in.csv", **settled):
    file = TextFile(name, content.encode() if isinstance(content, str) else content)
    chunks = CsvFile.examine(file, Reading(**settled)).messages()
    return [message for chunk in chunks for message in chunk.to_pylist()]


def ending_rows(text, ending):
    return text.replace("\n", ending).replace(ending + "mug", "\nmug")


SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "CRLF": ending_rows(CLEAN, "\r\n"),
    "CR": ending_rows(CLEAN, "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank rows": "\n" + ending_rows(CLEAN, "\n\n,,,\n  \n"),
    "trailing delimiters": ending_rows(CLEAN, ",\n"),
    "title": "Sales, December\n\n" + CLEAN,
    "padded title": "Sales 2010;;;\n;;;\n" + SEMICOLONS,
    "Excel's hint": "sep=;\n" + SEMICOLONS,
    "spaces in the header": CLEAN.replace("code,name", " code , name"),
    "a space after each delimiter": SEMICOLONS.replace(";", "; "),
    "repeated header": CLEAN.replace("\n12", "\ncode,name,n,price\n12"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands": SEMICOLONS.replace("1234.50", "1.234,50").replace("0.85", "0,85"),
    "quoted decimal commas": CLEAN.replace("1234.50", '"1234,50"').replace("0.85", '"0,85"'),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_it_reads_like_the_clean_file(content):
    assert messages(content) == MESSAGES


def test_a_value_that_equals_the_only_header_is_kept():
    assert messages("word\ncat\nword\n") == ['{"word":"cat"}', '{"word":"word"}']


def test_gzip():
    assert messages(gzip.compress(CLEAN.encode()), "in.csv.gz") == MESSAGES


@pytest.mark.parametrize(
    ("content", "error", "settled", "first"),
    [
        ("a;b\nx;1.234\n", "b has 1.234, .* --decimal", {"decimal": ","}, '{"a":"x","b":1234}'),
        ("a;b\n1.5;2,5\n", "a has 1.5 but b has 2,5", {"decimal": "."}, '{"a":1.5,"b":"2,5"}'),
        (
            "a,b;c\nx,y;z\n",
            "divided by .* --delimiter",
            {"delimiter": ";"},
            '{"a,b":"x,y","c":"z"}',
        ),
        ("x,1\ny,2\n", "in.csv:1: .* --columns", {"columns": ("a", "b")}, '{"a":"x","b":1}'),
        (
            "a,,\nx,y,z\nu,v,w\n",
            "could be the header",
            {"header_row": 1},
            '{"a":"x","column2":"y","column3":"z"}',
        ),
        ("k,2024\nx,2\n", "--header-row", {"header_row": 1}, '{"k":"x","2024":2}'),
        ("a,A\n1,2\n", "two columns", {"columns": ("a", "b"), "header_row": 1}, '{"a":1,"b":2}'),
        (b"a\n\xc3\xa9\n\xe9\n", "part of this is UTF-8", {"encoding": "latin-1"}, '{"a":"Ã©"}'),
    ],
)
def test_a_doubt_names_the_flag_that_settles_it(content, error, settled, first):
    with pytest.raises(InvalidArgument, match=error):
        messages(content)
    assert messages(content, **settled)[0] == first


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (CLEAN + "1,2,3,4,5\n", "in.csv:5: this row has 5 fields, and the header has 4"),
        (CLEAN + "Total,5\n", "in.csv:5: this row has 2 fields"),
        (CLEAN + '1,2,3,"open\n9,9,9,9\n', "in.csv:5: a quote is misplaced or never closed"),
        ("", "it has no header row"),
        (b"PK\x03\x04\x14\x00\x00\x00", "this is not a text file"),
    ],
)
def test_a_broken_file_names_its_line(content, error):
    with pytest.raises(InvalidArgument, match=error):
        messages(content)


def test_what_only_looks_like_a_number_stays_text():
    content = "card,host,version,phone\n4111111111111111,192.168.100.200,1.10,+4420\n"
    assert messages(content, text=("version",)) == [
        '{"card":"4111111111111111","host":"192.168.100.200","version":"1.10","phone":"+4420"}'
    ]


def test_json_lines_pass_as_they_are_or_name_the_bad_line():
    content = '{"a": 1.10}\r\n\r\n{"b": "é"}'
    [lines] = json_lines(TextFile("in.jsonl", content.encode("utf-16")), Reading())
    assert lines.to_pylist() == ['{"a": 1.10}', '{"b": "é"}']
    with pytest.raises(InvalidArgument, match=r"in.jsonl:4: this line is not valid JSON"):
        list(json_lines(TextFile("in.jsonl", f"{content}\n{{oops".encode()), Reading()))
