"""A pipeline a month later: changed schemas, rebuilds, lost checkpoints and small files."""

import shutil
from unittest import mock

import pytest
from pyarrow import parquet

from headrace import CheckpointMismatch, HeadraceError, InvalidArgument
from headrace.pipeline.checkpoint import Checkpoint
from headrace.pipeline.storage import LocalStorage
from tests.spark.support import delta_table, in_delta, in_parquet, in_queue, numbered
from tests.support import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def tables(pipeline, tmp_path):
    def make(source=None, schema="n int", **keys):
        sinks = [
            {"parquet": tmp_path / "out"},
            {"delta": tmp_path / "delta"},
            *keys.pop("sinks", []),
        ]
        return pipeline(source, schema=schema, sinks=sinks, **keys)

    def values(column="n"):
        assert in_parquet(tmp_path / "out", column) == in_delta(tmp_path / "delta", column)
        return in_delta(tmp_path / "delta", column)

    make.values = values
    return make


def interrupted_before_its_checkpoint(pipeline):
    with (
        mock.patch.object(Checkpoint, "save", side_effect=OSError("cut")),
        pytest.raises(OSError, match="cut"),
    ):
        pipeline.run()


def test_a_column_can_be_added_and_nothing_else_changed(tables, spark, client, queue, tmp_path):
    client.publish(queue, '{"n": 1, "tip": 5}')
    tables(dedupe={"keys": "n"}).run()
    client.publish(queue, '{"n": 2, "tip": 6}')
    tables(schema="tip int, n int", dedupe={"keys": "n"}).run()

    expected = [{"n": 1, "tip": None}, {"n": 2, "tip": 6}]
    assert delta_table(tmp_path / "delta").sort_by("n").to_pylist() == expected
    merged = spark.read.option("mergeSchema", True).parquet(str(tmp_path / "out"))
    assert [row.asDict() for row in merged.orderBy("n").collect()] == expected

    client.publish(queue, '{"n": 3}')
    for changed, error in (
        (
            tables(schema="n int"),
            "the column tip, which the rows now lack .if another.*; undo the change, or write",
        ),
        (tables(schema="n string, tip int"), "n is int in the table, and now string"),
        (tables(schema="n int, tip int", dedupe={"keys": "tip"}), "by n int; .*pipeline reset"),
    ):
        for action in (changed.check, changed.run):
            with pytest.raises(InvalidArgument, match=error):
                action()
    assert client.stats(queue).ready == 1


def test_a_rebuild_mends_a_wrong_transform(tables, client, queue, tmp_path):
    def version(total):
        return tables(
            {"max_messages": 4},
            transform=f"SELECT n, {total} AS total FROM messages",
            expect={"positive": "n > 0"},
            dedupe={"keys": "n"},
            archive=tmp_path / "raw",
            sinks=[{"queue": queue + "-out"}],
        )

    client.publish_many(queue, numbered(0, 5) + numbered(3, 6))
    version("n + 10").run()
    assert tables.values("total") == [11, 12, 13, 14, 15]
    archive = parquet.read_table(tmp_path / "raw")
    assert sorted(archive["value"].to_pylist()) == sorted(
        map(str.encode, numbered(0, 5) + numbered(3, 6))
    )

    with pytest.raises(Exception, match="DIVIDE_BY_ZERO"):
        version("1 / (n - 5)").rebuild()
    assert tables.values("total") == [11, 12, 13, 14, 15]
    mended = version("cast(n * 10 AS string)")
    with pytest.raises(InvalidArgument, match="pipeline rebuild"):
        mended.check()
    summary = mended.rebuild()
    assert (summary.read, summary.passed, summary.duplicates) == (7, 5, 2)

    client.publish_many(queue, numbered(5, 7))
    mended.run()
    assert tables.values("total") == ["10", "20", "30", "40", "50", "60"]
    assert in_queue(client, queue + "-out") == [1, 2, 3, 4, 5, 6]


def test_a_rebuild_beside_an_open_batch_keeps_each_row_once(tables, client, queue, tmp_path):
    pipeline = tables(archive=tmp_path / "raw")
    client.publish_many(queue, numbered(0, 2))
    pipeline.run()
    client.publish_many(queue, numbered(2, 4))
    interrupted_before_its_checkpoint(pipeline)
    pipeline.rebuild()
    pipeline.run()
    assert tables.values() == [0, 1, 2, 3]


def test_a_rebuild_refuses_an_archive_that_began_late(tables, client, queue, tmp_path):
    client.publish(queue, '{"n": 1}')
    tables().run()
    with pytest.raises(InvalidArgument, match="needs the original messages"):
        tables().rebuild()
    client.publish(queue, '{"n": 2}')
    late = tables(archive=tmp_path / "raw")
    late.run()
    with pytest.raises(InvalidArgument, match="--force"):
        late.rebuild()
    assert tables.values() == [1, 2]
    late.rebuild(force=True)
    assert tables.values() == [2]


@pytest.mark.parametrize("fate", ["deleted", "rewound"])
def test_a_lost_checkpoint_fails_loudly_until_it_is_reset(tables, client, queue, tmp_path, fate):
    pipeline, checkpoint = tables(sinks=[{"queue": queue + "-out"}]), tmp_path / "checkpoint"
    for n in range(2):
        client.publish_many(queue, numbered(n, n + 1))
        pipeline.run()
        if n == 0:
            shutil.copytree(checkpoint, tmp_path / "old")
    client.publish_many(queue, numbered(2, 4))
    interrupted_before_its_checkpoint(pipeline)
    shutil.rmtree(checkpoint)
    if fate == "rewound":
        shutil.copytree(tmp_path / "old", checkpoint)

    client.publish_many(queue, numbered(4, 5))
    with pytest.raises(CheckpointMismatch, match=r"has acked batch 2; .*pipeline reset"):
        pipeline.run()
    pipeline.reset()
    pipeline.run()
    assert tables.values() == in_queue(client, queue + "-out") == list(range(5))


def test_compaction_merges_files_and_survives_an_interruption(pipeline, client, queue, tmp_path):
    sinks = [{"parquet": tmp_path / "out", "partition_by": "kind"}, {"delta": tmp_path / "delta"}]
    small = pipeline({"max_messages": 1}, schema="n int, kind string", sinks=sinks)
    client.publish_many(queue, numbered(0, 2, kind="007") + numbered(2, 4, kind="b"))
    small.run()
    client.publish_many(queue, numbered(4, 5, kind="b"))
    interrupted_before_its_checkpoint(small)

    move = LocalStorage.move

    def cut_before_the_table(storage, pairs):
        pairs = list(pairs)
        if any("/out/" in target for _, target in pairs):
            raise HeadraceError("cut")
        move(storage, pairs)

    with (
        mock.patch.object(LocalStorage, "move", cut_before_the_table),
        pytest.raises(HeadraceError),
    ):
        small.compact()
    assert list(small.compact().values()) == [(4, 3), (5, 1)]
    small.run()
    assert in_parquet(tmp_path / "out") == in_delta(tmp_path / "delta") == list(range(5))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["kind=007", "kind=b"]


def test_a_replay_keeps_its_verdicts_when_the_rules_change(tables, client, queue):
    client.publish_many(queue, numbered(0, 4))
    interrupted_before_its_checkpoint(tables(expect={"rule": "n > 1"}))
    tables(expect={"rule": "n < 3"}).run()
    assert (tables.values(), in_queue(client, queue + ".dlq")) == ([2, 3], [0, 1])


def test_a_rebuild_counts_a_requeued_claim_once_and_notices_missing_files(
    pipeline, client, queue, tmp_path
):
    archiving = pipeline(schema="n int", archive=tmp_path / "raw")
    client.publish_many(queue, numbered(0, 2))
    interrupted_before_its_checkpoint(archiving)
    eventually(lambda: not client.readers(queue)[0].running)
    client.release_reader(queue, "lake", requeue=True)
    archiving.run()
    archiving.rebuild()
    assert in_parquet(tmp_path / "out") == [0, 1]

    earlier = list((tmp_path / "raw").iterdir())
    client.publish_many(queue, numbered(2, 3))
    archiving.run()
    for path in earlier:
        path.unlink()
    with pytest.raises(InvalidArgument, match="--force"):
        archiving.rebuild()


def test_reset_leaves_another_pipelines_checkpoint_alone(pipeline, client, queue):
    client.publish(queue, "{}")
    pipeline().run()
    with pytest.raises(CheckpointMismatch, match="belongs to the pipeline"):
        pipeline({"queue": queue + "-other"}).reset()
