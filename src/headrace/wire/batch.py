"""Messages on their way out of the broker: a block of content, and what the queue knows of each."""

import struct
from array import array
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from headrace.wire import sections
from headrace.wire.block import Block
from headrace.wire.sections import Bytes

_LEASE = struct.Struct("<qq")
STRETCH = struct.Struct("<6q")


class Column(IntEnum):
    """Numbers kept per message, in columns that exist only once some message needs them."""

    ATTEMPTS_SPENT = 0
    DELIVERIES = 1
    DEFERRALS = 2
    DUE_AT = 3  # Wall-clock milliseconds; 0 for none.
    EXPIRES_AT = 4

    @property
    def typecode(self) -> str:
        return "q" if self >= Column.DUE_AT else "I"

    def zeros(self, count: int) -> "array[int]":
        return array(self.typecode, (0,)) * count


_EXTRAS = tuple(Column)


class IdSpan(NamedTuple):
    """Neighbouring messages with consecutive ids, published together."""

    position: int
    length: int
    serial: int
    boot_id: int
    published_at_ms: int
    redrives: int


class Batch:
    """Not a dataclass, which msgspec would take apart in its own way between brokers."""

    __slots__ = (
        "content",
        "extras",
        "lease",
        "lease_ms",
        "priorities",
        "queue",
        "stretches",
        "suspect",
    )

    def __init__(
        self,
        queue: str,
        lease: int,
        lease_ms: int,
        stretches: Bytes,
        priorities: Bytes,
        extras: dict[Column, "array[int]"],
        content: Block,
    ) -> None:
        self.queue = queue
        self.lease = lease  # 0 unless the messages are being delivered.
        self.lease_ms = lease_ms  # 0 if the lease has no deadline.
        self.stretches = stretches
        self.priorities = priorities
        self.extras = extras
        self.content = content
        # Its one message may have killed a consumer. This adds a byte to the encoding, which older
        # clients cannot read, so it is set only for a connection that has sent HR.SHARED.
        self.suspect = False

    def __len__(self) -> int:
        return len(self.priorities)

    def iter_stretches(self) -> Iterator[IdSpan]:
        return map(IdSpan._make, STRETCH.iter_unpack(self.stretches))

    def extra(self, which: Column, index: int) -> int:
        column = self.extras.get(which)
        return column[index] if column else 0

    def encode(self) -> bytes:
        return b"".join(self.pieces())

    def pieces(self) -> list[Bytes]:
        """The encoding, not yet joined, so that a caller can add to it and copy the bodies once."""
        lease = _LEASE.pack(self.lease, self.lease_ms) + (b"\1" if self.suspect else b"")
        before: list[Bytes] = [self.queue.encode(), lease, self.stretches, self.priorities]
        content = [sections.head(list(map(len, self.content.parts))), *self.content.parts]
        after = [self.extras[each].tobytes() if each in self.extras else b"" for each in _EXTRAS]
        lengths = [*map(len, before), sum(map(len, content)), *map(len, after)]
        return [sections.head(lengths), *before, *content, *after]

    @classmethod
    def decode(cls, data: Bytes) -> "Batch":
        queue, lease, stretches, priorities, content, *columns = sections.unpack(
            data, 5 + len(_EXTRAS)
        )
        extras = {
            extra: sections.to_array(extra.typecode, column)
            for extra, column in zip(_EXTRAS, columns, strict=True)
            if column
        }
        token, lease_ms = _LEASE.unpack_from(lease)
        name = str(queue, "utf-8")
        batch = cls(name, token, lease_ms, stretches, priorities, extras, Block.decode(content))
        batch.suspect = len(lease) > _LEASE.size
        return batch
