"""Listing queues, in steps. Only the names are needed, so other rules may run between them."""

from collections.abc import Callable, Sequence

from headrace.core.steps import Steps, chunks, sort


def names_in_order(
    names: Sequence[str], wanted: Callable[[str], bool], after: str = "", limit: int | None = None
) -> Steps[list[str]]:
    """The first of the wanted names that follow `after`."""
    found: list[str] = []
    for some in chunks(names):
        found += filter(wanted, filter(after.__lt__, some))
        yield len(some) // 2
    return (yield from sort(found, limit))
