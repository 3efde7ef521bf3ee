"""Commands mean the same however they are split, and junk gets an error of the expected kind."""

import asyncio
import json
from types import SimpleNamespace

import hiredis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headrace.errors import InvalidArgument, TooLarge
from headrace.protocols.compat.miniqueue.routes import CommandStream
from headrace.protocols.network.open_sockets import Timeouts
from headrace.protocols.resp.connection import COMMANDS
from headrace.protocols.resp.parser import Parser
from tests.embedded import Peer, embed, hr  # noqa: F401
from tests.fuzz.support import fuzz, mutated, pieces
from tests.raw import pack

RESP = pack("HR.PUBLISH", "q", "a\r\nb", "PRIORITY", 5) + pack("PING") + pack("ECHO", "x")
STREAM = b'"INIT"\n"ACK" "DACK 5""\\u00e9\\"" "NACK"\r\n'
KEYWORDS = sorted(
    {
        word.strip("[].")
        for _, usage in COMMANDS.values()
        for word in usage.replace("|", " ").split()
    }
)
WORDS = st.sampled_from(
    ["q", "q", "0", "1", "2", "-1", "9" * 19, "1e999", "5ms", "", "\0", "0" * 16 + ".0+9"]
)


def parse_resp(chunks):
    parser, commands = Parser(2**20), []
    try:
        for chunk in chunks:
            parser.feed(chunk, commands)
    except (InvalidArgument, TooLarge):
        return commands, "refused"
    return commands, "open"


class Body:
    connection = SimpleNamespace(timeouts=Timeouts())

    def __init__(self, chunks):
        self._chunks = iter(chunks)

    async def read_chunk(self):
        await asyncio.sleep(0)
        return next(self._chunks, b"")

    async def departure(self):
        pass


def parse_stream(chunks):
    async def read():
        stream, commands = CommandStream(Body(chunks)), []
        try:
            while (command := await stream.next()) is not None:
                commands.append(command)
        except InvalidArgument:
            return commands, "refused"
        return commands, "ended"

    return asyncio.run(read())


@fuzz
@given(mutated(RESP) | mutated(b"PUBLISH q 'a b'\r\nPING\n" + RESP), st.data())
def test_mutated_resp_gives_the_same_commands_however_it_is_split(data, draws):
    whole, split = parse_resp([data])[0], parse_resp(draws.draw(pieces(data)))[0]
    if b"\n\r" in data or b"\n\n" in data:  # A stray blank line may be skipped, or refused.
        whole, split = whole[: len(split)], split[: len(whole)]
    assert whole == split
    assert all(type(word) is bytes for command in whole for word in command)


@settings(fuzz, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(sorted(COMMANDS)),
    st.lists(WORDS | WORDS | st.sampled_from(KEYWORDS) | st.binary(max_size=4), max_size=8),
)
def test_no_arguments_cause_an_internal_error(hr, command, arguments):  # noqa: F811
    peer = Peer(hr)
    peer.send_bytes(hiredis.pack_command((command, *arguments)))
    hr.rest()
    hr.do(peer.close)
    assert not peer.received.startswith(b"-INTERNAL"), peer.received


@fuzz
@given(st.lists(st.text(max_size=20)), st.sampled_from(["", " ", "\r\n"]), st.booleans(), st.data())
def test_miniqueues_commands_survive_any_splitting(commands, space, escaped, draws):
    data = space.join(json.dumps(each, ensure_ascii=escaped) for each in commands).encode()
    assert parse_stream(draws.draw(pieces(data))) == (commands, "ended")


@fuzz
@given(mutated(STREAM), st.data())
def test_a_mutated_stream_gives_what_a_json_decoder_gives(data, draws):
    commands, ending = parse_stream(draws.draw(pieces(data)))
    assert (commands, ending) == parse_stream([data])
    text = data.decode(errors="surrogateescape")
    for command in commands:
        value, end = json.JSONDecoder().raw_decode(text := text.lstrip(" \t\r\n"))
        assert command == value
        text = text[end:]
    assert (ending == "ended") == (not text.strip(" \t\r\n"))
