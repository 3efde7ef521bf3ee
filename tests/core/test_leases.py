"""Receipts, and the two clocks."""

import pytest

from headrace.core.entities import Now
from headrace.wire.ids import format_ids
from tests.embedded import Subscriber, receipts

DAY = 86_400_000


def test_a_lapsed_receipt_cannot_touch_the_next_delivery(hr):
    hr.publish("q", [b"x"])
    stale = receipts(hr.receive("q", lease_ms=1000))
    hr.pass_time(1000)
    fresh = receipts(hr.receive("q", lease_ms=1000))
    assert hr.call("ack", stale) == stale
    assert hr.call("nack", stale, "", 0, False) == stale
    assert hr.call("release", stale, None, False) == stale
    assert hr.call("reject", stale, "") == stale
    assert hr.call("extend", stale, 1) == stale
    hr.pass_time(999)
    assert hr.call("ack", fresh) == []


def test_extending_one_message_leaves_the_rest_of_its_batch_alone(hr):
    hr.publish("q", [b"a", b"b", b"c"])
    hr.call("extend", receipts(hr.receive("q", lease_ms=1000)[1:2]), 5000)
    hr.pass_time(4999)
    assert [each.body for each in hr.browse("q", "leased")] == [b"b"]
    hr.pass_time(1)
    assert hr.counts("q") == {"ready": 3}


@pytest.mark.parametrize("step_ms", [DAY, -DAY])
def test_a_step_of_the_wall_clock_changes_neither_leases_nor_the_order_of_ids(hr, step_ms):
    [before] = format_ids(hr.publish("q", [b"x"]))
    hr.receive("q", lease_ms=10_000)
    hr.pass_time(9999, wall_milliseconds=step_ms)
    assert hr.counts("q") == {"leased": 1}
    hr.pass_time(1)
    assert hr.counts("q") == {"ready": 1}
    assert format_ids(hr.restart().publish("q", [b"x"]))[0] > before


@pytest.mark.parametrize("from_snapshot", [False, True])
@pytest.mark.parametrize(("downtime_ms", "left_ms"), [(4000, 6000), (-DAY, 10_000)])
def test_a_restart_never_makes_a_lease_longer_than_it_was(hr, from_snapshot, downtime_ms, left_ms):
    hr.publish("q", [b"x"])
    hr.receive("q", lease_ms=10_000)
    if from_snapshot:
        hr.call("compact")
    hr.crash()
    hr.now = Now(hr.now.wall_ms + downtime_ms, monotonic_ms=5)
    hr.start().pass_time(left_ms - 1)
    assert hr.counts("q") == {"leased": 1}
    hr.pass_time(1)
    assert hr.counts("q") == {"ready": 1}


def test_a_restart_ends_a_subscribers_leases_without_spending_an_attempt(hr):
    consumer = Subscriber(hr, "q", 1)
    hr.publish("q", [b"x"])
    [message] = hr.restart().receive("q")
    assert (message.attempt, message.deliveries) == (1, 2)
    assert hr.call("ack", receipts(consumer.held)) == receipts(consumer.held)


def test_a_ttl_spares_a_message_only_while_it_is_leased(hr):
    hr.configure("q", ttl="1s")
    hr.publish("q", [b"held", b"waiting"])
    held = receipts(hr.receive("q", 1))
    hr.pass_time(2000)
    assert hr.counts("q") == {"leased": 1}
    hr.call("release", held, None, False)
    assert (hr.receive("q"), hr.stats("q").expired) == ([], 2)


def test_one_ack_settles_leases_of_several_queues_in_any_order_and_survives_a_restart(hr):
    held = {}
    for queue in "qr":
        hr.publish(queue, [b"%d" % number for number in range(6)])
        held[queue] = [receipts(hr.receive(queue, 1, 1000))[0] for _ in range(6)]
    chosen = [held["q"][place] for place in (4, 0, 1, 5)] + [held["r"][2]]
    assert hr.call("ack", chosen) == []
    hr.restart()
    assert [each.body for each in hr.browse("q", "leased")] == [b"2", b"3"]
    assert [each.body for each in hr.browse("r", "leased")] == [b"0", b"1", b"3", b"4", b"5"]
