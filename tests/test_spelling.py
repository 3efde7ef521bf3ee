"""Which spellings mean the same name."""

import pytest

from headrace.spelling import Names, composed_sql, suggestion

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


def test_only_bare_names_in_sql_are_composed():
    sql = "SELECT {0}, `{1}`, 'it\\'s {1}' -- don't\n, 1-{0}/2 FROM {0} WHERE s = \"{1}\""
    assert composed_sql(sql.format(DECOMPOSED, DECOMPOSED)) == sql.format(COMPOSED, DECOMPOSED)


def test_a_suggestion_that_looks_the_same_says_how_it_differs():
    assert suggestion(COMPOSED, [DECOMPOSED]) == (
        r"did you mean 'cafe\u0301'? It looks like 'caf\xe9', but stores accents another way"
    )
