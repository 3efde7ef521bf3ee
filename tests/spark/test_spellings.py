"""Names and numbers as people type them give the same rows as clean ones."""

import json
from decimal import Decimal

import pytest

from headrace.pipeline.bulk.formats import find_files
from headrace.pipeline.bulk.inputs import as_lookup

COMPOSED, DECOMPOSED = "caf\xe9", "cafe\u0301"
BOTH_WAYS = [(COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)]


@pytest.mark.parametrize(("stored", "typed"), BOTH_WAYS)
def test_a_file_is_found_however_its_accents_are_stored(tmp_path, monkeypatch, stored, typed):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / stored / f"{stored}.csv"
    path.parent.mkdir()
    path.write_text("a\n1\n")
    for pattern in (f"{typed}/{typed}.csv", f"*/{typed}*"):
        [found] = find_files([pattern], None)
        assert path.samefile(found)


def test_sql_finds_a_queue_however_its_accents_are_stored(command, client, queue):
    client.publish(queue + DECOMPOSED, "x")
    tables = f"{queue}{COMPOSED} a JOIN {queue}{DECOMPOSED} b JOIN `{queue}{COMPOSED}` c"
    assert json.loads(command("sql", f"SELECT c.body FROM {tables}", "--json")) == [{"body": "x"}]


def test_a_lookup_is_read_as_load_reads_it(spark, tmp_path):
    (tmp_path / f"{DECOMPOSED}.csv").write_text(
        "k,n,x\na,\u22121.5,1e-05\nb,2,2\nTotal,0.5,\n", "utf-8"
    )
    (tmp_path / "a.json").write_text('[\n {"k": "a"},\n {"k": "b"}\n]')
    found = as_lookup(spark, f"{tmp_path}/{COMPOSED}.csv").collect()
    assert list(map(tuple, found)) == [("a", Decimal("-1.5"), 1e-05), ("b", 2, 2)]
    assert [row.k for row in as_lookup(spark, f"{tmp_path}/a.json").collect()] == ["a", "b"]
