"""`State.check_invariants` passes a busy state, and finds each of several seeded faults."""

import pytest

from headrace.core import records
from headrace.core.index.run import Status
from headrace.core.rules.claiming import ClaimId, ClaimRequest
from headrace.wire.options import PublishOptions
from tests.embedded import Subscriber


@pytest.fixture
def state(hr):
    """Position 0 of `q` is leased, 1 is claimed, 2 and 3 are ready, and 4 is delayed."""
    hr.publish("q", [b"a", b"b", b"c", b"d"])
    hr.publish("q", [b"e"], [PublishOptions(delay_ms=60_000, dedup_id="e")])
    Subscriber(hr, "q", prefetch=1, lease_ms=1000)
    hr.call("claim", ClaimRequest(ClaimId("q", "lake", 0, 0), "me", 1), 0)
    return hr.broker.engine.state


def add_one(owner, name):
    setattr(owner, name, getattr(owner, name) + 1)


FAULTS = {
    "counters do not add up": lambda state, q: add_one(q.counters, "acked"),
    "total depth": lambda state, q: add_one(state, "depth"),
    "bytes differ": lambda state, q: add_one(q.index, "size_bytes"),
    "page miscounts its messages": lambda state, q: add_one(q.index.pages[0], "live"),
    "counts by status": lambda state, q: q.index.pages[0].codes.__setitem__(3, Status.LEASED),
    "what is leased": lambda state, q: state.apply(
        records.Unleased(q.oldest_lease.token, [(0, 1)])
    ),
    "what is claimed": lambda state, q: q.index.change([(1, 2)], Status.READY),
    "page's alarm": lambda state, q: q.index.alarms.pop(),
    "queue's alarm": lambda state, q: state.queue_alarms.pop(),
    "lease's alarm": lambda state, q: state.lease_alarms.pop(),
    "consumer miscounts": lambda state, q: add_one(q.oldest_lease.consumer, "in_flight"),
    "consumers with room": lambda state, q: add_one(q.oldest_lease.consumer, "prefetch"),
    "generation is lost": lambda state, q: state.generations.clear(),
    "an id would be used twice": lambda state, q: setattr(state, "next_serial", 1),
    "dedup ids": lambda state, q: add_one(state.dedup_ids, "count"),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_a_seeded_fault_is_found(state, complaint):
    state.check_invariants()
    FAULTS[complaint](state, state.queues["q"])
    with pytest.raises(AssertionError, match=complaint):
        state.check_invariants()
