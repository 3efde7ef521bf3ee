"""A queue's age counts from when its messages became ready."""

import pytest

from headrace.wire.options import PublishOptions
from tests.embedded import receipts

MINUTE, DAY = 60_000, 86_400_000


def age(hr, queue="q"):
    return hr.stats(queue).oldest_age_ms


def delay(hr, delay_ms, count=1):
    hr.publish("q", [b"later"] * count, [PublishOptions(delay_ms=delay_ms)] * count)


@pytest.mark.parametrize("count", [1, 40_000])
def test_a_delayed_message_has_no_age_until_it_is_due(hr, count):
    delay(hr, DAY, count)
    hr.pass_time(DAY - 2 * MINUTE)
    assert age(hr) == 0
    hr.publish("q", [b"now"])
    hr.pass_time(MINUTE)
    assert age(hr) == MINUTE
    hr.call("ack", receipts(hr.receive("q")))
    hr.pass_time(6 * MINUTE)
    assert age(hr) == 5 * MINUTE


def test_a_message_that_has_just_come_due_hides_no_older_one_behind_it(hr):
    delay(hr, DAY)
    hr.publish("q", [b"now"])
    hr.pass_time(DAY + MINUTE)
    assert age(hr) == DAY + MINUTE


def test_a_higher_priority_hides_no_older_message(hr):
    hr.publish("q", [b"low"], [PublishOptions(priority=0)])
    hr.pass_time(MINUTE)
    hr.publish("q", [b"high"], [PublishOptions(priority=9)])
    assert age(hr) == MINUTE


@pytest.mark.parametrize("to_back", [False, True])
def test_it_goes_on_through_a_lease_and_a_return_with_no_delay(hr, to_back):
    delay(hr, DAY)
    hr.pass_time(DAY + MINUTE)
    [message] = hr.receive("q")
    assert (age(hr), message.due_at) == (MINUTE, None)
    hr.call("release", receipts([message]), None, to_back)
    assert (age(hr), [each.due_at for each in hr.browse("q")]) == (MINUTE, [None])


def test_it_begins_again_after_a_backoff(hr):
    hr.publish("q", [b"x"])
    hr.call("nack", receipts(hr.receive("q")), "boom", DAY, False)
    hr.pass_time(DAY + MINUTE)
    assert age(hr) == MINUTE


def test_it_begins_again_among_the_dead_letters_and_after_a_redrive(hr):
    hr.publish("q", [b"x"])
    hr.pass_time(DAY)
    hr.call("reject", receipts(hr.receive("q")), "bad")
    hr.pass_time(DAY)
    assert age(hr, "q.dlq") == DAY
    assert hr.call("redrive", "q", 1, [], 2**62) == 1
    hr.pass_time(MINUTE)
    assert (age(hr), [each.due_at for each in hr.browse("q")]) == (MINUTE, [None])


@pytest.mark.parametrize("from_a_snapshot", [False, True])
def test_it_survives_a_restart(hr, from_a_snapshot):
    delay(hr, DAY)
    hr.pass_time(DAY + MINUTE)
    if from_a_snapshot:
        hr.call("compact")
    assert age(hr.restart()) == MINUTE
