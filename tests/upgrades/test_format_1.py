"""A folder of format version 1 opens whole. It is never made again, nor changed.

It has every kind of record and of snapshot part. One set of queues, whose names begin with
`snapshot`, is in the snapshot; an equal set that begins with `journal` is in the frames after it.
"""

import hashlib
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from headrace.core.rules.claiming import ClaimId, ClaimRequest
from headrace.core.rules.idempotency import RequestId
from headrace.testing import Broker
from headrace.wire.ids import format_ids
from headrace.wire.options import PublishOptions
from tests.embedded import Subscriber, embed, receipts, unpack  # noqa: F401
from tests.support import bodies, succeed

FOLDER = Path(__file__).parent / "format-1"
SHA256 = "831359698c526e5cf02d14a88f3512a6560e11ccc8bd9cd4e2c687d0347d7780"
HOUR_MS = 3_600_000
FIRST_SERIALS = {"snapshot": 1, "journal": 30}
REASON = {
    "headrace-reason": "unwanted",
    "headrace-error": "",
    "headrace-attempts": "1",
}
# By the end of a queue's name and the state: serial, body, priority, attempt, and deliveries.
MESSAGES = {
    ("", "ready"): [
        (8, b"repaired", 9, 1, 1),
        (9, b"\0\xff", 3, 1, 0),
        (10, b"", 0, 1, 0),
        (11, b"once", 0, 1, 0),
        (12, b"woken", 0, 1, 0),
    ],
    ("", "delayed"): [(5, b"retried", 9, 2, 1), (6, b"deferred", 9, 1, 1)],
    ("", "leased"): [(3, b"redriven", 9, 1, 2), (7, b"locked", 9, 1, 1)],
    (".dlq", "ready"): [(4, b"dead", 9, 1, 1)],
    ("/é", "ready"): [(0, b"copied", 0, 1, 0)],
    ("/copy", "ready"): [(1, b"copied", 0, 1, 0)],
    ("/suspects", "ready"): [(14, b"a", 0, 2, 1), (15, b"b", 0, 2, 1)],
    ("/pushed", "ready"): [(16, b"pushed", 0, 1, 1)],
    ("/lake", "ready"): [(20, b"unclaimed", 0, 1, 0)],
    ("/lake", "claimed"): [(18, b"claimed", 0, 1, 0), (19, b"rejected", 0, 1, 0)],
    ("/staged", "ready"): [(27, b"committed", 0, 1, 0)],
}


@pytest.fixture(params=FIRST_SERIALS)
def q(request):
    return request.param


@pytest.fixture(params=["as it is", "after a compaction"])
def hr(request, embed, tmp_path):  # noqa: F811
    """Its clock is where the folder's was."""
    shutil.copytree(FOLDER, tmp_path / "data")
    broker = embed()
    if request.param == "after a compaction":
        broker.call("compact")
        broker.restart()
    return broker


def test_the_folder_is_the_one_that_was_committed():
    content = b"".join(path.read_bytes() for path in sorted(FOLDER.iterdir()))
    assert hashlib.sha256(content).hexdigest() == SHA256


def test_every_message_is_in_its_state(hr, q):
    found = {
        (name.removeprefix(q), state): [
            (m.id, m.body, m.priority, m.attempt, m.deliveries) for m in hr.browse(name, state)
        ]
        for name in hr.call("queue_names")
        for state in ("ready", "delayed", "leased", "claimed")
        if name.startswith(q) and getattr(hr.stats(name), state)
    }
    assert found == {
        place: [(f"{FIRST_SERIALS[q] + n:012x}-000000000001", *rest) for n, *rest in messages]
        for place, messages in MESSAGES.items()
    }


def test_queues_know_the_size_of_their_messages(hr, q):
    assert hr.stats(q + "/lake").size_bytes == len("unclaimed" + "claimed" + "rejected")
    assert hr.stats(q + "/suspects").size_bytes == len("a" + "b")


def test_messages_keep_their_details(hr, q):
    repaired, binary, *_ = hr.browse(q)
    assert (repaired.key, repaired.redrives) == ("new", 1)
    assert (binary.key, binary.headers) == ("k", {"é": "", "h": "v"})
    assert binary.expires_at - binary.published_at == timedelta(days=1)
    _, deferred = hr.browse(q, "delayed")
    assert (deferred.deferrals, deferred.due_at - deferred.published_at) == (1, timedelta(days=1))
    assert hr.browse(q + ".dlq")[0].headers == REASON | {"headrace-queue": q}
    assert bodies(Subscriber(hr, q + "/suspects", 10).held) == [b"a"]


def test_queues_keep_their_settings_and_counters(hr, q):
    own = {"lease_ms": 60_000, "max_attempts": 2, "backoff_ms": 2000, "max_backoff_ms": 9000}
    assert own.items() <= hr.call("settings", q).to_map().items()
    capped = hr.call("settings", q + "/é").to_map()
    assert [capped[name] for name in ("max_depth", "max_bytes", "ttl_ms")] == [
        9,
        2**20,
        777_600_000,
    ]
    assert hr.stats(q + "/é").paused
    counters = {"published": 12, "acked": 1, "dead_lettered": 3, "moved_in": 2, "expired": 1}
    assert counters.items() <= hr.stats(q).to_map().items()
    assert list(hr.call("publish_topic", q + ".x", b"new", PublishOptions())) == [q + "/é"]
    assert bodies(hr.browse(q + "/copy")) == [b"copied", b"new"]


def test_leases_and_locks_run_on(hr, q):
    hr.pass_time(2 * HOUR_MS - 5)
    assert hr.stats(q).leased == 2
    hr.pass_time(10)
    [locked] = hr.browse(q, "leased")
    hr.call("unlock", q, locked.id)
    hr.pass_time(24 * HOUR_MS)
    waiting = [b"redriven", b"retried", b"deferred", b"locked", b"repaired", b"", b"once", b"woken"]
    assert bodies(messages := hr.receive(q)) == waiting
    assert hr.call("ack", receipts(messages)) == []


def test_repeats_are_still_known(hr, q):
    _, binary, empty, once, _ = hr.browse(q)
    assert format_ids(hr.publish(q, [b"again"], [PublishOptions(dedup_id="d")])) == [binary.id]
    retried = hr.call("publish", q, [b"", b"once"], (), RequestId(q.encode(), 1, 5))
    assert format_ids(retried) == [empty.id, once.id]
    assert hr.call("commit_stages", [], q, 7) is None
    assert hr.call("commit_stages", [q + "-2"], q, 8) == 1
    assert bodies(hr.browse(q + "/staged")) == [b"committed", b"staged"]


@pytest.mark.parametrize("name", ["/lake", "/deleted"])
def test_an_open_claim_reads_the_same_and_keeps_its_rejects(hr, q, name):
    [reader] = hr.call("readers", q + name)
    claim = ClaimId(q + name, "spark", reader.epoch, 2)
    assert bodies(unpack(hr.call("read_claim", claim, 0, 9))) == [b"claimed", b"rejected"]
    hr.call("claim", ClaimRequest(claim, "query", 0), 0)
    [dead] = hr.browse(q + name + ".dlq")
    assert (dead.body, dead.headers["headrace-reason"]) == (b"rejected", "a bad row")


def test_the_commands_take_it_too(tmp_path):
    assert "is whole" in succeed("verify", FOLDER)
    succeed("backup", tmp_path / "copy", "--data-dir", FOLDER)
    with Broker(tmp_path / "copy") as broker, broker.connect() as client:
        assert bodies(client.receive("snapshot/copy")) == [b"copied"]
