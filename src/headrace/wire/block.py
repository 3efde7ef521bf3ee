"""The content of some messages, column by column.

The journal stores blocks, deliveries carry them, and Spark wraps their columns as Arrow arrays.
Cutting and joining them moves whole slices of bytes, with no work per message.
"""

from array import array
from collections.abc import Mapping, Sequence
from enum import IntEnum
from io import BytesIO
from itertools import accumulate, chain

from headrace.wire import sections
from headrace.wire.sections import Bytes

MAX_KEY_BYTES = 1024
DEFAULT_MAX_BODY_BYTES = 16 * 2**20


class Part(IntEnum):
    """The sections of a block. Lengths and counts are arrays of 32-bit numbers."""

    BODY_LENGTHS = 0
    BODIES = 1
    KEY_LENGTHS = 2  # Empty if no message has a key.
    KEYS = 3
    HEADER_COUNTS = 4  # Empty if no message has a header.
    NAME_LENGTHS = 5
    NAMES = 6
    VALUE_LENGTHS = 7
    VALUES = 8


_PARTS = len(Part)
_BODIES, _KEYS, _HEADERS, _NAMES, _VALUES = 0, 2, 4, 5, 7  # Where each column's lengths are.


class Block:
    __slots__ = ("_offsets", "parts")

    def __init__(self, parts: Sequence[Bytes]) -> None:
        self.parts = parts
        self._offsets: dict[int, array[int]] = {}

    @classmethod
    def build(
        cls,
        bodies: Sequence[bytes],
        keys: Sequence[str | None] = (),
        headers: Sequence[Mapping[str, str]] = (),
    ) -> "Block":
        """`keys` and `headers` are empty, or have one entry for each body."""
        parts = _column(bodies)
        parts += _column([(key or "").encode() for key in keys]) if any(keys) else [b"", b""]
        if any(headers):
            parts.append(array("I", map(len, headers)).tobytes())
            parts += _column([name.encode() for each in headers for name in each])
            parts += _column([value.encode() for each in headers for value in each.values()])
        return cls(parts + [b""] * (_PARTS - len(parts)))

    @classmethod
    def decode(cls, data: Bytes) -> "Block":
        return cls(sections.unpack(data, _PARTS))

    def encode(self) -> bytes:
        return sections.pack(self.parts)

    @classmethod
    def join(cls, blocks: Sequence["Block"]) -> "Block":
        if len(blocks) == 1:
            return blocks[0]
        parts = []
        for part in range(_PARTS):
            pieces = [block.parts[part] for block in blocks]
            if part in (_KEYS, _HEADERS) and any(pieces):
                pieces = [block.parts[part] or bytes(4 * len(block)) for block in blocks]
            parts.append(b"".join(pieces))
        return cls(parts)

    def __len__(self) -> int:
        return len(self.parts[_BODIES]) // 4

    def cut(self, start: int, stop: int) -> "Block":
        """A copy of some messages, which does not keep the whole block alive."""
        if stop - start == len(self):
            return self
        parts = self._cut(_BODIES, start, stop)
        parts += self._cut(_KEYS, start, stop) if self.parts[_KEYS] else (b"", b"")
        if self.parts[_HEADERS]:
            pairs = self._starts(_HEADERS)
            parts.append(bytes(self.parts[_HEADERS][4 * start : 4 * stop]))
            parts += self._cut(_NAMES, pairs[start], pairs[stop])
            parts += self._cut(_VALUES, pairs[start], pairs[stop])
        return Block(parts + [b""] * (_PARTS - len(parts)))

    def with_headers(self, added: Mapping[str, str]) -> "Block":
        headers = [{**self.headers(index), **added} for index in range(len(self))]
        rebuilt = Block.build([b""] * len(self), headers=headers)
        return Block([*self.parts[:_HEADERS], *rebuilt.parts[_HEADERS:]])

    def body(self, index: int) -> bytes:
        return self._value(_BODIES, index)

    def bodies(self) -> list[bytes]:
        lengths = sections.to_array("I", self.parts[_BODIES])
        return list(map(BytesIO(self.parts[_BODIES + 1]).read, lengths))

    def key(self, index: int) -> str | None:
        return (self._value(_KEYS, index).decode() or None) if self.parts[_KEYS] else None

    def headers(self, index: int) -> dict[str, str]:
        if not self.parts[_HEADERS]:
            return {}
        pairs = self._starts(_HEADERS)
        return {
            self._value(_NAMES, pair).decode(): self._value(_VALUES, pair).decode()
            for pair in range(pairs[index], pairs[index + 1])
        }

    def size_bytes(self, index: int) -> int:
        """What counts towards a queue's `max_bytes`."""
        text = [self.key(index) or "", *chain(*self.headers(index).items())]
        return len(self.body(index)) + len("".join(text).encode())

    def _starts(self, column: int) -> "array[int]":
        starts = self._offsets.get(column)
        if starts is None:
            lengths = sections.to_array("I", self.parts[column])
            starts = self._offsets[column] = array("I", accumulate(lengths, initial=0))
        return starts

    def _value(self, column: int, index: int) -> bytes:
        starts = self._starts(column)
        return bytes(self.parts[column + 1][starts[index] : starts[index + 1]])

    def _cut(self, column: int, start: int, stop: int) -> list[bytes]:
        lengths, data = self.parts[column : column + 2]
        if not lengths:
            return [b"", b""]
        starts = self._starts(column)
        return [bytes(lengths[4 * start : 4 * stop]), bytes(data[starts[start] : starts[stop]])]


def encode_bodies(bodies: Sequence[bytes], lengths: "array[int]") -> bytes:
    """The encoding of a block with no keys or headers, made with one copy of the bodies."""
    head = sections.head([4 * len(lengths), sum(lengths)])
    return b"".join([head, lengths, *bodies])


def _column(values: Sequence[bytes]) -> list[bytes]:
    return [array("I", map(len, values)).tobytes(), b"".join(values)]
