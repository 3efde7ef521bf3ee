"""Seeds of the rules that only SQS asks for, and proof that each check would notice a fault."""

from collections import Counter

import pytest
from msgspec.structs import replace

from headrace.core import records
from headrace.core.consumers import LeaseTimes
from headrace.core.rules import late_settling, queue_admin, redrive_tasks
from headrace.core.rules.late_settling import Standing
from headrace.core.state import State
from tests.simulation.model import Violation
from tests.simulation.seeds import try_seed
from tests.simulation.sqs.world import SqsWorld

REACHED = [
    *("power cuts", "compactions", "annotations read", "queue_changed", "leases that kept a slot"),
    *(f"retries of {each}" for each in ("amend", "publish_at", "settle_at")),
    *("leased under a new ttl", "expired under a new ttl", "earlier first times"),
    *(f"deliveries found {each.name.lower()}" for each in Standing),
    *("repeated receives", "repeats after a restart"),
    *(f"tasks {each}" for each in ("completed", "cancelled", "failed", "that outlasted a restart")),
]


def run_seeds(seeds):
    seen = sum((try_seed(seed, SqsWorld) for seed in seeds), Counter())
    assert not seen["failures"]
    return seen


def test_a_few_seeds_break_no_rule():
    run_seeds(range(100, 105))


@pytest.mark.slow
def test_seeds_reach_every_rule_and_break_none():
    seen = run_seeds(range(60))
    assert [each for each in REACHED if not seen[each]] == []


def not_replayed(kind, apply=State.apply):
    def apply_unless_replayed(state, record):
        if state.output.size_bytes or not isinstance(record, kind):  # A recovery writes nothing.
            apply(state, record)

    return "state.State.apply", apply_unless_replayed


def at_any_revision(state, name, revision):
    return queue_admin.queue_or_blank(state, name)


def forget_first_times(lease):
    return LeaseTimes(lease.since_ms, {})


def never_superseded(queue, delivery, standing=late_settling._standing):
    found = standing(queue, delivery)
    return Standing.GONE if found is Standing.SUPERSEDED else found


def count_nothing(state, queue, progress, record=redrive_tasks._record):
    record(state, queue, replace(progress, moved=0))


FAULTS = {
    "annotations are untrue": not_replayed(records.QueueAnnotated),
    "a ttl is not kept to": not_replayed(records.ExpiriesMoved),
    "a repeat got other messages": not_replayed(records.LeaseNamed),
    "a first time is untrue": ("rules.timed_receives._times_of", forget_first_times),
    "a revision is misjudged": ("rules.annotating.at_revision", at_any_revision),
    "a standing is untrue": ("rules.late_settling._standing", never_superseded),
    "settled wrongly": ("rules.late_settling._settle_waiting", lambda *arguments: None),
    "a task is miscounted": ("rules.redrive_tasks._record", count_nothing),
    "a task left letters": ("rules.redrive_tasks._next_waiting", lambda *arguments: []),
    "a task broke its rate": ("rules.redrive_tasks.ceil", lambda number: 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("complaint", FAULTS)
def test_a_broken_rule_is_noticed(complaint, monkeypatch):
    name, broken = FAULTS[complaint]
    monkeypatch.setattr(f"headrace.core.{name}", broken)
    assert any(complaint in violation_of(seed) for seed in range(100))


def violation_of(seed):
    try:
        SqsWorld(seed).run()
    except Violation as violation:
        return str(violation)
    return ""
