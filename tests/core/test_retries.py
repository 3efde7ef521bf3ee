"""What becomes of a message whose attempt fails."""

import pytest

from headrace.errors import InvalidArgument
from tests.embedded import Subscriber, receipts
from tests.support import bodies


def nack_and_measure(hr, message):
    """How long the message must then wait, in milliseconds."""
    hr.call("nack", receipts([message]), "boom", None, False)
    [waiting] = [each for each in hr.browse("q", "delayed") if each.id == message.id]
    return round(waiting.due_at.timestamp() * 1000) - hr.now.wall_ms


def test_backoff_doubles_up_to_its_cap(hr):
    hr.configure("q", backoff="1s", max_backoff="10s")
    hr.publish("q", [b"x"])
    for attempt, full_ms in enumerate([1000, 2000, 4000, 8000, 10_000, 10_000], 1):
        [message] = hr.receive("q")
        assert message.attempt == attempt
        wait_ms = nack_and_measure(hr, message)
        assert 0.8 * full_ms <= wait_ms <= full_ms
        hr.pass_time(wait_ms - 1)
        assert hr.receive("q") == []
        hr.pass_time(1)


def test_jitter_spreads_messages_that_fail_at_the_same_instant(hr):
    hr.configure("q", backoff="100s")
    hr.publish("q", [b"x"] * 20)
    waits = {nack_and_measure(hr, message) for message in hr.receive("q")}
    assert len(waits) == 20
    assert 80_000 <= min(waits) < 85_000 < 95_000 < max(waits) <= 100_000


def test_the_last_nack_dead_letters_with_the_reason_and_the_error(hr):
    hr.configure("q", max_attempts=2, backoff=0)
    hr.publish("q", [b"x"])
    for error in ("first", "second"):
        [message] = hr.receive("q")
        hr.call("nack", receipts([message]), error, None, False)
    [dead] = hr.browse("q.dlq")
    assert dead.id == message.id
    assert dead.headers == {
        "headrace-reason": "max_attempts",
        "headrace-error": "second",
        "headrace-attempts": "2",
        "headrace-queue": "q",
    }


def test_a_dead_letter_queue_never_dead_letters(hr):
    hr.configure("q.dlq", max_attempts=1, backoff=0)
    hr.publish("q.dlq", [b"x"])
    hr.call("nack", receipts(hr.receive("q.dlq")), "", None, False)
    [message] = hr.receive("q.dlq")
    assert message.attempt == 2
    with pytest.raises(InvalidArgument, match="ack the message to drop it"):
        hr.call("reject", receipts([message]), "")
    assert hr.counts("q.dlq") == {"leased": 1}


def test_a_redrive_gives_a_full_quota_after_lease_expiries(hr):
    hr.configure("q", max_attempts=2, lease="1s")
    hr.publish("q", [b"x"])
    for redrives in (0, 1):
        for attempt in (1, 2):
            [message] = hr.receive("q")
            assert (message.attempt, message.redrives, message.headers) == (attempt, redrives, {})
            hr.pass_time(1000)
        assert hr.browse("q.dlq")[0].headers["headrace-error"] == "the lease expired"
        assert hr.call("redrive", "q", 10, [], 2**62) == 1


def test_a_lost_consumers_messages_go_to_another_at_once(hr):
    first = Subscriber(hr, "q", 5)
    hr.publish("q", [b"a", b"b"])
    second = Subscriber(hr, "q", 5)
    first.die()
    assert [(each.body, each.attempt) for each in second.held] == [(b"a", 2), (b"b", 2)]


@pytest.mark.parametrize("max_attempts", [1, 2, 5])
@pytest.mark.parametrize("place", [0, 4, 9])
def test_only_the_message_that_kills_its_consumer_is_dead_lettered(hr, max_attempts, place):
    hr.configure("q", max_attempts=max_attempts)
    hr.publish("q", [b"poison" if n == place else b"good" for n in range(10)])
    consumer = Subscriber(hr, "q", 10)
    for _ in range(30):
        if b"poison" in bodies(consumer.held):
            consumer.die()
            hr.pass_time(300_000)
            consumer = Subscriber(hr, "q", 10)
        else:
            consumer.ack(consumer.held)
    [dead] = hr.browse("q.dlq")
    assert dead.body == b"poison"
    assert dead.headers["headrace-error"] == "the consumer was lost while it held the message"
    assert dead.headers["headrace-attempts"] == str(max_attempts)
    assert (hr.counts("q"), hr.stats("q").acked) == ({"dead": 1}, 9)


def test_repeated_losses_back_off(hr):
    hr.configure("q", backoff="1s")
    hr.publish("q", [b"x"])
    Subscriber(hr, "q", 1).die()
    for full_ms in (1000, 2000, 4000):
        Subscriber(hr, "q", 1).die()
        hr.pass_time(int(0.8 * full_ms) - 1)
        assert hr.counts("q") == {"delayed": 1}
        hr.pass_time(int(0.2 * full_ms) + 1)
        assert hr.counts("q") == {"ready": 1}


def test_messages_that_are_lost_together_three_times_are_parted(hr):
    hr.publish("q", [b"a", b"b"])
    for _ in range(3):
        hr.pass_time(1000)
        Subscriber(hr, "q", 10).die()
    assert [(each.body, each.attempt) for each in Subscriber(hr, "q", 10).held] == [(b"a", 4)]


def test_a_traceback_is_kept_apart_from_the_error_that_groups_dead_letters(hr):
    hr.configure("q", max_attempts=1)
    hr.publish("q", [b"a", b"b"])
    for message, place in zip(hr.receive("q"), "xy", strict=True):
        hr.call("nack", receipts([message]), "boom\n\f\n" + place * 5000, None, False)
    notes = [each.headers for each in hr.browse("q.dlq")]
    assert [each["headrace-error"] for each in notes] == ["boom", "boom"]
    assert [each["headrace-traceback"] for each in notes] == ["x" * 4096, "y" * 4096]
    assert [(each.text, each.count) for each in hr.call("status", "q").errors] == [("boom", 2)]
