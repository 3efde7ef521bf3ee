"""Bytes to commands, however the bytes arrive and whatever they are."""

import mmap
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.errors import InvalidArgument, TooLarge
from headrace.protocols.resp.parser import Parser
from tests.raw import pack

LOOKALIKES = [b"*", b"*99999999\r\n", b"|99999999", b"\r\n", b"\r\n\r\n*", b"$1\r\n", b"7", b""]
WORDS = st.lists(st.sampled_from(LOOKALIKES) | st.binary(max_size=4), max_size=3).map(b"".join)
COMMANDS = st.lists(st.lists(WORDS, min_size=1, max_size=4), min_size=1, max_size=4)
JUNK = st.lists(
    st.sampled_from([*(bytes([kind]) for kind in b"*$%~>|#_,:=(+-!'"), *LOOKALIKES, b"1\r\n", b"f"])
).map(b"".join)


def parse(data, step=None, limit=2**26):
    parser, commands, step = Parser(limit), [], step or len(data) or 1
    for start in range(0, len(data), step):
        rest = data[start : start + step]
        while rest:
            rest = parser.feed(rest, commands)
    return commands


@given(COMMANDS, st.sampled_from([None, 1, 2, 7]))
def test_commands_survive_any_splitting_and_any_content(commands, step):
    assert parse(b"".join(pack(*each) for each in commands), step) == commands


@settings(max_examples=1000)
@given(JUNK, st.sampled_from([None, 1]))
def test_junk_is_refused_or_ignored_and_spares_what_came_before(junk, step):
    parser, commands, data = Parser(2**20), [], pack("PING") + junk
    with suppress(InvalidArgument, TooLarge):
        for piece in [data] if step is None else [bytes([byte]) for byte in data]:
            parser.feed(piece, commands)
    assert commands[0] == [b"PING"]
    assert all(type(word) is bytes for command in commands for word in command)


@pytest.mark.parametrize("step", [None, 1])
def test_typed_lines_may_come_before_arrays(step):
    data = b"PING\r\n\r\nPUBLISH q 'a b'\n" + pack("PING")
    assert parse(data, step) == [[b"PING"], [b"PUBLISH", b"q", b"a b"], [b"PING"]]


@pytest.mark.parametrize("step", range(1, 30))
def test_the_blank_line_of_a_mass_insert_is_skipped_wherever_a_read_ends(step):
    assert parse(pack("PING") + b"\r\n" + pack("ECHO", "x"), step) == [[b"PING"], [b"ECHO", b"x"]]


@pytest.mark.parametrize("step", [None, 1, 5])
def test_a_line_break_inside_a_length_is_no_blank_line(step):
    with pytest.raises(InvalidArgument, match="protocol error"):
        parse(b"*1\r\n$\r\n4\r\nPING\r\n", step)


@pytest.mark.parametrize("step", [None, 1])
@pytest.mark.parametrize("kind", [b"*", b"~", b">", b"|"])
def test_a_huge_array_is_refused_before_it_is_allocated(kind, step):
    with pytest.raises(TooLarge, match="at most 1,000,000 arguments"):
        parse(b"*1\r\n" + kind + b"2000000\r\n", step)


@pytest.mark.parametrize("before", [b"", pack("PING"), pack("ECHO", "a*b")])
@pytest.mark.parametrize("after", [b"", b"$1\r\n*\r\n"])
def test_a_huge_array_is_found_wherever_the_other_stars_are(before, after):
    with pytest.raises(TooLarge, match="at most 1,000,000 arguments"):
        parse(before + b"*2000000\r\n" + after)


@pytest.mark.parametrize("step", [None, 1, 700])
def test_the_size_limit_holds_however_the_request_arrives(step):
    fitting = pack("ECHO", bytes(900))
    assert len(parse(fitting * 3, step, limit=1000)) == 3
    with pytest.raises(TooLarge, match=r"1,000 bytes \(max_request\)"):
        parse(fitting + pack("ECHO", bytes(1001)), step, limit=1000)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"*0\r\n", "an array of bulk strings"),
        (b"*1\r\n:1\r\n", "an array of bulk strings"),
        (b"*1\r\n*1\r\n$1\r\na\r\n", "an array of bulk strings"),
        (pack("PING") + b"#f\r\n", "an array of bulk strings"),
        (b"*x\r\n", "protocol error"),
        (b"PUBLISH q 'open\n", "No closing quotation"),
        (b"POST / HTTP/1.1\r\n\r\nHR.PURGE q\r\n", "RESP, not HTTP"),
        (b"x" * 70_000, "an inline command may have at most"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_what_is_not_a_command_is_refused(data, problem):
    with pytest.raises((InvalidArgument, TooLarge), match=problem):
        parse(data)


_HEAD = pack("PUBLISH", "q", "")[:-5]
_DISGUISES = [b"\r\n" + _HEAD, _HEAD, b"\r\n" + _HEAD + b"1\r\nx", b"0\r\n", b"\r\n", b"1", b""]
_BODIES = st.lists(st.sampled_from(_DISGUISES), max_size=3).map(b"".join)
_FRAGMENTS = st.sampled_from(
    [pack("PING"), b"*3\r\n", b"*1\r\n$26\r\n", _HEAD, b"1\r\nx\r\n", b"*"]
)


@pytest.mark.slow
@settings(max_examples=1000)
@given(st.lists(st.tuples(st.sampled_from([b"q", b"r"]), _BODIES), max_size=8), st.integers(1, 400))
def test_bodies_that_look_like_publishes_stay_bodies(messages, step):
    commands = [[b"PUBLISH", queue, body] for queue, body in messages]
    assert parse(b"".join(pack(*each) for each in commands), step) == commands


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"PING\n" * 2000 + pack("ECHO", "x"), [[b"PING"]] * 2000 + [[b"ECHO", b"x"]]),
        (pack("ECHO", b"|12345" * 5000) * 2, [[b"ECHO", b"|12345" * 5000]] * 2),
    ],
    ids=["lines", "bodies that look like long arrays"],
)
def test_what_is_slow_to_parse_is_taken_a_part_at_a_time(data, expected):
    assert len(Parser(2**20).feed(data, [])) > len(data) / 2
    assert parse(data) == parse(data, step=25_000) == expected


@pytest.mark.slow
@settings(max_examples=1000)
@given(st.lists(COMMANDS.map(lambda commands: pack(*commands[0])) | _FRAGMENTS, max_size=6))
def test_a_read_that_looks_like_one_command_is_one_only_between_commands(reads):
    def read(pieces):
        parser, commands = Parser(2**20), []
        with suppress(InvalidArgument, TooLarge):
            for data in [pack("PING"), *pieces]:
                parser.feed(data, commands)
        return commands

    assert read(reads) == read(bytes([byte]) for byte in b"".join(reads))


def test_a_body_that_is_a_command_and_arrives_alone_stays_a_body():
    parser, commands, body = Parser(2**20), [], pack("HR.PURGE", "q")
    before, after = pack("ECHO", body).split(body)
    for data in [pack("PING"), pack("PING"), before, body, after]:
        parser.feed(data, commands)
    assert commands == [[b"PING"], [b"PING"], [b"ECHO", body]]


@pytest.mark.parametrize("cut", range(len(pack("ECHO", "x")) + 1))
def test_a_large_buffer_is_counted_until_a_read_ends_between_commands(cut):
    large, small = pack("ECHO", bytes(2**22)), pack("ECHO", "x")
    parser, commands = Parser(2**26), []
    parser.feed(large + small[:cut], commands)
    reached_the_reader = len(b"*2") < cut  # The beginning of a length is held back.
    assert (parser.held_bytes >= 2**22) == (reached_the_reader and cut < len(small))
    parser.feed(small[cut:], commands)
    assert (commands[1:], parser.held_bytes) == ([[b"ECHO", b"x"]], 0)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_idle_parsers_keep_no_buffers():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    large, parsers = pack("ECHO", bytes(2**23)), [Parser(2**26) for _ in range(40)]
    before = resident_bytes()
    for parser in parsers:
        parser.feed(large, [])
    assert resident_bytes() - before < 10 * len(large)
