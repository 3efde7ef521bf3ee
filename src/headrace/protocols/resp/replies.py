"""Values to RESP."""

from collections.abc import Mapping, Sequence
from typing import Any

from headrace.errors import HeadraceError
from headrace.protocols.messages import unpack
from headrace.wire.batch import Batch
from headrace.wire.tokens import format_receipt


class Encoded(bytes):
    """A reply that is already RESP."""


OK = Encoded(b"+OK\r\n")


def simple(text: str) -> Encoded:
    return Encoded(b"+%b\r\n" % _one_line(text))


def error(cause: HeadraceError) -> Encoded:
    return redis_error(cause.code.upper(), str(cause))


def redis_error(code: str, text: str) -> Encoded:
    return Encoded(b"-%b %b\r\n" % (code.encode(), _one_line(text)))


def strings_of_one_length(texts: Sequence[str]) -> Encoded:
    """An array of ASCII strings, such as ids, without a step for each."""
    if not texts:
        return Encoded(b"*0\r\n")
    head = f"\r\n${len(texts[0])}\r\n"
    return Encoded(f"*{len(texts)}{head}{head.join(texts)}\r\n".encode())


def encode(value: Any, protocol: int) -> bytes:
    match value:
        case Encoded():
            return value
        case Batch():
            return _packed(b"", value)
        case bytes():
            return b"$%d\r\n%b\r\n" % (len(value), value)
        case str():
            return encode(value.encode(), protocol)
        case int():
            return b":%d\r\n" % value
        case float():
            return b",%r\r\n" % value if protocol == 3 else encode(repr(value), protocol)
        case None:
            return b"_\r\n" if protocol == 3 else b"$-1\r\n"
        case Mapping():
            items = [encode(each, protocol) for pair in value.items() for each in pair]
            head = b"%%%d\r\n" % len(value) if protocol == 3 else b"*%d\r\n" % len(items)
            return b"".join([head, *items])
        case _:
            return b"".join([b"*%d\r\n" % len(value), *(encode(each, protocol) for each in value)])


def push(queue: bytes, batch: Batch, packed: bool, protocol: int) -> bytes:
    kind = b">" if protocol == 3 else b"*"
    head = b"%b3\r\n$8\r\nmessages\r\n$%d\r\n%b\r\n" % (kind, len(queue), queue)
    return _packed(head, batch) if packed else head + encode(messages(batch, False), protocol)


def messages(batch: Batch | None, packed: bool) -> Batch | list[dict[str, Any]] | None:
    """A batch in its own format, for the SDK, or as one map for each message."""
    if packed:
        return batch or None
    return [
        each._asdict() | {"receipt": format_receipt(*each.receipt) if each.receipt.lease else None}
        for each in unpack(batch)
    ]


def _packed(before: bytes, batch: Batch) -> bytes:
    """The bodies are copied once."""
    pieces = batch.pieces()
    return b"".join([before, b"$%d\r\n" % sum(map(len, pieces)), *pieces, b"\r\n"])


def _one_line(text: str) -> bytes:
    return text.replace("\r", " ").replace("\n", " ").encode(errors="replace")
