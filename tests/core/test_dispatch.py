"""Which subscriber gets which message."""

from hypothesis import given
from hypothesis import strategies as st

from headrace.core.consumers import Consumer, share_out
from headrace.wire.options import PublishOptions
from tests.embedded import Subscriber
from tests.support import bodies


def test_a_subscriber_holds_no_more_than_its_prefetch(hr):
    hr.publish("q", [b"a", b"b", b"c", b"d"])
    consumer = Subscriber(hr, "q", 2)
    assert bodies(consumer.held) == [b"a", b"b"]
    consumer.ack(consumer.held[1:])
    assert bodies(consumer.held) == [b"a", b"c"]


def test_each_message_goes_to_the_subscriber_with_the_fewest_in_flight(hr):
    busy = Subscriber(hr, "q", 10)
    hr.publish("q", [b"x"] * 3)
    idle = Subscriber(hr, "q", 10)
    hr.publish("q", [b"x"] * 3)
    assert (len(busy.held), len(idle.held)) == (3, 3)
    hr.publish("q", [b"x"] * 4)
    assert (len(busy.held), len(idle.held)) == (5, 5)


def test_idle_subscribers_take_turns(hr):
    consumers = [Subscriber(hr, "q", 10) for _ in range(3)]
    for turn in consumers * 2:
        hr.publish("q", [b"x"])
        assert [each for each in consumers if each.held] == [turn]
        turn.ack(turn.held)


@given(st.integers(0, 60), st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1))
def test_sharing_out_a_batch_equals_dealing_one_at_a_time(count, loads):
    consumers = [Consumer("q", held + room, in_flight=held) for held, room in loads]
    dealt = [0] * len(loads)
    for _ in range(count):
        if with_room := [n for n, (_, room) in enumerate(loads) if dealt[n] < room]:
            dealt[min(with_room, key=lambda n: loads[n][0] + dealt[n])] += 1
    assert share_out(count, consumers) == dealt


def test_a_delayed_message_is_delivered_once_however_short_the_lease(hr):
    consumers = [Subscriber(hr, "q", 1, lease_ms=1000) for _ in range(3)]
    hr.publish("q", [b"x"], [PublishOptions(delay_ms=5000)])
    for _ in range(5):
        assert not any(each.held for each in consumers)
        hr.pass_time(1000)
    assert [message.attempt for each in consumers for message in each.held] == [1]


def test_a_paused_queue_delivers_when_it_resumes(hr):
    consumer = Subscriber(hr, "q", 5)
    hr.call("set_paused", "q", True)
    hr.publish("q", [b"x"])
    assert consumer.held == []
    hr.call("set_paused", "q", False)
    assert bodies(consumer.held) == [b"x"]


def test_a_subscriber_carries_on_when_its_queue_is_deleted_and_made_again(hr):
    consumer = Subscriber(hr, "q", 1)
    hr.publish("q", [b"old"])
    hr.call("delete", "q")
    hr.publish("q", [b"new"])
    assert bodies(consumer.held) == [b"old", b"new"]
