"""`format("headrace")` as a sink, in a user's own queries."""

import pytest
from pyspark.errors import PySparkException

from headrace.spark.compatibility import STREAM_WRITES
from tests.spark.support import browse_all, in_queue, numbered
from tests.spark.versions import needs_connector
from tests.support import bodies

pytestmark = [pytest.mark.slow, needs_connector((4, 0))]


@pytest.fixture
def save(broker):
    def write(rows, mode="append", **options):
        rows.write.format("headrace").options(url=broker.url, **options).mode(mode).save()

    return write


def test_columns_set_key_headers_priority_delay_and_queue(spark, save, client, queue):
    client.configure(queue, copy_to=[queue + "-copy"])
    save(
        spark.createDataFrame(
            [
                ("plain", queue, None, None, None, None),
                ("urgent", queue, "k", {"h": "é"}, 9, 0.0),
                ("later", queue + "b", None, None, None, 3600.5),
            ],
            "value string, queue string, key string, headers map<string,string>, "
            "priority int, delay double",
        )
    )
    for name in (queue, queue + "-copy"):
        urgent, plain = client.receive(name, 5)
        assert (urgent.body, urgent.key, urgent.headers, urgent.priority) == (
            b"urgent",
            "k",
            {"h": "é"},
            9,
        )
        assert (plain.body, plain.key, plain.headers) == (b"plain", None, {})
    [later] = client.browse(queue + "b", "delayed").messages
    assert (later.due_at - later.published_at).total_seconds() == 3600.5


def test_a_retried_task_writes_once_and_in_order(spark, save, client, queue, tmp_path):
    marker = tmp_path / "failed"

    def fail_once(batches):
        yield from batches
        if not marker.exists():
            marker.touch()
            raise OSError("this attempt fails after it has staged rows")

    rows = spark.range(90_000, numPartitions=3).selectExpr("cast(id AS string) AS value")
    save(rows.mapInArrow(fail_once, rows.schema), queue=queue)
    assert marker.exists()
    assert bodies(browse_all(client, queue)) == [b"%d" % n for n in range(90_000)]


def test_a_batch_write_is_all_or_nothing(spark, save, client, queue):
    rows = spark.range(100, numPartitions=4)
    with pytest.raises(Exception, match="has a null"):
        save(rows.selectExpr("if(id = 99, null, 'x') AS value"), queue=queue)
    with pytest.raises(Exception, match="key is not UTF-8"):
        save(rows.selectExpr("'x' AS value", "if(id = 99, X'ff', X'61') AS key"), queue=queue)
    client.configure(queue + "b", max_depth=10)
    with pytest.raises(Exception, match=f"queue '{queue}b' is full"):
        save(rows.selectExpr("'x' AS value", f"if(id < 50, '{queue}', '{queue}b') AS queue"))
    assert client.stats(queue).published == client.stats(queue + "b").published == 0


@pytest.mark.parametrize(
    ("columns", "mode", "error"),
    [
        (["id"], "append", "need a column named value"),
        (["id AS value"], "append", "value must be string or binary, not bigint"),
        (["'x' AS value"], "overwrite", "can only be added to"),
    ],
)
def test_rows_that_cannot_be_messages_are_refused(spark, save, queue, columns, mode, error):
    with pytest.raises(PySparkException, match=error):
        save(spark.range(1).selectExpr(*columns), mode, queue=queue)


@needs_connector(STREAM_WRITES)
def test_a_replayed_stream_batch_is_written_once(spark, broker, client, queue, tmp_path):
    def run(start, stop):
        (tmp_path / "in").mkdir(exist_ok=True)
        if start < stop:
            (tmp_path / "in" / f"{start}.txt").write_text("\n".join(numbered(start, stop)))
        writer = spark.readStream.text(str(tmp_path / "in")).writeStream.format("headrace")
        writer = writer.options(url=broker.url, queue=queue, checkpointLocation=str(tmp_path / "c"))
        assert writer.trigger(availableNow=True).start().awaitTermination(120)

    def forget(log, batch):
        for path in (tmp_path / "c" / log).glob(f"*{batch}*"):
            path.unlink()

    run(0, 5)
    run(5, 10)
    forget("commits", 1)
    run(10, 10)
    assert in_queue(client, queue) == list(range(10))

    for log, batch in (("commits", 1), ("commits", 0), ("offsets", 1)):
        forget(log, batch)
    with pytest.raises(PySparkException, match="checkpoint was rewound"):
        run(10, 15)
    assert client.stats(queue).published == 10
