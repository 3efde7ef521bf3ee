"""What the index knows about messages, in the form in which they enter and leave it."""

import struct
from array import array
from collections.abc import Iterable
from enum import IntEnum
from itertools import compress
from operator import mul
from typing import NamedTuple

import msgspec

from headrace.core.index.keyed_heap import NEVER
from headrace.wire.batch import Column


class Status(IntEnum):
    """A message's code is one byte: its status plus its priority. A code of 0 means gone."""

    READY = 0x10
    ISOLATED = 0x20  # Ready, but suspected of killing consumers: it is delivered on its own.
    DELAYED = 0x30
    LEASED = 0x40
    CLAIMED = 0x50


AVAILABLE = (Status.ISOLATED, Status.READY)
WAITING = (*AVAILABLE, Status.DELAYED)
STATUS_BITS = 0xF0
PRIORITY_BITS = 0x0F

# Tables for bytes.translate, which changes a whole range of codes in one call.
WITH_STATUS = {
    status: bytes(status | code & PRIORITY_BITS for code in range(256)) for status in Status
}
PRIORITY_OF = bytes(code & PRIORITY_BITS for code in range(256))
IS_DELAYED = bytes(code & STATUS_BITS == Status.DELAYED for code in range(256))

_SHOWN = frozenset(kind for kind in Column if kind <= Column.EXPIRES_AT)
_SHOWN_AS_THEY_ARE = _SHOWN - {Column.DUE_AT}


class Origin(NamedTuple):
    """What the messages of one run share. Serial and slot count up from its first message."""

    serial: int
    boot_id: int
    published_at_ms: int
    address: int  # Of the block that holds the content.
    slot: int  # Within that block.
    note: int = 0  # Address of a block with a dead letter's added headers, or 0.
    redrives: int = 0

    def skip(self, count: int) -> "Origin":
        if not count:
            return self
        serial, boot_id, published_at_ms, address, slot, note, redrives = self
        return Origin(
            serial + count, boot_id, published_at_ms, address, slot + count, note, redrives
        )


ORIGIN = struct.Struct("<qqqqHqI")
_REPLY_BYTES = 2**20


class Run(msgspec.Struct):
    """Messages that are neighbours in their queue, in their block and by id."""

    position: int
    origin: Origin
    codes: bytes | bytearray
    sizes: "array[int]"
    columns: dict[Column, "array[int]"]

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def range(self) -> tuple[int, int]:
        return self.position, self.position + len(self.codes)

    @property
    def public_columns(self) -> dict[Column, "array[int]"]:
        """The index keeps a due time that has come, for the queue's age. Clients see none."""
        if _SHOWN_AS_THEY_ARE.issuperset(self.columns):
            return self.columns
        shown = {kind: column for kind, column in self.columns.items() if kind in _SHOWN}
        if due := shown.get(Column.DUE_AT):
            shown[Column.DUE_AT] = array("q", map(mul, due, self.codes.translate(IS_DELAYED)))
        return shown

    @property
    def first_deadline_ms(self) -> int:
        """The earliest time at which one of them is due or expires, or NEVER."""
        earliest = NEVER
        if due := self.columns.get(Column.DUE_AT):
            delayed = compress(due, self.codes.translate(IS_DELAYED))
            earliest = min(filter(None, delayed), default=NEVER)
        if expires := self.columns.get(Column.EXPIRES_AT):
            earliest = min(earliest, min(filter(None, expires), default=NEVER))
        return earliest

    def follows(self, earlier: "Run") -> bool:
        """Whether its messages come next in the same block, as when a page's end divided a run."""
        return earlier.origin.skip(len(earlier.codes)) == self.origin

    def cut(self, start: int, stop: int) -> "Run":
        return Run(
            self.position + start,
            self.origin.skip(start),
            self.codes[start:stop],
            self.sizes[start:stop],
            {kind: column[start:stop] for kind, column in self.columns.items()},
        )


def one_reply(runs: Iterable[Run]) -> list[Run]:
    """As many runs as make a good reply to a bulk read. Larger ones fall out of the CPU's cache.

    It ends with its last block, since a block that two replies share must be cut and kept.
    """
    taken: list[Run] = []
    cost = 0
    for run in runs:
        if cost >= _REPLY_BYTES and not run.follows(taken[-1]):
            break
        taken.append(run)
        cost += sum(run.sizes) + 50 * len(run) + 1000
    return taken
