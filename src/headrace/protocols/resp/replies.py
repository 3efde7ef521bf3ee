"""Values to RESP."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from headrace.core.steps import Steps
from headrace.errors import HeadraceError
from headrace.protocols.single_messages import iter_messages
from headrace.wire.batch import Batch
from headrace.wire.ids import IdRun, format_id, format_receipt, join_ids
from headrace.wire.views import View


class Encoded(bytes):
    """A reply that is already RESP."""


class _Messages:
    """A batch as a list of maps, each of which is made only when it is encoded."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def __len__(self) -> int:
        return len(self._batch)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for each in iter_messages(self._batch):
            receipt = format_receipt(*each.receipt) if each.receipt.lease else None
            yield each._asdict() | {"receipt": receipt}


OK = Encoded(b"+OK\r\n")

_LONG = 32  # Items in a list or a map.
_IDS_PER_STEP = 4096


def simple(text: str) -> Encoded:
    return Encoded(b"+%b\r\n" % _one_line(text))


def bulk_string(value: str) -> Encoded:
    """The same as `encode` gives, without the search for its type."""
    data = value.encode()
    return Encoded(b"$%d\r\n%b\r\n" % (len(data), data))


def error(cause: HeadraceError) -> Encoded:
    return redis_error(cause.code.upper(), str(cause))


def redis_error(code: str, text: str) -> Encoded:
    return Encoded(b"-%b %b\r\n" % (code.encode(), _one_line(text)))


def verbatim(text: str, protocol: int) -> bytes:
    data = text.encode()
    return Encoded(b"=%d\r\ntxt:%b\r\n" % (4 + len(data), data)) if protocol == 3 else data


def ids(runs: list[IdRun]) -> Steps[Encoded]:
    """All are of one length, so the array is made without a step for each."""
    pieces, count = [], 0
    for serial, writer, length in runs:
        for done in range(0, length, _IDS_PER_STEP):
            some = IdRun(serial + done, writer, min(_IDS_PER_STEP, length - done))
            head = f"\r\n${len(format_id(some.serial, writer))}\r\n"
            pieces.append(join_ids([some], head).encode())
            yield 3 + some.length // 8
        count += length
    return Encoded(b"".join([b"*%d" % count, *pieces, b"\r\n"]))


def encode(value: Any, protocol: int) -> bytes:
    match value:
        case Encoded():
            return value
        case Batch():
            return encode_packed(value)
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
        case View():
            return encode(value.to_map(), protocol)
        case _:
            return b"".join([b"*%d\r\n" % len(value), *(encode(each, protocol) for each in value)])


def is_long(value: Any) -> bool:
    """Whether it should be encoded in steps. A page of messages comes last, after its cursor."""
    kind = type(value)
    if kind is list:
        return len(value) > _LONG or (bool(value) and is_long(value[-1]))
    return (kind is dict or kind is _Messages) and len(value) > _LONG


def encode_in_steps(value: Any, protocol: int) -> Steps[Encoded]:
    """A list or a map."""
    items: Iterable[Any] = value
    pieces = [b"*%d\r\n" % len(value)]
    if isinstance(value, dict):
        items = chain.from_iterable(value.items())
        pieces = [b"%%%d\r\n" % len(value) if protocol == 3 else b"*%d\r\n" % (2 * len(value))]
    for item in items:
        each = item.to_map() if isinstance(item, View) else item
        if is_long(each):
            pieces.append((yield from encode_in_steps(each, protocol)))
        else:
            pieces.append(encode(each, protocol))
            yield 3 * len(each) if type(each) is dict else 2
    return Encoded(b"".join(pieces))


def push(queue: bytes, batch: Batch, protocol: int) -> Steps[bytes]:
    return _push_head(queue, protocol) + (yield from encode_in_steps(_Messages(batch), protocol))


def packed_push(queue: bytes, batch: Batch, protocol: int) -> bytes:
    return encode_packed(batch, _push_head(queue, protocol))


def messages(packed: bool, batch: Batch | None) -> Batch | Iterable[dict[str, Any]] | None:
    """A batch in its own format, for the SDK, or as one map for each message."""
    if packed:
        return batch or None
    return _Messages(batch) if batch else []


def _push_head(queue: bytes, protocol: int) -> bytes:
    kind = b">" if protocol == 3 else b"*"
    return b"%b3\r\n$8\r\nmessages\r\n$%d\r\n%b\r\n" % (kind, len(queue), queue)


def encode_packed(batch: Batch, before: bytes = b"") -> bytes:
    """The bodies are copied once."""
    pieces = batch.pieces()
    return b"".join([before, b"$%d\r\n" % sum(map(len, pieces)), *pieces, b"\r\n"])


def _one_line(text: str) -> bytes:
    return text.replace("\r", " ").replace("\n", " ").encode(errors="replace")
