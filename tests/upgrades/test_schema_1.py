"""A database of schema version 1 opens whole. Its dump is never made again, nor changed.

Each of its two shards has a queue in its snapshot, and an equal one in the frames after it. They
were written years ago, and stopped with stages aborted, undecided, and published on shard 0 alone.
"""

import hashlib
from pathlib import Path

import pytest

from scripts.cluster import Cluster
from scripts.postgres import sql
from tests.cluster.support import queue_on
from tests.support import bodies, eventually

DUMP = Path(__file__).parent / "schema-1.sql"
SHA256 = "b76527adb8cd322fd846b9ab54c52b57129d6600a37bb225675562752aff86e1"


@pytest.fixture(scope="module")
def broker(postgres):
    sql(url := postgres.new_database(), DUMP.read_text())
    with Cluster(url, size=1, shard_lease=2) as cluster:
        yield cluster.brokers[0]


def test_the_dump_is_the_one_that_was_committed():
    assert hashlib.sha256(DUMP.read_bytes()).hexdigest() == SHA256


@pytest.mark.slow
@pytest.mark.parametrize("era", ["snapshot", "journal"])
def test_it_has_every_message_and_finishes_the_commit_that_was_under_way(client, say, era):
    queues = [queue_on(shard, era, 2) for shard in (0, 1)]
    eventually(lambda: client.stats(queues[1]).ready == 3)
    for queue in queues:
        found = [(each.body, each.key, each.attempt) for each in client.browse(queue).messages]
        assert found == [(b"retried", None, 2), (b"\0\xff", "k", 1), (b"decided", None, 1)]
        assert bodies(client.browse(f"{queue}.dlq").messages) == [b"dead"]
        assert (client.stats(queue).acked, client.settings(queue).max_attempts) == (1, 7)
    assert say(f"HR.COMMIT_STAGES 0 WRITER {era} 7") is None
    for fate in ("undecided", "aborted"):
        assert "was aborted or has expired" in say(f"HR.COMMIT_STAGES 1 {era}-{fate}")
