"""Sets of positions, kept as half-open ranges."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Generic, TypeVar

Range = tuple[int, int]
Ranges = list[Range]
T = TypeVar("T")

_start = itemgetter(0)


def total(ranges: Iterable[Range]) -> int:
    count = 0
    for start, stop in ranges:
        count += stop - start
    return count


def extend(ranges: Ranges, start: int, stop: int) -> None:
    """Append a range, joining it to the last if they touch."""
    if ranges and ranges[-1][1] == start:
        start = ranges.pop()[0]
    ranges.append((start, stop))


def coalesce(positions: Iterable[int]) -> Ranges:
    ranges: Ranges = []
    for position in positions:
        extend(ranges, position, position + 1)
    return ranges


def joined(apart: Ranges) -> Ranges:
    """In order, with those that touch made one."""
    if len(apart) == 1:
        return apart
    ranges: Ranges = []
    for start, stop in sorted(apart):
        extend(ranges, start, stop)
    return ranges


def window(ranges: Iterable[Range], skip: int, count: int) -> Iterator[Range]:
    """The `count` positions that follow the first `skip`."""
    for start, stop in ranges:
        if count <= 0:
            return
        first = start + skip
        skip = max(0, first - stop)
        if first < stop:
            yield first, min(stop, first + count)
            count -= stop - first


class RangeMap(Generic[T]):
    """Maps positions to values, at the cost of one entry for each range."""

    __slots__ = ("spans",)

    def __init__(self, spans: Iterable[tuple[int, int, T]] = ()) -> None:
        self.spans = sorted(spans, key=_start)

    def __bool__(self) -> bool:
        return bool(self.spans)

    def ranges(self) -> Ranges:
        return [(start, stop) for start, stop, _ in self.spans]

    def total(self) -> int:
        return sum([stop - start for start, stop, _ in self.spans])

    def split(self, start: int, stop: int) -> tuple[Ranges, Ranges]:
        """The parts of a range that are in the map, and the parts that are not."""
        if self._is_just(start, stop):
            return [(start, stop)], []
        inside: Ranges = []
        outside: Ranges = []
        for low, high, _ in self.spans[self._overlapping(start, stop)]:
            if low > start:
                outside.append((start, low))
            extend(inside, max(low, start), min(high, stop))
            start = high
        if start < stop:
            outside.append((start, stop))
        return inside, outside

    def within(self, start: int, stop: int) -> list[tuple[int, int, T]]:
        spans = self.spans[self._overlapping(start, stop)]
        return [(max(low, start), min(high, stop), value) for low, high, value in spans]

    def put(self, start: int, stop: int, value: T) -> None:
        self._replace(start, stop, [(start, stop, value)])

    def remove(self, start: int, stop: int) -> None:
        if self._is_just(start, stop):
            self.spans.clear()
        else:
            self._replace(start, stop, [])

    def _is_just(self, start: int, stop: int) -> bool:
        """Most leases are settled whole, and that needs no search."""
        return len(self.spans) == 1 and self.spans[0][:2] == (start, stop)

    def _replace(self, start: int, stop: int, spans: list[tuple[int, int, T]]) -> None:
        where = self._overlapping(start, stop)
        if old := self.spans[where]:
            if old[0][0] < start:
                spans.insert(0, (old[0][0], start, old[0][2]))
            if old[-1][1] > stop:
                spans.append((stop, old[-1][1], old[-1][2]))
        self.spans[where] = spans

    def _overlapping(self, start: int, stop: int) -> slice:
        first = bisect_left(self.spans, (start,))
        if first and self.spans[first - 1][1] > start:
            first -= 1
        return slice(first, bisect_left(self.spans, (stop,), first))
