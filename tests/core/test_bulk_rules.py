"""Stages, frozen views and repairs, through restarts and compactions."""

import pytest

from headrace.errors import CheckpointMismatch, InvalidArgument, NotFound, QueueFull
from headrace.wire.ids import format_ids
from headrace.wire.options import PublishOptions
from tests.embedded import Embedded, receipts, unpack
from tests.support import bodies

DAY_MS = 86_400_000


@pytest.fixture
def real(tmp_path):
    running = Embedded(tmp_path).start()
    running.call = lambda name, *arguments: running.do(getattr(running.session, name), *arguments)
    yield running
    running.close()


def compact_and_crash(real):
    real.call("compact")
    real.crash()
    real.start()


@pytest.mark.parametrize(
    "interruption", [compact_and_crash, lambda real: (real.crash(), real.start())]
)
def test_staged_messages_appear_at_the_commit_and_only_once(real, interruption):
    real.call(
        "stage", "job:a", "q", [b"1", b"2"], [PublishOptions(), PublishOptions(delay_ms=1000)]
    )
    real.call("stage", "job:b", "q", [b"0"], ())
    real.call("stage", "job:failed", "q", [b"never"], ())
    real.pass_time(5000)
    interruption(real)
    assert not real.stats("q").exists

    assert real.call("commit_stages", ["job:b", "job:a"], "w", 3) == 3
    assert real.call("abort_stages", "job:") == 1
    interruption(real)
    assert (bodies(real.browse("q")), bodies(real.browse("q", "delayed"))) == ([b"0", b"1"], [b"2"])

    real.call("stage", "again", "q", [b"0"], ())
    with pytest.raises(CheckpointMismatch):
        real.call("commit_stages", ["again"], "w", 2)
    assert real.call("commit_stages", ["again"], "w", 3) is None
    assert real.stats("q").published == real.broker.engine.state.depth == 3


def test_a_commit_is_all_or_nothing_and_an_abandoned_stage_expires(real):
    real.call("configure", "b", [("max_depth", "1")])
    real.call("stage", "t", "a", [b"x" * 100_000], ())
    real.call("stage", "t", "b", [b"x", b"y"], ())
    with pytest.raises(QueueFull, match="'b' is full"):
        real.call("commit_stages", ["t"], "", 0)
    assert not real.stats("a").exists

    real.pass_time(DAY_MS + 1)
    assert real.call("compact").after_bytes < 1000
    with pytest.raises(NotFound, match="expired"):
        real.call("commit_stages", ["t"], "", 0)


def test_a_frozen_view_holds_its_messages_until_it_is_closed(real):
    sent = [b"%100d" % n for n in range(3000)]
    real.publish("q", sent)
    real.call("ack", receipts(real.receive("q", 100)[::2]))
    view = real.call("open_view", "q")
    real.call("purge", "q")
    assert real.call("compact").after_bytes > 290_000

    pieces = [real.call("read_view", view["token"], skip, 1000) for skip in (0, 1000, 2000)]
    assert view["count"] == 2950
    assert [body for piece in pieces for body in bodies(unpack(piece))] == sent[1:100:2] + sent[
        100:
    ]

    real.call("close_view", view["token"])
    assert real.call("compact").after_bytes < 1000
    with pytest.raises(NotFound, match="load the queue again"):
        real.call("read_view", view["token"], 0, 1)


def test_a_repair_changes_only_the_named_messages(real):
    ids = format_ids(real.publish("q", [b"a", b"b", b"c"]))
    real.call("reject", receipts(real.receive("q")), "bad")
    with pytest.raises(InvalidArgument, match="each only once"):
        real.call("repair", "q", [ids[1], ids[1]], [b"", b""], [])
    assert real.call("repair", "q", [ids[1]], [b"mended"], [PublishOptions(key="k")]) == 1
    real.crash()
    real.start()
    compact_and_crash(real)
    [message] = real.browse("q")
    assert (message.id, message.body, message.key, message.headers) == (ids[1], b"mended", "k", {})
    assert (real.stats("q").size_bytes, real.stats("q.dlq").size_bytes) == (7, 2)
    assert [(each.body, each.headers["headrace-reason"]) for each in real.browse("q.dlq")] == [
        (b"a", "bad"),
        (b"c", "bad"),
    ]
