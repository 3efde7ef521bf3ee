"""A file of JSON gives a message for each object, or names the line that is wrong."""

import json

import pytest

from headrace.errors import InvalidArgument
from headrace.pipeline.bulk.json_files import json_objects
from headrace.pipeline.bulk.text_files import ReadOptions, TextFile


def messages(content, encoding="utf-8"):
    chunks = json_objects(TextFile("in.json", content.encode(encoding)), ReadOptions())
    return [message for chunk in chunks for message in chunk.to_pylist()]


def test_json_lines_pass_as_they_are_or_name_the_bad_line():
    content = '{"a": 1.10}\r\n\r\n{"b": "é"}'
    assert messages(content, "utf-16") == ['{"a": 1.10}', '{"b": "é"}']
    with pytest.raises(InvalidArgument, match=r"in.json:4: this line is not valid JSON"):
        messages(f"{content}\n{{oops")


@pytest.mark.parametrize(
    "content",
    [
        '[{"a": 1.10},{"b": ["é], \\n"]}]',
        '\ufeff\n[\r\n  {\r\n    "a": 1.10\r\n  },\r\n  {"b": [\r\n "é], \\n"]}\r\n]\r\n',
    ],
)
def test_an_array_gives_its_objects_on_one_line_each_with_every_digit(content):
    assert messages(content) == ['{"a": 1.10}', '{"b": ["é], \\n"]}']


def test_an_empty_array_gives_nothing():
    assert messages(" [ ] ") == []


def test_an_array_may_be_longer_than_one_read():
    items = [{"n": n, "s": "x" * size} for n, size in enumerate([700_000, 3_000_000, *[1] * 6000])]
    assert list(map(json.loads, messages(json.dumps(items, indent=1)))) == items


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ('[{"a": 1},\n\n 2]', ":3: this item is not a JSON object"),
        ('[{"a": 1},\n{"a":\n oops}]', ":3: this is not valid JSON"),
        ('[{"a": 1, "a": 2}]', ":1: a: appears twice"),
        ('[{"a": 1}\n{"a": 2}]', ":2: a comma is missing"),
        ('[{"a": 1},\n{"a": 2}', ": the array is never closed"),
        ('[{"a": 1}]\n[{"a": 2}]', ":2: more follows the array"),
        ("[" * 100_000, ":1: this item is nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_array_names_its_line(content, error):
    with pytest.raises(InvalidArgument, match="in.json" + error):
        messages(content)
