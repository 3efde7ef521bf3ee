"""Claims, as a streaming reader uses them."""

from dataclasses import replace

import pytest

from headrace.core.rules.claiming import ClaimId, ClaimRequest
from headrace.errors import CheckpointMismatch, NotFound, ReaderBusy
from tests.embedded import unpack
from tests.support import bodies

START = ClaimId("q", "lake", 0, 0)


@pytest.fixture(autouse=True)
def backlog(hr):
    hr.configure("q", ttl="1h")
    hr.publish("q", [b"a", b"b", b"c", b"d", b"e"])


def claim(hr, done, count=2, instance="one", session=None):
    found = hr.do((session or hr.session).claim, ClaimRequest(done, instance, count), 0)
    return found and replace(START, epoch=found["epoch"], number=found["number"])


def read(hr, id, skip=0, count=100):
    return unpack(hr.call("read_claim", id, skip, count))


def test_a_claim_is_the_same_until_it_is_acked(hr):
    first = claim(hr, START)
    assert claim(hr, START, count=5) == claim(hr.restart(), START) == first
    assert bodies(read(hr, first)) == [b"a", b"b"]
    assert bodies(read(hr, first, skip=1)) == [b"b"]
    second = claim(hr, first)
    assert (second.number, bodies(read(hr, second))) == (2, [b"c", b"d"])
    assert hr.counts("q") == {"ready": 1, "claimed": 2}
    with pytest.raises(CheckpointMismatch, match="is not open"):
        read(hr, first)


@pytest.mark.parametrize("threat", ["ttl", "purge", "delete"])
def test_claimed_messages_outlast(hr, threat):
    first = claim(hr, START)
    hr.pass_time(3_600_000) if threat == "ttl" else hr.call(threat, "q")
    hr.call("compact")
    assert bodies(read(hr.restart(), first)) == [b"a", b"b"]
    assert claim(hr, first) is None
    assert hr.broker.engine.state.depth == 0


def test_rejects_take_effect_once_and_only_with_the_ack(hr):
    first = claim(hr, START)
    for _ in range(2):
        hr.call("reject_claimed", first, {read(hr, first)[1].id: "bad row"}, False)
    hr.call("compact")
    assert hr.restart().counts("q") == {"ready": 3, "claimed": 2}
    claim(hr, first, count=0)
    [dead] = hr.browse("q.dlq")
    assert (dead.body, dead.headers["headrace-reason"]) == (b"b", "bad row")
    assert hr.stats("q").acked == 1


def test_a_message_outside_the_claim_cannot_be_rejected(hr):
    first = claim(hr, START)
    with pytest.raises(NotFound, match="is not in claim 1"):
        hr.call("reject_claimed", first, {hr.browse("q")[0].id: "bad row"}, False)


def test_a_checkpoint_that_disagrees_fails_loudly_and_acks_nothing(hr):
    first = claim(hr, START)
    third = claim(hr, claim(hr, first))
    for checkpoint, problem in [
        (START, "is new: it was deleted or rewound"),
        (first, "ends at claim 1: it was deleted or rewound"),
        (replace(third, number=4), "restored from an older backup"),
        (replace(third, epoch=1), "from before .* was released"),
        (replace(third, reader="other"), "that this broker does not have"),
    ]:
        with pytest.raises(CheckpointMismatch, match=problem):
            claim(hr, checkpoint)
    assert hr.counts("q") == {"claimed": 1}


def test_a_second_query_under_one_name_is_refused_while_the_first_lives(hr):
    session = hr.broker.open_session()
    first = claim(hr, START, session=session)
    with pytest.raises(ReaderBusy, match="another query is reading 'q' as 'lake'"):
        claim(hr, START, instance="two")
    with pytest.raises(ReaderBusy, match="stop its query first"):
        hr.call("release_reader", "q", "lake", True)
    hr.do(session.close)
    assert claim(hr, START, instance="two") == first


@pytest.mark.parametrize(("requeue", "next_up"), [(True, [b"a", b"b"]), (False, [b"c", b"d"])])
def test_a_released_reader_starts_afresh(hr, requeue, next_up):
    old = claim(hr, START)
    assert hr.restart().call("release_reader", "q", "lake", requeue) == 2
    new = claim(hr, START)
    assert new.epoch != old.epoch
    assert bodies(read(hr, new)) == next_up


def test_the_time_of_a_claim_never_goes_back(hr):
    first, then_ms = claim(hr, START), hr.now.wall_ms
    hr.pass_time(1, wall_milliseconds=-86_400_000)
    assert hr.call("claim", ClaimRequest(first, "one"), 0)["claimed_at_ms"] == then_ms


def test_a_long_read_ends_with_a_block_and_not_with_a_page_of_the_index(hr):
    published = [b"%0256d" % number for number in range(21_000)]
    for start in range(0, len(published), 1000):
        hr.publish("long", published[start : start + 1000])
    id = replace(claim(hr, replace(START, queue="long"), len(published)), queue="long")
    assert bodies(read(hr, id, 16_000, 5000)) == published[16_000:20_000]
