"""Every protocol and a pipeline, on a broker that is killed again and again. Then an audit."""

import json
import os
import random
import signal
import threading
from collections import Counter

import pyarrow.parquet as pq
import pytest

from headrace.testing import Broker
from tests.soak.users import LEASE_SECONDS, PUBLISHERS, WORKERS, Crowd, Diary
from tests.support import HEADRACE, adds_up, eventually, require, succeed

KILLS = int(os.environ.get("SOAK_KILLS", "5"))
PIPELINE = """
name: lake
source: {queue: lake}
schema: name string
sinks: [{parquet: out}]
"""


@pytest.mark.timeout(300 + 10 * KILLS)
def test_nothing_is_lost_invented_or_brought_back(spawn, tmp_path):
    require("java")
    data, chance, diary = tmp_path / "data", random.Random(KILLS), Diary()
    key = succeed("keys", "add", "fsmq", "--admin", "*", "--data-dir", data).strip()
    succeed("keys", "anonymous", "--admin", "*", "--data-dir", data)
    (tmp_path / "lake.yaml").write_text(PIPELINE)
    with Broker(data, segment_size="64KiB") as broker, broker.connect() as client:
        for queue in WORKERS:
            client.configure(queue, lease=LEASE_SECONDS, max_attempts=0, copy_to=["lake"])
        command = [*HEADRACE, "pipeline", "run", "lake.yaml", "--url", broker.url]
        pipeline = spawn(command, cwd=tmp_path, env={**os.environ, "XDG_STATE_HOME": str(tmp_path)})

        publishers, workers = Crowd(broker, key, diary), Crowd(broker, key, diary)
        try:
            diary.sent["first"] = "sdk"  # Spark starts slowly, and the others wait for it.
            client.publish("sdk", b'{"name": "first"}')
            diary.confirmed.add("first")
            eventually(lambda: client.stats("lake").acked, timeout=180)
            for protocol in PUBLISHERS:
                publishers.add_publisher(protocol)
            for protocol in WORKERS:
                workers.add_worker(protocol)
            publishers.add(lambda by: by.http.post("/v1/compact"), pause_seconds=0.3)
            eventually(lambda: diary.publishes.keys() == PUBLISHERS.keys())

            for _ in range(KILLS):
                threading.Event().wait(chance.uniform(0, 2))
                assert '"level": "error"' not in broker.log
                broker.kill()
                broker.start()
            publishers.join()

            queues = [*WORKERS, "lake"]
            eventually(lambda: not any(client.stats(each).depth for each in queues), 120 + KILLS)
            assert pipeline.poll() is None, "the pipeline did not ride out the kills"
            pipeline.send_signal(signal.SIGTERM)
            assert pipeline.wait(60) == 0
            stats = {each: client.stats(each) for each in queues}
            dead = client.browse("sdk.dlq", limit=10_000).messages
        finally:
            publishers.dismiss()
            workers.dismiss()
    workers.join()

    rows = pq.read_table(tmp_path / "out")["name"].to_pylist()
    audit(diary, stats, [json.loads(each.body)["name"] for each in dead], rows)
    assert "is whole" in succeed("verify", data)
    print(
        f"\n{KILLS} kills. {len(diary.confirmed):,} publishes were confirmed and "
        f"{len(diary.sent) - len(diary.confirmed):,} were not; {len(rows):,} messages were stored, "
        f"in {sum(map(len, diary.asked_at.values())):,} deliveries. {dict(diary.publishes)}"
    )


def audit(diary, stats, dead, rows):
    stored = set(diary.asked_at)
    assert diary.errors == []
    assert diary.publishes.keys() == PUBLISHERS.keys()
    assert diary.confirmed - stored == set(), "lost"
    assert stored - diary.sent.keys() == set(), "invented"
    came_back = [name for name, at in diary.acked_at.items() if max(diary.asked_at[name]) > at]
    assert came_back == [], "brought back"

    ids = Counter(id for each in diary.ids.values() for id in each)
    assert len(ids) == len(diary.ids) == ids.total(), "ids and messages are not one to one"
    assert sorted(dead) == sorted(diary.rejected)
    assert sorted(rows) == sorted(stored), "the table does not have each message once"

    expected = Counter(diary.sent[name] for name in stored) + Counter(lake=len(stored))
    for queue, each in stats.items():
        assert adds_up(each)
        assert each.published == each.acked + each.dead_lettered == expected[queue] > 0
