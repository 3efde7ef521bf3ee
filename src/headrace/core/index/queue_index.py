"""The index of one queue: every message's status, size and address, by position.

Position is also the order of delivery within a priority, so there is no separate ready list: the
next message is the first with the right code, found by scanning bytes from a cursor.
"""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, groupby, starmap, takewhile

from headrace.core.index import aliases, ranges
from headrace.core.index.aliases import Alias, Aliases
from headrace.core.index.keyed_heap import NEVER, KeyedHeap
from headrace.core.index.page import PAGE_SLOTS, IndexPage
from headrace.core.index.ranges import Range, Ranges
from headrace.core.index.run import AVAILABLE, STATUS_BITS, WAITING, WITH_STATUS, Run, Status
from headrace.core.index.watcher import Watcher
from headrace.wire.batch import Column

# These bound the work of one step, however fragmented the queue is.
MAX_SELECTED_RANGES = 10_000
MAX_RUNS_TO_READ = 1000
_MAX_MESSAGES_FOR_AGE = 100

_NO_CODES, _NO_SIZES = bytearray(PAGE_SLOTS), array("I", [0] * PAGE_SLOTS)


class QueueIndex:
    """Pages in order of position, with totals and cursors that spare most scans of them."""

    __slots__ = (
        "_counts",
        "_cursors",
        "_firsts",
        "alarms",
        "aliases",
        "depth",
        "next_position",
        "pages",
        "size_bytes",
        "watchers",
    )

    def __init__(self, next_position: int = 0) -> None:
        self.next_position = next_position
        self.aliases: Aliases | None = None  # Until a message has one.
        self.watchers: tuple[Watcher, ...] = ()
        self._clear()

    def _clear(self) -> None:
        self.pages: list[IndexPage] = []
        self.depth = 0
        self.size_bytes = 0
        self.alarms: KeyedHeap[IndexPage] = KeyedHeap()  # No later than each page's next deadline.
        self._firsts: list[int] = []  # The first position of each page.
        self._counts: dict[int, int] = {}  # Messages by code.
        self._cursors: dict[int, int] = {}  # No message with the code is before this position.

    # Reading

    def count(self, *statuses: Status) -> int:
        total = 0
        for code, count in self._counts.items():
            if code & STATUS_BITS in statuses:
                total += count
        return total

    def codes(self, *statuses: Status) -> list[int]:
        """The codes in use with these statuses, in the order of delivery."""
        codes = []
        for code in self._counts:
            if code & STATUS_BITS in statuses:
                codes.append(code)
        return sorted(codes, reverse=True) if len(codes) > 1 else codes

    def select(
        self,
        codes: Iterable[int],
        max_count: int,
        max_bytes: int = NEVER,
        within: Range = (0, NEVER),
        max_runs: int = NEVER,
    ) -> tuple[Ranges, int]:
        """The first messages with these codes, and their size.

        One message may exceed `max_bytes`, and one page `max_runs`.
        """
        found: Ranges = []
        size_bytes = 0
        for code in codes if max_count > 0 else ():
            for page, first, last in self._scan(code, *within):
                end = first + max_count if first + max_count < last else last
                if size_bytes + (added_bytes := sum(page.sizes[first:end])) > max_bytes:
                    totals = list(accumulate(page.sizes[first:end]))
                    fitting = max(bisect_right(totals, max_bytes - size_bytes), 0 if found else 1)
                    if not fitting:
                        return found, size_bytes
                    end, added_bytes = first + fitting, totals[fitting - 1]
                taken = page.ranges(first, end)
                for start, stop in taken:
                    ranges.extend(found, start, stop)
                size_bytes += added_bytes
                if not (max_count := max_count - (end - first)) or end < last:
                    return found, size_bytes
                max_runs -= sum(starmap(page.count_runs, taken))
                if max_runs <= 0 or len(found) >= MAX_SELECTED_RANGES:
                    return found, size_bytes
        return found, size_bytes

    def with_status(self, status: Status) -> Ranges:
        """The positions of all such messages. This reads every page, and moves no cursor."""
        found: Ranges = []
        for code in self.codes(status):
            for page in self.pages:
                for stretch in _stretches(code).finditer(page.codes):
                    found += page.ranges(*stretch.span())
        return ranges.joined(found)

    def runs(self, wanted: Iterable[Range]) -> Iterator[Run]:
        for page, first, last in self._slots(wanted):
            yield from page.runs(first, last)

    def present(self, wanted: Iterable[Range]) -> Ranges:
        """Those of these positions that hold a message."""
        return [each for page, *slots in self._slots(wanted) for each in page.live_ranges(*slots)]

    def slot_of(self, position: int) -> tuple[IndexPage, int]:
        page = self.pages[bisect_right(self._firsts, position) - 1]
        return page, page.slot(position)

    def status(self, position: int) -> Status:
        page, slot = self.slot_of(position)
        return Status(page.codes[slot] & STATUS_BITS)

    def find_alias(self, alias: Alias) -> int | None:
        return self.aliases.find(alias) if self.aliases else None

    def group_by(self, kind: Column, wanted: Iterable[Range]) -> dict[int, Ranges]:
        """Sort positions by their value in a column."""
        groups: dict[int, Ranges] = {}
        for page, first, last in self._slots(wanted):
            start = page.positions[first]
            column = page.columns.get(kind)
            values = column[first:last] if column else bytes(last - first)
            for value, same in groupby(values):
                stop = start + len(list(same))
                ranges.extend(groups.setdefault(value, []), start, stop)
                start = stop
        return groups

    def first_expiry(self, wanted: Iterable[Range]) -> int:
        if self.alarms.lowest == NEVER:
            return NEVER
        return min([_first_expiry(*slots) for slots in self._slots(wanted)], default=NEVER)

    def ready_since_ms(self) -> int:
        """When the oldest message that is not delayed became ready, or NEVER if there is none.

        Messages arrive in order of position, so the search ends at the first that was ready on
        arrival. Where all were delayed or moved here, only the front of the queue is searched.
        """
        earliest = NEVER
        for code in self.codes(*AVAILABLE, Status.LEASED, Status.CLAIMED):
            room = _MAX_MESSAGES_FOR_AGE
            for page, first, last in self._scan(code, 0, NEVER):
                due = page.columns.get(Column.DUE_AT)
                times = list(takewhile(bool, due[first : min(last, first + room)])) if due else []
                earliest = min([earliest, *times])
                if not (room := room - len(times)):
                    break
                if (slot := first + len(times)) < last:
                    earliest = min(earliest, page.published_at_ms(slot))
                    break
        return earliest

    def locate(self, ids: Iterable[tuple[int, int]]) -> dict[tuple[int, int], int]:
        """The positions of those (serial, boot id) pairs that are in the queue."""
        wanted = sorted(ids)
        found = {}

        def between(low: int, high: int) -> list[tuple[int, int]]:
            return wanted[bisect_left(wanted, (low,)) : bisect_left(wanted, (high,))]

        low, high = (wanted[0][0], wanted[-1][0]) if wanted else (0, 0)
        for page in self.pages:
            if high < page.serials[0] or page.serials[1] <= low or not between(*page.serials):
                continue
            for start, stop, (serial, boot_id, *_) in page.extents():
                if high < serial or serial + stop - start <= low:
                    continue
                for id in between(serial, serial + stop - start):
                    position = start + id[0] - serial
                    if id[1] == boot_id and page.holds(position):
                        found[id] = position
        return found

    def page_from(self, position: int) -> IndexPage | None:
        """The first page that begins at or after a position, for walks that pause."""
        index = bisect_left(self._firsts, position)
        return self.pages[index] if index < len(self.pages) else None

    def page_reaching(self, position: int) -> IndexPage | None:
        """The first page that has a slot at or after a position."""
        index = bisect_right(self._firsts, position)
        if index and position <= self.pages[index - 1].positions[-1]:
            return self.pages[index - 1]
        return self.pages[index] if index < len(self.pages) else None

    # Changing

    def watch(self, watcher: Watcher) -> None:
        self.watchers += (watcher,)

    def unwatch(self, watcher: Watcher) -> None:
        self.watchers = tuple(each for each in self.watchers if each is not watcher)

    def ensure_aliases(self) -> Aliases:
        if self.aliases is None:
            self.aliases = Aliases()
            self.watch(self.aliases)
        return self.aliases

    def append(self, run: Run) -> None:
        """Add messages at the back, whatever position the run had before."""
        run.position = self.next_position
        for code, count in _tally(run.codes):
            self._account(code, count, run.position)
        self.depth += (count := len(run.codes))
        self.next_position += count
        while True:
            if not self.pages or len(self.pages[-1].codes) == PAGE_SLOTS:
                self.pages.append(IndexPage(run.position))
                self._firsts.append(run.position)
            page = self.pages[-1]
            room = PAGE_SLOTS - len(page.codes)
            fits = len(run.codes) <= room
            self.size_bytes += page.append(run if fits else run.cut(0, room))
            if run.columns:
                self.alarms.lower(page, run.first_deadline_ms)
                self._add_aliases(page, PAGE_SLOTS - room, len(page.codes), run.columns)
            if fits:
                return
            run = run.cut(room, len(run))

    def adopt(self, page: IndexPage, alarm_ms: int) -> None:
        """Add a whole page from a snapshot."""
        self.pages.append(page)
        self._firsts.append(page.positions[0])
        for code, count in _tally(page.codes.replace(b"\0", b"")):
            self._account(code, count, page.positions[0])
        self.depth += page.live
        self.size_bytes += page.size_bytes
        self.alarms.set(page, alarm_ms)

    def change(
        self, wanted: Ranges, status: Status, counting: Sequence[Column] = (), due_at_ms: int = 0
    ) -> None:
        """Give messages a new status, and add one to each of their `counting` columns."""
        for page, first, last in self._slots(wanted):
            page.own()
            codes, changed = page.codes[first:last], WITH_STATUS[status]
            page.codes[first:last] = codes.translate(changed)
            for code, count in _tally(codes):
                self._discount(code, count)
                self._account(changed[code], count, page.positions[first])
            for kind in counting:
                _count_once_more(page.column(kind), first, last)
            if due_at_ms:
                page.column(Column.DUE_AT)[first:last] = array("q", (due_at_ms,)) * (last - first)
            if status in WAITING:
                self.alarms.lower(page, min(due_at_ms or NEVER, _first_expiry(page, first, last)))
            for watcher in self.watchers:
                watcher.changed(page, first, last, codes)

    def tag(self, start: int, columns: dict[Column, "array[int]"]) -> None:
        """Give the messages from a position on, which must all be here, these values."""
        stop = start + len(next(iter(columns.values())))
        for page, first, last in self._slots([(start, stop)]):
            page.own()
            skipped = page.positions[first] - start
            for kind, values in columns.items():
                page.column(kind)[first:last] = values[skipped : skipped + last - first]
            self._add_aliases(page, first, last, columns)

    def mark(self, wanted: Ranges, kind: Column, value: int) -> None:
        """Give all of these messages one value, which is no part of an alias."""
        values = array(kind.typecode, (value,))
        for page, first, last in self._slots(wanted):
            page.own()
            page.column(kind)[first:last] = values * (last - first)

    def move_expiries(self, wanted: Ranges, by_ms: int) -> None:
        for page, first, last in self._slots(wanted):
            if Column.EXPIRES_AT in page.columns:
                page.own()
                times = page.columns[Column.EXPIRES_AT]
                moved = [at_ms and max(1, at_ms + by_ms) for at_ms in times[first:last]]
                times[first:last] = array("q", moved)
                self.alarms.lower(page, _first_expiry(page, first, last))

    def drop_column(self, kind: Column) -> None:
        for page in self.pages:
            if kind in page.columns:
                page.own()
                del page.columns[kind]

    def remove(self, wanted: Ranges) -> None:
        for page, first, last in self._slots(wanted):
            for watcher in self.watchers:
                watcher.removing(page, first, last)
            page.own()
            for code, count in _tally(page.codes[first:last]):
                self._discount(code, count)
            self.depth -= (count := last - first)
            self._grow(page, -sum(page.sizes[first:last]))
            page.live -= count
            page.codes[first:last] = _NO_CODES[:count]
            page.sizes[first:last] = _NO_SIZES[:count]
            if not page.live:
                index = bisect_left(self._firsts, page.positions[0])
                del self.pages[index], self._firsts[index]
                self.alarms.discard(page)

    def remove_unclaimed(self) -> None:
        """Rebuild from the pages that hold claimed messages, so the others cost nothing."""
        claimed = self.codes(Status.CLAIMED)
        kept = [page for page in self.pages if any(code in page.codes for code in claimed)]
        self._clear()
        for watcher in self.watchers:
            watcher.cleared()
        for page in kept:
            self.adopt(page, NEVER)
            self.remove(page.unclaimed_ranges())
            for _, first, last in self._slots(page.live_ranges(0, len(page.codes))):
                self._add_aliases(page, first, last, page.columns)

    def repoint(self, start: int, stop: int, address: int, slot: int, note: int) -> None:
        """Point those messages of a run that are still here at a new copy of their content."""
        for page, first, last in self._slots([(start, stop)]):
            for low, high in page.live_ranges(first, last):
                for run in page.runs(*page.slots(low, high)):
                    page.repoint(*run.range, address, slot + run.position - start, note)

    def rewrite(self, position: int, address: int, slot: int, size_bytes: int) -> None:
        """Give one message other content."""
        [(page, first, _)] = self._slots([(position, position + 1)])
        page.repoint(position, position + 1, address, slot, 0)
        self._grow(page, size_bytes - page.sizes[first])
        page.sizes[first] = size_bytes

    def repack(self, page: IndexPage) -> None:
        """Free the slots of a mostly empty page, moving its survivors into the page before.

        Otherwise one long-delayed message in a thousand would keep all thousand slots.
        """
        if page.live * 2 > len(page.codes):
            return
        index = bisect_left(self._firsts, page.positions[0])
        runs = list(page.live_runs())
        if index and len(self.pages[index - 1].codes) + page.live <= PAGE_SLOTS:
            target = self.pages[index - 1]
            del self.pages[index], self._firsts[index]
        else:
            target = self.pages[index] = IndexPage(runs[0].position)
            self._firsts[index] = runs[0].position
        for run in runs:
            target.append(run)
        self.alarms.lower(target, self.alarms.rank(page))
        self.alarms.discard(page)

    def check_invariants(self) -> None:
        pages, end = self.pages, 0
        assert self._firsts == [page.positions[0] for page in pages], "a page cannot be found"
        counts: Counter[int] = Counter()
        for page in pages:
            page.check_invariants()
            assert end <= page.positions[0], "pages overlap"
            end = page.positions[-1] + 1
            assert self.alarms.rank(page) <= page.next_deadline_ms(), "a page's alarm is late"
            for code, count in _tally(page.codes.replace(b"\0", b"")):
                counts[code] += count
                first = page.positions[page.codes.index(code)]
                assert self._cursors.get(code, NEVER) <= first, "a cursor has passed a message"
        assert end <= self.next_position, "a position would be used twice"
        assert self._counts == dict(counts), "the counts by status differ from the pages"
        assert self.depth == counts.total(), "the depth differs from the pages"
        assert self.size_bytes == sum(page.size_bytes for page in pages), "the bytes differ"
        assert set(self.alarms) <= set(pages), "a page that has gone has an alarm"
        (self.aliases or Aliases()).check_invariants(pages)

    def _add_aliases(
        self, page: IndexPage, first: int, last: int, kinds: Container[Column]
    ) -> None:
        for pair in aliases.PAIRS:
            if pair[0] in kinds:
                self.ensure_aliases().add(page, first, last, pair)

    def _slots(self, wanted: Iterable[Range]) -> list[tuple[IndexPage, int, int]]:
        """Translate positions to slots."""
        found = []
        for start, stop in wanted:
            index = (bisect_right(self._firsts, start) or 1) - 1
            for page in self.pages[index : bisect_left(self._firsts, stop, index)]:
                first, last = page.slots(start, stop)
                if first < last:
                    found.append((page, first, last))
        return found

    def _scan(self, code: int, start: int, stop: int) -> Iterator[tuple[IndexPage, int, int]]:
        """Stretches of slots with one code, in order."""
        if not (remaining := self._counts.get(code)):
            return
        if from_cursor := start <= self._cursors[code]:
            start = self._cursors[code]
        for index in range((bisect_right(self._firsts, start) or 1) - 1, len(self.pages)):
            page = self.pages[index]
            if not remaining or self._firsts[index] >= stop:
                return
            if code not in page.codes:
                continue
            for stretch in _stretches(code).finditer(page.codes, *page.slots(start, stop)):
                first, last = stretch.span()
                if from_cursor:
                    self._cursors[code], from_cursor = page.positions[first], False
                remaining -= last - first
                yield page, first, last

    def _grow(self, page: IndexPage, size_bytes: int) -> None:
        page.size_bytes += size_bytes
        self.size_bytes += size_bytes

    def _account(self, code: int, count: int, position: int) -> None:
        if code not in self._counts:
            self._counts[code], self._cursors[code] = count, position
            return
        self._counts[code] += count
        if position < self._cursors[code]:
            self._cursors[code] = position

    def _discount(self, code: int, count: int) -> None:
        if left := self._counts[code] - count:
            self._counts[code] = left
        else:
            del self._counts[code], self._cursors[code]


def _tally(codes: bytes | bytearray) -> list[tuple[int, int]]:
    """How often each code occurs. A pass for each code beats a step for each message."""
    tally = []
    while codes:
        tally.append((code := codes[0], count := codes.count(code)))
        if count == len(codes):
            break
        codes = codes.replace(codes[:1], b"")
    return tally


@cache
def _stretches(code: int) -> re.Pattern[bytes]:
    byte = re.escape(bytes([code]))
    return re.compile(byte + byte + b"*")  # A literal first byte makes the search much faster.


def _count_once_more(column: "array[int]", first: int, last: int) -> None:
    if last - first > 1 and column[first : last - 1] == column[first + 1 : last]:
        # They share one history, as is usual, so they need no step each.
        column[first:last] = array("I", (column[first] + 1 & 0xFFFFFFFF,)) * (last - first)
    else:
        for slot in range(first, last):
            column[slot] = column[slot] + 1 & 0xFFFFFFFF


def _first_expiry(page: IndexPage, first: int, last: int) -> int:
    times = page.columns.get(Column.EXPIRES_AT)
    return min(filter(None, times[first:last]), default=NEVER) if times else NEVER
