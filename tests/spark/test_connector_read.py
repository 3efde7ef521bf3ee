"""`format("headrace")` as a source, in a user's own queries."""

import shutil
from datetime import UTC, datetime, timedelta

import pytest
from pyspark.errors import PySparkException

from headrace import Outgoing
from headrace.spark.compatibility import STREAM_READS, VERSION, to_table
from tests.spark.support import numbered
from tests.spark.versions import HAS_JAR, needs_connector
from tests.support import eventually

pytestmark = [pytest.mark.slow, needs_connector((4, 0))]


@pytest.fixture
def stream(spark, broker, queue, tmp_path):
    """Starts a query that passes each batch to a function, and stops it with the test."""
    if VERSION < STREAM_READS and not HAS_JAR:
        pytest.skip("needs PySpark 4.2")
    started = []

    def start(each_batch, checkpoint="checkpoint", until_done=True, **options):
        options = {
            "url": broker.url,
            **({} if "queues" in options else {"queue": queue}),
            **options,
        }
        writer = spark.readStream.format("headrace").options(**options).load().writeStream
        writer = writer.option("checkpointLocation", str(tmp_path / checkpoint))
        writer = writer.foreachBatch(lambda rows, _: each_batch(rows))
        started.append((writer.trigger(availableNow=True) if until_done else writer).start())
        if until_done:
            assert started[-1].awaitTermination(120)
        return started[-1]

    yield start
    for query in started:
        query.stop()


def test_every_column_arrives_exactly(stream, client, queue):
    full = Outgoing(b"\xff\0", {"a": "é", "b": ""}, key="k", priority=7)
    ids = client.publish_many(queue, [b"", full])
    client.take(queue, ids[1]).nack(delay=0)
    batches = []
    stream(lambda rows: batches.append((rows.schema.simpleString(), to_table(rows).to_pylist())))

    [(schema, [first, second])] = batches
    assert schema == (
        "struct<id:string,queue:string,key:string,value:binary,headers:map<string,string>,"
        "priority:int,attempt:int,redrives:int,published_at:timestamp,claimed_at:timestamp>"
    )
    now = datetime.now(UTC)
    assert now - timedelta(minutes=5) < first["published_at"] <= first["claimed_at"] <= now
    assert list(first.values())[:8] == [
        ids[1],
        queue,
        "k",
        b"\xff\0",
        [("a", "é"), ("b", "")],
        7,
        2,
        0,
    ]
    assert list(second.values())[:8] == [ids[0], queue, None, b"", [], 0, 1, 0]
    assert (client.stats(queue).depth, client.stats(queue).acked) == (0, 2)


def test_several_queues_share_a_limit_and_available_now_ends(stream, client, queue):
    ids = client.publish_many(queue, numbered(0, 9)) + client.publish_many(
        queue + "b", numbered(0, 2)
    )
    batches = []

    def record(rows):
        client.publish(queue, "too late")
        batches.append(([row.id for row in rows.collect()], rows.rdd.getNumPartitions()))

    stream(record, queues=f"{queue},{queue}b", MAXOFFSETSPERTRIGGER=4, minpartitions=3)
    assert [len(each) for each, _ in batches] == [4, 4, 3]
    assert sorted(id for each, _ in batches for id in each) == sorted(ids)
    assert min(partitions for _, partitions in batches) >= 3
    assert (client.stats(queue).ready, client.stats(queue).claimed) == (3, 0)


def test_a_byte_cap_limits_a_batch_and_never_blocks_a_large_message(stream, client, queue):
    client.publish_many(queue, [b"x" * 400, b"x" * 400, b"x" * 400, b"x" * 5000])
    sizes = []
    stream(lambda rows: sizes.append(rows.count()), maxBytesPerTrigger="1kb")
    assert sizes == [2, 1, 1]


def test_an_idle_query_acks_its_last_batch_and_keeps_a_second_one_out(stream, client, queue):
    client.publish_many(queue, numbered(0, 5))
    stream(lambda rows: rows.count(), until_done=False, reader="lake")
    eventually(lambda: client.stats(queue).acked == 5, timeout=120)
    assert client.stats(queue).depth == 0
    with pytest.raises(PySparkException, match="another query is reading"):
        stream(lambda rows: rows.count(), "other", reader="lake")
    client.publish(queue, "later")
    eventually(lambda: client.stats(queue).acked == 6, timeout=60)


def test_a_stream_is_joined_to_itself_only_batch_by_batch(
    stream, spark, broker, client, queue, tmp_path
):
    def joined(rows):
        return rows.select("id", "value").join(rows.select("id", "key"), "id")

    client.publish_many(queue, numbered(0, 5))
    rows = spark.readStream.format("headrace").options(url=broker.url, queue=queue).load()
    writer = joined(rows).writeStream.format("noop").trigger(availableNow=True)
    with pytest.raises(PySparkException, match="join them in foreachBatch"):
        writer.start(checkpointLocation=str(tmp_path / "refused")).awaitTermination(120)
    eventually(lambda: not client.readers(queue)[0].running)
    counts = []
    stream(lambda rows: counts.append(joined(rows).count()))
    assert counts == [5]


def test_a_deleted_or_rewound_checkpoint_fails_loudly(stream, client, queue, tmp_path):
    for number in range(2):
        client.publish(queue, "x")
        stream(lambda rows: rows.count())
        if number == 0:
            shutil.copytree(tmp_path / "checkpoint", tmp_path / "rewound")
    client.publish(queue, "new")
    eventually(lambda: not client.readers(queue)[0].running)
    for checkpoint in ("rewound", "deleted"):
        with pytest.raises(PySparkException, match="it was deleted or rewound"):
            stream(lambda rows: rows.count(), checkpoint)
    assert client.stats(queue).ready == 1


def test_planned_rows_outlast_expiry_purge_and_a_failed_task(stream, client, queue, tmp_path):
    client.publish_many(queue, numbered(0, 50))
    marker, reads = tmp_path / "failed", []

    def fail_once(batches):
        for batch in batches:
            yield batch
            if not marker.exists():
                marker.touch()
                raise OSError("this attempt fails after it has read")

    def read_twice(rows):
        client.publish(queue, "expires", ttl=0.01)
        eventually(lambda: client.stats(queue).expired)
        client.delete(queue)
        client.compact()
        reads.append(rows.mapInArrow(fail_once, rows.schema).collect())
        reads.append(rows.collect())

    stream(read_twice)
    assert marker.exists()
    assert len(reads[0]) == 50
    assert reads == [reads[0], reads[0]]


def test_a_message_that_expires_once_planned_is_still_read(stream, client, queue):
    counts = []

    def read_late(rows):
        if client.stats(queue).claimed:
            client.publish(queue + "-clock", "x", ttl=2)
            eventually(lambda: client.stats(queue + "-clock").expired)
            counts.append(rows.count())

    query = stream(read_late, until_done=False)
    query.processAllAvailable()
    client.publish(queue, "short-lived", ttl=2)
    assert eventually(lambda: counts, timeout=60) == [1]
    assert client.stats(queue).expired == 0


def test_an_abandoned_readers_claim_can_be_requeued(stream, command, client, queue):
    client.publish_many(queue, numbered(0, 3))
    with pytest.raises(PySparkException, match="division by zero"):
        stream(lambda rows: 1 / 0, reader="gone")
    eventually(lambda: not client.readers(queue)[0].running)
    assert command("readers", queue).splitlines()[1].split()[:4] == [queue, "gone", "3", "3"]
    assert "requeued 3 claimed messages" in command("release-reader", queue, "gone", "--requeue")
    assert (client.stats(queue).ready, client.readers(queue)) == (3, [])


def test_a_wrong_option_is_named(stream):
    with pytest.raises(PySparkException, match="'maxoffsetpertrigger'; did you mean maxOffsetsPer"):
        stream(print, maxOffsetPerTrigger=5)


def test_a_batch_read_is_one_frozen_view_that_consumes_nothing(spark, broker, client, queue):
    ids = client.publish_many(queue, [*numbered(0, 3000), Outgoing("later", delay=3600)])
    client.ack(client.receive(queue, 10)[::2])
    read = spark.read.format("headrace").options(url=broker.url, minPartitions=3)
    rows = read.option("queue", queue).load()
    expected = ids[1:10:2] + ids[10:]
    assert [row.id for row in rows.collect()] == expected
    assert client.stats(queue).depth == len(expected)

    client.purge(queue)
    newer = client.publish_many(queue, ["newer"])
    client.compact()
    if VERSION < (4, 1) and not HAS_JAR:  # Spark 4.0 plans each read of a Python source anew.
        expected = newer
    assert [row.id for row in rows.where("length(value) > 0").collect()] == expected
    assert read.option("queue", queue + "-none").load().count() == 0


@pytest.mark.skipif(VERSION >= STREAM_READS or HAS_JAR, reason="this PySpark can read a stream")
def test_a_stream_on_an_earlier_spark_names_the_version_needed(spark, broker, queue, tmp_path):
    messages = spark.readStream.format("headrace").options(url=broker.url, queue=queue).load()
    writer = messages.writeStream.format("noop").option("checkpointLocation", str(tmp_path))
    with pytest.raises(PySparkException, match=r"readStream needs PySpark 4\.2 or later"):
        writer.trigger(availableNow=True).start().awaitTermination(120)
