"""However fragmented a queue is, one step does a bounded amount of work, and the rest follows."""

from headrace.core.entities import Now
from headrace.core.index.run import Status
from headrace.core.rules import timers
from headrace.wire.options import PublishOptions
from tests.embedded import receipts
from tests.support import bodies

NUMBERS = [b"%d" % number for number in range(5000)]


def publish_apart(hr, **options):
    """Their TTLs differ, so each message is a run of its own."""
    hr.publish(
        "q", NUMBERS, [PublishOptions(ttl_ms=10**9 + n, **options) for n in range(len(NUMBERS))]
    )


def advance_once(hr, milliseconds):
    state = hr.broker.engine.state
    hr.now = state.now = Now(hr.now.wall_ms + milliseconds, hr.now.monotonic_ms + milliseconds)
    timers.advance(state)
    return state.queues["q"].index


def test_a_delivery_or_a_page_has_a_bounded_number_of_runs(hr):
    publish_apart(hr)
    assert bodies(hr.browse("q", page_size=10_000)) == NUMBERS

    async def first_page():
        return (await hr.session.browse("q", "ready", 0, 10_000))[0]

    assert 1000 <= len(hr.wait(first_page())) < 2100
    deliveries = [hr.receive("q", 100_000) for _ in range(5)]
    assert 1000 <= len(deliveries[0]) < 2100
    assert [message.body for each in deliveries for message in each] == NUMBERS


def test_a_lease_in_many_pieces_lapses_bit_by_bit(hr):
    hr.publish("q", NUMBERS)
    hr.call("ack", receipts(hr.receive("q", 5000, lease_ms=1000)[::2]))
    assert 0 < len(advance_once(hr, 1000).select([Status.READY], 5000)[0]) <= 500
    for _ in range(5):
        hr.rest()
    assert bodies(hr.browse("q")) == NUMBERS[1::2]


def test_scattered_delays_end_bit_by_bit(hr):
    hr.publish("q", NUMBERS, [PublishOptions(delay_ms=10**9 if n % 2 else 5) for n in range(5000)])
    assert 0 < len(advance_once(hr, 5).select([Status.READY], 5000)[0]) <= 1024
    for _ in range(5):
        hr.rest()
    assert bodies(hr.browse("q")) == NUMBERS[::2]
