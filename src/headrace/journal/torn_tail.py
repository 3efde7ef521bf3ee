"""Keeping a copy of the interrupted write that recovery cuts off."""

from contextlib import closing
from itertools import count

from headrace.journal.disk import Disk
from headrace.journal.disk_reserve import Space

DRAFT_NAME = "torn.new"


def keep(disk: Disk, space: Space, name: str, tail: bytes) -> str:
    """Returns the copy's name. However often this fails or is repeated, there is one copy."""
    others = _other_tails(disk, name, tail)
    # The frame written in a torn one's place can tear too.
    names = (f"{name}.{number}" if number > 1 else name for number in count(1))
    kept_as = next(each for each in names if each not in others)
    try:
        with closing(space.retry_with_reserve(lambda: disk.open(DRAFT_NAME, create=True))) as draft:
            space.retry_with_reserve(lambda: draft.write(0, tail), len(tail))
            draft.sync()
        space.retry_with_reserve(lambda: disk.rename(DRAFT_NAME, kept_as))
    except OSError:
        disk.remove(DRAFT_NAME)
        raise
    disk.sync_folder()
    return kept_as


def _other_tails(disk: Disk, name: str, tail: bytes) -> set[str]:
    """Of the same place. Also removes the partial copies that the first release named with `+`."""
    others = set()
    for each in disk.names():
        if each.startswith(name) and not each[len(name) :][:1].isdigit():
            with closing(disk.open_to_read(each)) as file:
                kept = file.read(0, len(tail) + 1)
            if not kept or (each.endswith("+") and tail.startswith(kept)):
                disk.remove(each)
            elif kept != tail:
                others.add(each)
    return others
