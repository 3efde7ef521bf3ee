"""One command being carried out: its arguments, and the table that commands register in."""

from collections.abc import Awaitable, Callable, Container, Iterator
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from headrace.broker.api import Session
from headrace.broker.durable import Durable
from headrace.broker.futures import MaybeFuture
from headrace.core.rules.idempotency import RequestId
from headrace.errors import InvalidArgument
from headrace.protocols.compat.miniqueue.subscriber import Subscriber
from headrace.protocols.resp.replies import OK
from headrace.protocols.resp.reply_writer import PushesInTransit
from headrace.protocols.resp.transaction import Transaction
from headrace.wire.units import parse_count, parse_duration

T = TypeVar("T")


class ClientInfo(msgspec.Struct):
    """What CLIENT tells of a connection."""

    id: int
    address: str
    local_address: str
    opened_at_ms: int  # Monotonic.
    library: dict[str, str] = {}


class Peer(Protocol):
    """What a command may do to its connection."""

    session: Session
    protocol: int
    listener_options: "ListenerOptions"
    client_info: ClientInfo
    in_transit: PushesInTransit
    subscriber: Subscriber | None
    transaction: Transaction | None  # From MULTI until EXEC.

    @property
    def is_executing(self) -> bool:
        """Whether the command is one of a transaction's."""

    def execute(self, commands: list[list[bytes]]) -> None: ...
    def push(self, data: MaybeFuture[bytes], cost_bytes: int) -> None: ...
    def expect_heartbeats(self, timeout_ms: int) -> None: ...
    def hang_up(self) -> None: ...
    def close(self) -> None: ...


class ListenerOptions(NamedTuple):
    """How one listener treats its connections."""

    read_timeout_ms: int = 10_000
    pong: str = "PONG"


class DeferredReply(msgspec.Struct):
    """A reply to be made from a result. The next command waits, unless that is applied already."""

    result: Awaitable[Any]
    to_reply: Callable[[Any], Any] = lambda result: result
    meanwhile: bytes = b""  # A first reply, which does not wait.
    is_brief: bool = False  # It does not wait for messages.


def reply(result: Durable[T], to_reply: Callable[[T], Any]) -> DeferredReply:
    """`to_reply` may do whatever a command's handler may."""
    return DeferredReply(result, to_reply, b"", True)


def ok(result: Durable[object]) -> DeferredReply:
    return DeferredReply(result, _to_ok, b"", True)


def _to_ok(_: object) -> bytes:
    return OK


Handler = Callable[["Call"], Any]
"""Returns a value, a `Durable` or a `DeferredReply`. It may read many arguments in steps."""

COMMANDS: dict[bytes, tuple[Handler, str]] = {}


def command(usage: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        COMMANDS[usage.split()[0].encode()] = handler, usage
        return handler

    return register


def fits_usage(usage: str, word_count: int) -> bool:
    """Whether a command could have so many words, its name included."""
    least, is_exact = _arity(usage)
    return word_count == least if is_exact else word_count >= least


@cache
def _arity(usage: str) -> tuple[int, bool]:
    words = usage.split()
    fixed = list(takewhile(lambda word: not (word[0] in "[|" or word.endswith("...")), words))
    if fixed == words:
        return len(fixed), True
    needs_one_more = words[len(fixed)][0] not in "[|" and fixed[-1] != "count"
    return len(fixed) + needs_one_more, False


class Call(msgspec.Struct, eq=False):
    """One command as its function sees it: the session, and a cursor over the arguments."""

    peer: Peer
    session: Session
    _words: list[bytes]
    _usage: str
    request: RequestId | None = None
    _next: int = 1

    @property
    def more(self) -> bool:
        return self._next < len(self._words)

    def blob(self) -> bytes:
        self._next = (place := self._next) + 1
        try:
            return self._words[place]
        except IndexError:
            raise self.misuse("too few arguments") from None

    def blobs(self, count: int | None = None) -> list[bytes]:
        """So many arguments, or all that are left."""
        stop = len(self._words) if count is None else self._next + count
        if stop > len(self._words):
            raise self.misuse("too few arguments")
        taken, self._next = self._words[self._next : stop], stop
        return taken

    def text(self, name: str = "") -> str:
        self._next = (place := self._next) + 1
        try:
            return self._words[place].decode()
        except IndexError:
            raise self.misuse("too few arguments") from None
        except UnicodeDecodeError:
            raise self.misuse(f"{name or f'argument {place}'} is not UTF-8") from None

    def texts_until(self, keywords: Container[bytes]) -> Iterator[str]:
        for word in self._words[self._next :]:
            if word.upper() in keywords:
                return
            yield self.text()

    def last_text(self) -> str:
        text = self.text()
        self.end()
        return text

    def number(self, what: str, low: int = 0, high: int = 2**62) -> int:
        return parse_count(self.text(), what, low, high)

    def duration(self) -> int:
        return parse_duration(self.text())

    def wait(self) -> int:
        """As in Redis, nothing waits inside a transaction."""
        wait_ms = self.duration()
        return 0 if self.peer.is_executing else wait_ms

    def options(self, *known: str, until: bytes | None = None) -> Iterator[str]:
        """Each remaining keyword, in capitals. The caller reads the values that follow it."""
        while self._next < len(self._words) and not (until and self.next_is(until)):
            keyword = self.text().upper()
            if keyword not in known:
                raise self._unknown(keyword)
            yield keyword

    def read_options(self, **readers: Callable[["Call"], Any] | None) -> dict[str, Any]:
        """The remaining keywords with their values. One with no reader takes no value."""
        found = {}
        while self._next < len(self._words):
            if (keyword := self.text().upper()) not in readers:
                raise self._unknown(keyword)
            found[keyword] = read(self) if (read := readers[keyword]) else True
        return found

    def next_is(self, keyword: bytes) -> bool:
        return self.more and self._words[self._next].upper() == keyword

    def end(self) -> None:
        if self._next < len(self._words):
            raise self.misuse("too many arguments")

    def misuse(self, problem: str) -> InvalidArgument:
        return InvalidArgument(f"{problem}; usage: {self._usage}")

    def _unknown(self, keyword: str) -> InvalidArgument:
        return self.misuse(f"unknown option {keyword!r:.40}")
