"""Rules plan first and commit afterwards, so several can take effect together or not at all."""

import pytest

from headrace.core import records, snapshot
from headrace.core.consumers import ConnectionState, Consumer
from headrace.core.entities import Now
from headrace.core.rules import claiming, delivery, publishing, queue_admin, settling
from headrace.core.rules.claiming import ClaimId, ClaimRequest
from headrace.core.rules.planning import BrokenInvariant, Reservations, committing
from headrace.core.settings import Limits, Settings
from headrace.core.state import State
from headrace.core.steps import finish
from headrace.core.views import queue_views
from headrace.errors import LimitReached, NotFound, QueueFull
from headrace.journal.frame_builder import FrameBuilder
from headrace.wire.ids import Receipt, format_id, format_ids
from headrace.wire.options import PublishOptions
from tests.embedded import receipts
from tests.support import bodies


def new_state(**limits):
    return State(FrameBuilder(), Now(10**12, 10**6), 7 << 80 | 7, Settings(), Limits(**limits))


def lease_one(state, name, body=b"x"):
    finish(publishing.publish(state, name, [body]))
    leased = delivery.serve_at_once(state, Consumer(name, 1))
    return [Receipt(leased.lease, *leased.runs[0].range)]


def everything(state):
    """All that a snapshot stores, and how much has been given to the journal."""
    return list(snapshot.freeze(state).encode()), state.output.size_bytes


def depths(state):
    return {name: queue.index.depth for name, queue in state.queues.items()}


def ack_and_publish(state, held, *publishes):
    """Each publish is a queue, a body, and perhaps its options. Returns their ids."""
    before, reserved = everything(state), Reservations()
    try:
        ack = settling.plan_ack(state, held, reserved)
        plans = [
            finish(publishing.plan_publish(state, name, [body], options, reserved))
            for name, body, *options in publishes
        ]
    finally:
        assert everything(state) == before, "planning changed the state"
    with committing:
        settling.commit_ack(state, ack)
        for plan in plans:
            finish(publishing.commit_publish(state, plan))
    state.check_invariants()
    return [id for plan in plans for id in format_ids(plan.ids)]


def test_an_ack_and_publishes_take_effect_together_with_the_planned_ids():
    state = new_state()
    queue_admin.configure(state, "ship", [("copy_to", "audit")])
    ids = ack_and_publish(state, lease_one(state, "orders"), ("ship", b"a"), ("notify", b"b"))
    assert depths(state) == {"orders": 0, "ship": 1, "audit": 1, "notify": 1}
    for name, id in zip(["ship", "notify"], ids, strict=True):
        assert queue_views.find(state, name, id)


def test_a_full_queue_leaves_the_message_leased_and_publishes_nothing():
    state = new_state()
    queue_admin.configure(state, "full", [("max_bytes", "1")])
    held = lease_one(state, "orders")
    with pytest.raises(QueueFull):
        ack_and_publish(state, held, ("ship", b"a"), ("full", b"too long"))
    assert depths(state) == {"full": 0, "orders": 1}
    assert settling.ack(state, held) == []


@pytest.mark.parametrize(
    ("limits", "settings", "second", "refusal"),
    [
        ({}, [("max_depth", "1")], "q", "max_depth"),
        ({}, [("max_bytes", "7")], "q", "max_bytes"),
        ({}, [("max_depth", "1")], "source", "max_depth"),
        ({"max_messages": 1}, [], "other", "max_messages"),
        ({"max_dedup_ids": 1}, [], "other", "max_dedup_ids"),
    ],
)
def test_two_publishes_cannot_pass_a_limit_that_each_keeps_alone(limits, settings, second, refusal):
    def prepared():
        state = new_state(**limits)
        queue_admin.configure(state, "q", settings)
        queue_admin.configure(state, "source", [("copy_to", "q")])
        return state

    both = [
        ("q", b"four", PublishOptions(dedup_id="a")),
        (second, b"four", PublishOptions(dedup_id="b")),
    ]
    for alone in both:
        ack_and_publish(prepared(), [], alone)
    with pytest.raises((QueueFull, LimitReached), match=refusal):
        ack_and_publish(prepared(), [], *both)


def test_a_new_queue_counts_once_against_max_queues():
    ack_and_publish(new_state(max_queues=1), [], ("a", b""), ("a", b""))
    with pytest.raises(LimitReached, match="max_queues"):
        ack_and_publish(new_state(max_queues=1), [], ("a", b""), ("b", b""))


@pytest.mark.parametrize(
    ("limits", "settings"),
    [({}, [("max_depth", "1")]), ({}, [("max_bytes", "4")]), ({"max_messages": 1}, [])],
)
def test_the_acked_messages_room_counts_as_free(limits, settings):
    state = new_state(**limits)
    queue_admin.configure(state, "q", settings)
    held = lease_one(state, "q", b"four")
    with pytest.raises((QueueFull, LimitReached)):
        ack_and_publish(state, [], ("q", b"next"))
    with pytest.raises((QueueFull, LimitReached)):
        ack_and_publish(state, held, ("q", b"next"), ("q", b"more"))
    ack_and_publish(state, held, ("q", b"next"))
    assert (depths(state), state.leases) == ({"q": 1}, {})


def test_a_receipt_is_stale_for_a_second_plan_and_frees_its_room_once():
    state, reserved = new_state(), Reservations()
    held = lease_one(state, "q", b"four")
    first, second = (settling.plan_ack(state, held, reserved) for _ in range(2))
    assert (first.stale, second.stale, reserved.growth) == ([], held, {"q": (-1, -4)})
    with committing:
        settling.commit_ack(state, first)
        settling.commit_ack(state, second)
    assert state.queues["q"].counters.acked == 1


@pytest.mark.parametrize(("window", "stored"), [("5m", 1), ("0", 2)])
def test_a_plan_sees_the_dedup_ids_of_an_earlier_one(window, stored):
    state, publish = new_state(), ("q", b"x", PublishOptions(dedup_id="same"))
    queue_admin.configure(state, "q", [("dedup_window", window)])
    assert len(set(ack_and_publish(state, [], publish, publish))) == state.depth == stored


def test_a_claim_is_not_acked_by_a_request_that_is_refused():
    state, connection = new_state(max_queues=1), ConnectionState(1)
    finish(publishing.publish(state, "q", [b"x"]))
    reader = claiming.advance(state, connection, ClaimRequest(ClaimId("q", "lake", 0, 0), "me"))
    finish(queue_admin.delete(state, "q"))
    queue_admin.set_paused(state, "other", False)
    before, done = everything(state), ClaimId("q", "lake", reader.epoch, 1)
    with pytest.raises(LimitReached):
        claiming.advance(state, connection, ClaimRequest(done, "me"))
    assert everything(state) == before


def test_taking_an_expired_message_is_refused_with_nothing_changed():
    state = new_state()
    [run] = finish(publishing.publish(state, "q", [b"x"], [PublishOptions(ttl_ms=5)]))
    state.now, before = Now(state.now.wall_ms + 5, state.now.monotonic_ms + 5), everything(state)
    with pytest.raises(NotFound, match="has no message"):
        delivery.take(state, Consumer("q", 1), format_id(run.serial, run.boot_id))
    assert everything(state) == before


@pytest.mark.parametrize("failing", [records.Unleased, records.Ended], ids=["first", "second"])
@pytest.mark.parametrize("error", [QueueFull("not a refusal here"), KeyError(7)], ids=repr)
def test_an_error_in_a_commit_stops_the_broker_and_none_of_it_is_kept(hr, failing, error):
    hr.publish("q", [b"x"])
    held, state = receipts(hr.receive("q", lease_ms=1000)), hr.broker.engine.state

    def commit(record):
        if isinstance(record, failing):
            raise error
        State.commit(state, record)

    state.commit = commit
    with pytest.raises(BrokenInvariant):
        hr.call("ack", held)
    with pytest.raises(BrokenInvariant):
        hr.stop()
    assert bodies(hr.start().browse("q", "leased")) == [b"x"]
