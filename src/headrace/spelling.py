"""Help with a misspelt name."""

from collections.abc import Iterable
from difflib import get_close_matches


def suggestion(name: str, known: Iterable[str]) -> str:
    spellings = {each.lower(): each for each in known}
    close = get_close_matches(name.lower(), spellings, n=1)
    return (
        f"did you mean {spellings[close[0]]}?" if close else f"use {', '.join(spellings.values())}"
    )
