"""Running pipelines."""

import json
import threading
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pyarrow import parquet

from headrace import HeadraceError, Outgoing, ReaderBusy
from tests.spark.support import (
    browse_all,
    dead_letters,
    delta_table,
    in_delta,
    in_parquet,
    in_queue,
    numbered,
)
from tests.support import adds_up, eventually


def counts(summary):
    return summary.read, summary.passed, summary.rejected, summary.duplicates


def test_good_rows_land_and_the_rest_are_dead_lettered_unchanged(pipeline, client, queue, tmp_path):
    bad = {
        b'{"n": -1}': "positive: expected n > 0",
        b'{"price": 1}': "positive: expected n > 0",
        b'{"n": 1, "price": 1.005}': 'price: has more than 2 decimal places (got "1.005")',
        b"\xff": "the body is not UTF-8 (at byte 0)",
        b"": "the body is empty",
    }
    good = '{"N": "6", "price": 2.55, "at": "2010-12-01 08:26:00.123456", "tip": 1}'
    client.publish_many(queue, [*bad, Outgoing(good, key="k")])
    schema = "n int, price decimal(10,2), at timestamp"
    summary = pipeline({"metadata": ["key"]}, schema=schema, expect={"positive": "n > 0"}).run()

    assert (counts(summary), summary.unknown_fields) == ((6, 1, 5, 0), {"tip": 1})
    at = datetime(2010, 12, 1, 8, 26, 0, 123456, UTC)
    assert parquet.read_table(tmp_path / "out").to_pylist() == [
        {"n": 6, "price": Decimal("2.55"), "at": at, "_key": "k"}
    ]
    assert dead_letters(client, queue) == bad
    assert client.stats(queue).depth == 0
    assert adds_up(client.stats(queue))


def test_several_sinks_each_get_their_rows(pipeline, client, queue, tmp_path):
    (tmp_path / "regions.csv").write_text("Regions\ncode;region;rate\n007;a/b é=1%;0,5\n")
    client.publish_many(queue, numbered(0, 6, code="007") + numbered(6, 9, code="8"))
    summary = pipeline(
        {"max_messages": 5},
        schema="n int, code string",
        lookups={"regions": tmp_path / "regions.csv"},
        transform="SELECT n, region, n * rate AS tax FROM messages LEFT JOIN regions USING (code)",
        sinks=[
            {"parquet": tmp_path / "out [1]"},
            {"parquet": tmp_path / "parted", "partition_by": "REGION", "where": "n < 3"},
            {"delta": tmp_path / "delta", "partition_by": ["region"]},
            {"queue": queue + "-out", "where": "n >= 5", "key": "n"},
            {"queue": queue + "-out", "where": "n = 0"},
        ],
    ).run()

    assert (summary.batches, list(summary.written.values())) == (2, [9, 3, 9, 4, 1])
    assert len(parquet.read_table(tmp_path / "out [1]")) == 9
    assert in_parquet(tmp_path / "parted", "region") == ["a/b é=1%"] * 3
    delta = sorted(delta_table(tmp_path / "delta").to_pylist(), key=lambda row: row["n"])
    assert [row["region"] for row in delta] == ["a/b é=1%"] * 6 + [None] * 3
    assert delta[3]["tax"] == Decimal("1.5")
    assert in_queue(client, queue + "-out") == [0, 5, 6, 7, 8]
    last = browse_all(client, queue + "-out")[-1]
    assert (last.key, last.json()) == ("8", {"n": 8, "region": None, "tax": None})


@pytest.mark.parametrize(
    ("format", "schema", "body", "row"),
    [
        ("csv", "n int, s string", b'1,"a,b"', {"n": 1, "s": "a,b"}),
        ("text", None, "é".encode(), {"value": "é"}),
        ("binary", None, b"\xff", {"value": b"\xff"}),
        ("json", None, b"[1]", {"value": "[1]"}),
        (
            "json",
            "a array<struct<n: int>>, t timestamp_ntz",
            b'{"a": [{"n": 1}]}',
            {"a": [{"n": 1}], "t": None},
        ),
    ],
)
def test_body_formats(pipeline, client, queue, tmp_path, format, schema, body, row):
    client.publish(queue, body)
    sinks = [{"parquet": tmp_path / "out"}, {"delta": tmp_path / "delta"}]
    pipeline({"format": format}, schema=schema, sinks=sinks).run()
    assert parquet.read_table(tmp_path / "out").to_pylist() == [row]
    assert delta_table(tmp_path / "delta").to_pylist() == [row]


@pytest.mark.slow
def test_dedupe_keeps_the_first_across_batches_and_runs(pipeline, client, queue, tmp_path):
    def send(*rows):
        client.publish_many(queue, [json.dumps(dict(zip("abn", row, strict=True))) for row in rows])

    def run(within="1h", rule="n > 0"):
        dedupe = {"keys": ["a", "b"], "within": within}
        return counts(
            pipeline(schema="a int, b int, n int", expect={"r": rule}, dedupe=dedupe).run()
        )

    send((1, 1, -1), (1, 1, 1), (1, 1, 2), (1, None, 3), (None, 1, 4), (None, None, 5))
    assert run() == (6, 4, 1, 1)
    send((1, None, 6), (None, None, 7), (2, 2, 8))
    assert run() == (3, 2, 0, 1)
    client.redrive(queue)
    assert run(rule="true") == (1, 1, 0, 0)
    send((2, 2, 9))
    assert run(within="1ms") == (1, 1, 0, 0)
    assert in_parquet(tmp_path / "out") == [-1, 1, 3, 4, 5, 7, 8, 9]


@pytest.mark.slow
def test_dedupe_merges_its_files_and_forgets_nothing(
    pipeline, client, queue, tmp_path, monkeypatch
):
    monkeypatch.setattr("headrace.pipeline.dedupe._MAX_FILES", 2)
    client.publish_many(queue, numbered(0, 4) * 2)
    summary = pipeline({"max_messages": 1}, schema="n int", dedupe={"keys": "n"}).run()
    assert counts(summary) == (8, 4, 0, 4)
    assert len(list((tmp_path / "checkpoint/seen").rglob("*.parquet"))) <= 3


@pytest.mark.slow
def test_a_row_that_throws_is_rejected_alone_wherever_it_throws(pipeline, client, queue, tmp_path):
    client.publish_many(queue, numbered(0, 40))
    summary = pipeline(
        schema="n int",
        expect={"sane": "1 / (n - 3) < 5"},
        transform="SELECT n, 10 / (n - 20) AS ratio FROM messages",
        sinks=[
            {"parquet": tmp_path / "out"},
            {"queue": queue + "-out", "where": "1 / (n - 39) < 5"},
        ],
    ).run()
    assert counts(summary) == (40, 37, 3, 0)
    assert dead_letters(client, queue) == {
        b'{"n": 3}': "expect: [DIVIDE_BY_ZERO] Division by zero",
        b'{"n": 20}': "transform: [DIVIDE_BY_ZERO] Division by zero",
        b'{"n": 39}': "sink 2: [DIVIDE_BY_ZERO] Division by zero",
    }
    survivors = sorted(set(range(40)) - {3, 20, 39})
    assert in_parquet(tmp_path / "out") == in_queue(client, queue + "-out") == survivors


@pytest.mark.slow
def test_rows_that_fail_a_filter_or_a_sink_never_stop_a_later_run(
    pipeline, client, queue, tmp_path
):
    strict = pipeline(
        schema="n string, kind string",
        transform="SELECT * FROM messages WHERE cast(n AS int) > 0",
        sinks=[{"parquet": tmp_path / "out", "partition_by": "kind"}],
    )
    client.publish_many(queue, ['{"n": "cancelled"}', '{"n": "x"}', *numbered(1, 2, kind="/" * 99)])
    client.publish_many(queue, numbered(2, 3, kind="a"))
    assert counts(strict.run()) == (4, 1, 3, 0)
    assert "the folder name for kind is over 255" in list(dead_letters(client, queue).values())[2]
    client.redrive(queue, limit=2)
    client.publish(queue, '{"n": "y"}')
    assert counts(strict.run()) == (3, 0, 3, 0)
    assert in_parquet(tmp_path / "out") == ["2"]


def test_a_sink_that_copies_to_the_source_is_refused(pipeline, client, queue):
    client.configure(queue + "-out", copy_to=[queue])
    with pytest.raises(HeadraceError, match="would read its own rows"):
        pipeline(sinks=[{"queue": queue + "-out"}]).check()


@pytest.mark.slow
def test_a_python_transform_and_a_lone_bad_row(command, client, queue, tmp_path):
    (tmp_path / "halving.py").write_text(
        "from pyspark.sql.functions import udf\n"
        "def half(n):\n"
        "    if n and n % 2: raise ValueError('odd')\n"
        "    return n and n // 2\n"
        "def apply(messages): return messages.select(udf(half, 'int')('n').alias('n'))\n"
    )
    (tmp_path / "p.yaml").write_text(
        f"name: halves\nsource: {{queue: {queue}}}\nschema: n int\n"
        "transform: {python: 'halving:apply'}\nsinks:\n  - parquet: out\n"
    )
    client.publish(queue, '{"n": 3}')
    assert "read 1 = passed 0 + rejected 1" in command("pipeline", "run", "p.yaml", "--until-empty")
    assert dead_letters(client, queue) == {b'{"n": 3}': "transform: ValueError: odd"}
    client.publish(queue, '{"n": 8}')
    assert command("pipeline", "run", "p.yaml", "--until-empty").splitlines() == [
        "read 1 = passed 1 + rejected 0 + duplicates 0",
        "  1 row to parquet out",
    ]
    assert "Spark UI: http://127.0.0.1:" in command.err
    assert in_parquet(tmp_path / "out") == [4]


@pytest.mark.slow
def test_a_fault_of_the_whole_batch_stops_the_run_and_loses_nothing(
    pipeline, client, queue, tmp_path
):
    client.publish_many(queue, numbered(0, 5))
    sinks = [{"delta": tmp_path / "delta"}, {"queue": queue + "-out"}]
    with pytest.raises(HeadraceError, match=r"fails on every row.*transform: .*Division by zero"):
        pipeline(schema="n int", transform="SELECT n DIV 0 AS n FROM messages", sinks=sinks).run()

    client.configure(queue + "-out", max_depth=2)
    with pytest.raises(HeadraceError, match=f"queue {queue}-out: .* is full"):
        pipeline(schema="n int", sinks=sinks).run()
    assert (client.stats(queue).claimed, client.stats(queue).dead) == (5, 0)

    client.configure(queue + "-out", max_depth=None)
    pipeline(schema="n int", sinks=sinks).run()
    assert in_delta(tmp_path / "delta") == in_queue(client, queue + "-out") == list(range(5))


def test_a_running_pipeline_acks_when_idle_and_keeps_others_out(pipeline, client, queue, tmp_path):
    stop, summaries = threading.Event(), []
    client.publish_many(queue, numbered(0, 3))
    running = pipeline(schema="n int", every=0)
    thread = threading.Thread(target=lambda: summaries.append(running.run(False, stop=stop)))
    thread.start()
    try:
        eventually(lambda: client.stats(queue).acked == 3, timeout=120)
        for action in (running.run, running.reset, running.compact):
            with pytest.raises(ReaderBusy):
                action()
        client.publish_many(queue, numbered(3, 5))
        eventually(lambda: client.stats(queue).acked == 5, timeout=120)
    finally:
        stop.set()
        thread.join(120)
    assert counts(summaries[0]) == (5, 5, 0, 0)
    assert in_parquet(tmp_path / "out") == list(range(5))


def test_it_warns_when_workers_consume_its_queue(pipeline, client, queue):
    with client.subscribe(queue), pytest.warns(UserWarning, match="workers take .* copy_to"):
        assert pipeline().run().read == 0


@pytest.mark.slow
def test_another_hadoop_file_system(pipeline, spark, client, queue, tmp_path):
    spark.conf.set(f"fs.viewfs.mounttable.{queue}.link./data", tmp_path.as_uri())
    root = f"viewfs://{queue}/data"
    remote = pipeline(
        {"max_messages": 2},
        schema="n int",
        dedupe={"keys": "n"},
        sinks=[{"parquet": f"{root}/out"}],
        archive=f"{root}/raw",
        checkpoint=f"{root}/checkpoint",
    )
    for _ in range(2):
        client.publish_many(queue, numbered(0, 3))
        remote.run()
    assert in_parquet(tmp_path / "out") == [0, 1, 2]
    assert counts(remote.rebuild()) == (6, 3, 0, 3)
    assert in_parquet(tmp_path / "out") == [0, 1, 2]
