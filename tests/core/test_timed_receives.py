"""A receive that tells when its messages were first delivered, and that can be repeated."""

import pytest

from headrace.broker.durable import to_future
from headrace.core.index.keyed_heap import NEVER
from headrace.core.rules import settling
from headrace.core.rules.timed_receives import REPEAT_WINDOW_MS
from tests.core.described import at_latest, receive, received, settle
from tests.support import bodies

HOUR_MS = 3_600_000


def test_the_first_delivery_s_time_is_kept_until_a_redrive(hr, reload):
    def first_times(queue):
        reload()
        found = [each.first_at_ms - began_ms for each in receive(hr, queue)]
        hr.pass_time(1000)
        return found

    began_ms = hr.now.wall_ms
    hr.configure("q", max_attempts=2)
    hr.publish("q", [b"a"])
    assert first_times("q") == [0]
    hr.publish("q", [b"b"])
    assert first_times("q") == [0, 1000]
    assert first_times("q.dlq") == [0]
    hr.call("redrive", "q", 1, [], NEVER)
    assert first_times("q") == [1000, 3000]


def test_the_time_is_told_even_if_the_lease_ends_before_its_messages_are_sent(hr):
    async def receive_and_purge():
        poll = to_future(hr.session.receive_at("q", revision, 1, 0, None, False, ""))
        await hr.session.purge("q")
        return await poll

    hr.publish("q", [b"a"])
    [first] = receive(hr, "q")
    hr.restart().pass_time(1000)  # Its content must now be read from the disk.
    revision = hr.call("describe", "q").revision
    [again] = received(hr.wait(receive_and_purge()))
    assert again.first_at_ms == first.first_at_ms


def test_a_repeat_gets_the_same_deliveries_under_a_lease_that_begins_afresh(hr, reload):
    for queue in "qr":
        hr.publish(queue, [b"a", b"b", b"c"])
    first, times = receive(hr, "q", 2, name="n"), (hr.now.wall_ms, {})
    for _ in range(2):
        hr.pass_time(999)
        reload()
        again = at_latest(hr, "receive_at", "q", 9, 0, 1000, False, "n")
        assert [each.delivery for each in received(again)] == [each.delivery for each in first]
        assert again[1] == times
    assert bodies(receive(hr, "r", name="n")) == [b"a", b"b", b"c"]
    assert bodies(receive(hr, "q", name="another")) == [b"c"]
    hr.pass_time(1000)
    assert hr.counts("q") == {"ready": 3}


def test_a_lease_that_the_broker_renews_after_a_full_disk_keeps_its_name(hr, reload):
    hr.publish("q", [b"a", b"b"])
    first = receive(hr, "q", 1, 1000, name="n")
    hr.pass_time(900)
    hr.do(hr.broker.engine.apply, settling.renew_after_wait)
    hr.pass_time(900)
    reload()
    assert [each.delivery for each in receive(hr, "q", 1, name="n")] == [first[0].delivery]


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda hr, held: settle(hr, "q", held[:1]),
        lambda hr, held: settle(hr, "q", held[:1], HOUR_MS),
        lambda hr, held: settle(hr, "q", held[:1], 0),
        lambda hr, held: hr.call("purge", "q"),
        lambda hr, held: hr.call("delete", "q"),
        lambda hr, held: hr.pass_time(HOUR_MS),
    ],
    ids=["acked", "hidden", "given back", "purged", "deleted", "lapsed"],
)
def test_a_name_is_free_once_anything_is_done_with_its_lease(hr, reload, meanwhile):
    hr.publish("q", [b"a", b"b"])
    meanwhile(hr, held := receive(hr, "q", lease_ms=HOUR_MS, name="n"))
    reload()
    hr.publish("q", [b"c"])
    again = receive(hr, "q", name="n")
    assert again[-1].body == b"c"
    assert again[-1].delivery.lease != held[0].delivery.lease


def test_a_name_passes_to_a_new_lease_after_its_window(hr, reload):
    hr.publish("q", [b"a", b"b"])
    old = receive(hr, "q", 1, HOUR_MS, name="n")
    hr.pass_time(REPEAT_WINDOW_MS)
    reload()
    assert bodies(receive(hr, "q", 1, HOUR_MS, name="n")) == [b"a"]
    hr.pass_time(1)
    assert bodies(receive(hr, "q", 1, HOUR_MS, name="n")) == [b"b"]
    reload()
    settle(hr, "q", old)
    assert bodies(receive(hr, "q", name="n")) == [b"b"]
