"""Dedup ids and retried requests: two ways in which a repeat takes effect once."""

import pytest

from headrace.core import entities
from headrace.core.entities import OUTCOME_WINDOW_MS
from headrace.core.rules import timers
from headrace.core.rules.idempotency import RequestId
from headrace.core.settings import Limits
from headrace.errors import LimitReached, OutcomeUnknown, QueueFull
from headrace.wire.options import PublishOptions
from tests.embedded import receipts
from tests.support import bodies


def publish_as(hr, dedup_id, queue="q"):
    return hr.publish(queue, [b"x"], [PublishOptions(dedup_id=dedup_id)])


def request(hr, producer, sequence, age_ms=0):
    return hr.call("publish", "q", [b"x"], (), RequestId(producer, sequence, age_ms))


def test_a_dedup_id_holds_for_exactly_its_window_even_once_acked(hr):
    hr.configure("q", dedup_window="10s")
    first = publish_as(hr, "a")
    hr.call("ack", receipts(hr.receive("q")))
    hr.call("compact")
    hr.restart().pass_time(9999)
    assert (publish_as(hr, "a"), hr.counts("q")) == (first, {})
    hr.pass_time(1)
    second = publish_as(hr, "a")
    assert first != second == publish_as(hr, "a")


def test_a_dedup_id_belongs_to_one_generation_of_one_queue(hr):
    first = publish_as(hr, "a")
    assert publish_as(hr, "a", "other") != first
    hr.call("delete", "q")
    assert publish_as(hr, "a") != first


def test_a_repeat_inside_one_batch_gets_the_first_id(hr):
    ids = hr.publish("q", [b"1", b"2", b"3"], [PublishOptions(dedup_id=id) for id in "aba"])
    assert ids[0] == ids[2] != ids[1]
    assert bodies(hr.browse("q")) == [b"1", b"2"]


def test_the_cap_on_dedup_ids_lifts_as_they_expire(embed):
    hr = embed(limits=Limits(max_dedup_ids=1))
    first = publish_as(hr, "a")
    assert publish_as(hr, "a") == first
    with pytest.raises(LimitReached, match="max_dedup_ids"):
        publish_as(hr, "b")
    hr.pass_time(300_000)
    for _ in range(128):
        hr.do(hr.broker.engine.apply, timers.sweep)
    assert publish_as(hr, "b") != first


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_a_retried_publish_gets_its_first_answer_across_a_restart(hr, from_snapshot):
    first = request(hr, b"p", 1)
    if from_snapshot:
        hr.call("compact")
    assert request(hr.restart(), b"p", 1, age_ms=5000) == first
    assert hr.counts("q") == {"ready": 1}


def test_a_retried_ack_is_not_told_that_its_lease_was_lost(hr):
    hr.publish("q", [b"x"])
    held = receipts(hr.receive("q"))
    assert hr.call("ack", held, RequestId(b"p", 1, 0)) == []
    assert hr.call("ack", held, RequestId(b"p", 1, 10)) == []
    assert hr.call("ack", held, RequestId(b"p", 2, 0)) == held


def test_a_refused_request_may_succeed_when_retried(hr):
    hr.configure("q", max_bytes=0)
    with pytest.raises(QueueFull):
        request(hr, b"p", 1)
    hr.configure("q", max_bytes="none")
    request(hr, b"p", 1, age_ms=10)
    assert hr.counts("q") == {"ready": 1}


def test_a_request_that_was_overtaken_is_not_carried_out(hr):
    request(hr, b"p", 2)
    with pytest.raises(OutcomeUnknown, match="a later request"):
        request(hr, b"p", 1)
    assert hr.counts("q") == {"ready": 1}


def test_a_retry_from_before_the_window_has_an_unknown_outcome(hr):
    request(hr, b"p", 1)
    hr.pass_time(OUTCOME_WINDOW_MS)
    hr.do(hr.broker.engine.apply, timers.sweep)
    with pytest.raises(OutcomeUnknown, match="no longer remembers"):
        request(hr, b"p", 1, age_ms=OUTCOME_WINDOW_MS)


def test_a_retry_whose_outcome_was_crowded_out_is_not_repeated(hr, monkeypatch):
    monkeypatch.setattr(entities, "_MAX_OUTCOME_BYTES", 1000)
    for producer in b"abcde":
        request(hr, bytes([producer]), 1)
    hr.call("compact")
    with pytest.raises(OutcomeUnknown, match="no longer remembers"):
        request(hr.restart(), b"a", 1, age_ms=10)
    assert hr.counts("q") == {"ready": 5}
