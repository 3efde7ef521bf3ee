"""Rules that may be long are generators, so that their driver can pause them.

Each step yields the work that it did, in units of roughly a microsecond. No other rule may run
until the last step has, so a rule in steps is as atomic as any other.
"""

from collections.abc import Generator, Iterator, Sequence
from typing import TypeAlias, TypeVar

T = TypeVar("T")

Steps: TypeAlias = Generator[int, None, T]

RECORD_WORK = 25  # To commit one record.


def finish(steps: Steps[T]) -> T:
    """Run them all, without a pause."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


def chunks(items: Sequence[T], size: int = 1000) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
