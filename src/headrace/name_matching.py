"""Names as people spell them: matching other spellings, and help with a misspelt one."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches

_WORD_BREAK = re.compile(r"\s+|(?<=[^\W_])[_-]+(?=[^\W_])")


def composed(text: str) -> str:
    """Each accent joined to its letter, as keyboards type it. macOS often stores them apart."""
    return unicodedata.normalize("NFC", text)


class Names:
    """Finds which of some names is meant: `unit price` and `UNIT_PRICE` both mean `UnitPrice`.

    A leading underscore counts, since `_id` and `id` are often different things. A spelling that
    could mean two of the names means neither.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._by_lower_case = {name.lower(): name for name in names}
        counts = Counter(map(_simplified, self._by_lower_case))
        self._by_simplified = {
            _simplified(name): name
            for name in self._by_lower_case.values()
            if counts[_simplified(name)] == 1
        }

    def find(self, spelling: str) -> str | None:
        exact = self._by_lower_case.get(spelling.lower())
        return self._by_simplified.get(_simplified(spelling)) if exact is None else exact

    def match(self, spellings: Iterable[str]) -> dict[str, str]:
        """The name for each of one record's keys that has one.

        A key that differs only in letter case wins over looser spellings, which are left out.
        """
        found = {each: name for each in spellings if (name := self.find(each)) is not None}
        taken = {name for each, name in found.items() if each.lower() == name.lower()}
        return {
            each: name
            for each, name in found.items()
            if name not in taken or each.lower() == name.lower()
        }


def suggestion(name: str, known: Iterable[str]) -> str:
    spellings = {each.lower(): each for each in known}
    for each in spellings.values():
        if each != name and composed(each) == composed(name):
            return f"did you mean {each!a}? It looks like {name!a}, but stores accents another way"
    close = get_close_matches(name.lower(), spellings, n=1)
    return (
        f"did you mean {spellings[close[0]]}?" if close else f"use {', '.join(spellings.values())}"
    )


def _simplified(name: str) -> str:
    return _WORD_BREAK.sub("", composed(name.lower()))
