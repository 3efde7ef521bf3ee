"""Finding a message by another name than its position: a unique value, a job id, or its id.

An alias is 128 bits. A message carries it in a pair of columns, so it travels with the message when
that moves. This table points the other way. It has 24 bytes for each alias, in buckets that are
searched as bytes.
"""

import struct
from hashlib import blake2b

from headrace.core.index.page import IndexPage
from headrace.core.index.run import Status
from headrace.core.index.watcher import Watcher
from headrace.wire.batch import Column

Alias = tuple[int, int]  # Its first half is never 0, which stands for no alias.
ColumnPair = tuple[Column, Column]

UNIQUE: ColumnPair = Column.UNIQUE, Column.UNIQUE_REST
JOB_ID: ColumnPair = Column.JOB_ID, Column.JOB_ID_REST
ID: ColumnPair = Column.SERIAL, Column.BOOT_ID  # Only results have it.
PAIRS = UNIQUE, JOB_ID, ID

_ALIAS = struct.Struct("<qq")
_ENTRY = struct.Struct("<qqq")  # The alias and the position.
_BUCKET_BITS = 0xFFFF


def alias_of(pair: ColumnPair, queue_name: str, text: str) -> Alias:
    """It depends on the queue, so a dead letter's job id clashes with none where it goes."""
    named = f"{int(pair[0])}\0{queue_name}\0{text}".encode(errors="surrogatepass")
    first, rest = _ALIAS.unpack(blake2b(named, digest_size=16).digest())
    return first or 1, rest


class Aliases(Watcher):
    """The aliases of one queue's messages."""

    __slots__ = ("buckets",)

    def __init__(self) -> None:
        self.buckets: dict[int, bytes] = {}  # Immutable, so a snapshot needs only a shallow copy.

    def find(self, alias: Alias) -> int | None:
        """The position of the message that most recently got this alias."""
        entries = self.buckets.get(alias[0] & _BUCKET_BITS, b"")
        offset = entries.rfind(_ALIAS.pack(*alias))
        if offset < 0 or offset % _ENTRY.size:
            return None
        position: int = _ENTRY.unpack_from(entries, offset)[2]
        return position

    def add(self, page: IndexPage, first: int, last: int, pair: ColumnPair) -> None:
        buckets = self.buckets
        for bucket, entry in _entries(page, first, last, pair):
            buckets[bucket] = buckets.get(bucket, b"") + entry

    def adopt(self, entries: bytes) -> None:
        """Add a whole bucket from a snapshot."""
        self.buckets[_ENTRY.unpack_from(entries)[0] & _BUCKET_BITS] = entries

    def changed(self, page: IndexPage, first: int, last: int, old_codes: bytearray) -> None:
        """A message gives up its unique value, for good, when it is first handed out."""
        if page.codes[first] >= Status.LEASED and Column.UNIQUE in page.columns:
            self._remove(page, first, last, UNIQUE)
            page.columns[Column.UNIQUE][first:last] = Column.UNIQUE.zeros(last - first)

    def removing(self, page: IndexPage, first: int, last: int) -> None:
        for pair in PAIRS:
            self._remove(page, first, last, pair)

    def cleared(self) -> None:
        self.buckets = {}

    def check_invariants(self, pages: list[IndexPage]) -> None:
        carried = [
            entry
            for page in pages
            for start, stop in page.live_ranges(0, len(page.codes))
            for pair in PAIRS
            for _, entry in _entries(page, *page.slots(start, stop), pair)
        ]
        listed = _ENTRY.iter_unpack(b"".join(self.buckets.values()))
        assert sorted(map(_ENTRY.unpack, carried)) == sorted(listed), "the aliases are out of step"

    def _remove(self, page: IndexPage, first: int, last: int, pair: ColumnPair) -> None:
        buckets = self.buckets
        for bucket, entry in _entries(page, first, last, pair):
            if left := buckets.get(bucket, b"").replace(entry, b"", 1):
                buckets[bucket] = left
            else:
                buckets.pop(bucket, None)


def _entries(page: IndexPage, first: int, last: int, pair: ColumnPair) -> list[tuple[int, bytes]]:
    """The bucket and the entry of each alias of one kind in these slots."""
    if pair[0] not in page.columns:
        return []
    starts, rests, found = page.columns[pair[0]], page.columns[pair[1]], []
    for slot in range(first, last):
        if start := starts[slot]:
            entry = _ENTRY.pack(start, rests[slot], page.positions[slot])
            found.append((start & _BUCKET_BITS, entry))
    return found
