"""Work that may be long is a generator, so that its driver can pause it.

Each step yields the work that it did, in units of roughly a microsecond. They are counted and not
timed, so the same request always pauses in the same places.
"""

from collections.abc import Generator, Iterator, Sequence
from heapq import merge
from itertools import islice
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Ordered = TypeVar("Ordered", bound=str | tuple[Any, ...])

Steps: TypeAlias = Generator[int, None, T]

RECORD_WORK = 25  # To commit one record.
_CHUNK = 1000


def finish(steps: Steps[T]) -> T:
    """Run them all, without a pause."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


def chunks(items: Sequence[T], size: int = _CHUNK) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def sort(items: Sequence[Ordered], limit: int | None = None) -> Steps[list[Ordered]]:
    """The least `limit` of them, or all, in order."""
    if len(items) <= _CHUNK:
        return sorted(items)[:limit]
    parts = []
    for some in chunks(items, 4 * _CHUNK):
        parts.append(sorted(some))
        yield len(some)
    in_order: list[Ordered] = []
    merged = islice(merge(*parts), limit)
    while some := list(islice(merged, _CHUNK)):
        in_order += some
        yield len(some)
    return in_order
