"""Which spellings mean the same name."""

import pytest

from headrace.name_matching import Names, suggestion

COMPOSED, DECOMPOSED = "caf\xe9", "cafe\u0301"


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("Unit Price", "UnitPrice"),
        ("UNIT_PRICE", "UnitPrice"),
        (" unit-price\xa0", "UnitPrice"),
        (DECOMPOSED, COMPOSED),
        ("A_B", "a_b"),
        ("a b", None),
        ("_id", None),
        ("cafe", None),
    ],
)
def test_a_spelling_means_one_name_or_none(spelling, name):
    assert Names(["UnitPrice", COMPOSED, "id", "a_b", "ab"]).find(spelling) == name


def test_a_looser_spelling_yields_to_the_name_itself():
    names = Names(["UnitPrice"])
    assert names.match(["unit_price", "unitprice", "other"]) == {"unitprice": "UnitPrice"}


def test_a_suggestion_that_looks_the_same_says_how_it_differs():
    assert suggestion(COMPOSED, [DECOMPOSED]) == (
        r"did you mean 'cafe\u0301'? It looks like 'caf\xe9', but stores accents another way"
    )
