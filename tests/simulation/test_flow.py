"""Seeds of flow control, and proof that each of their checks would notice a broken rule."""

from collections import Counter
from unittest import mock

import pytest

from headrace.core.flow.key_lines import KeyLines
from headrace.core.index.keyed_heap import NEVER
from headrace.core.rules import chaining, duplicates, schedules, settling
from headrace.core.state import State
from headrace.errors import QueueFull
from headrace.journal.store import Unreadable
from headrace.wire.options import PublishOptions
from tests.embedded import unpack
from tests.simulation.flow.world import FlowWorld
from tests.simulation.model import Violation
from tests.simulation.seeds import try_seed
from tests.simulation.world import World

REACHED = [
    *("power cuts", "compactions", "leases under key_concurrency", "leases that kept a slot"),
    *("full windows of rate", "full windows of key_rate", "limit_reached"),
    *("duplicates by unique", "duplicates by job_id", "steps of chains", "retried chains"),
    *("chains that met a full queue", "cancels", "tracked results", "tracked progress"),
    *(f"tracked as {each}" for each in ("waiting", "running", "done", "unknown", "cancelled")),
    *(f"tracked as {each}" for each in ("dead-lettered", "expired", "purged")),
    *("firings", "collapsed firings", "letters to a named queue", "redrives from a named queue"),
]


def run_seeds(seeds):
    seen = sum((try_seed(seed, FlowWorld) for seed in seeds), Counter())
    assert not seen["failures"]
    return seen


def test_a_few_seeds_break_no_rule():
    run_seeds(range(100, 120))


def test_the_model_keeps_the_order_in_which_a_shared_slot_was_leased():
    run_seeds([15125])


def test_a_take_that_waited_for_keys_ends_when_its_broker_stops():
    run_seeds([5185])


@pytest.mark.slow
def test_seeds_reach_every_rule_and_break_none():
    seen = run_seeds(range(100))
    assert [each for each in REACHED if not seen[each]] == []


def test_no_consecutive_message_is_delivered_without_an_unreadable_one_before_it():
    async def story():
        async with world.serving(world.mount()) as broker:
            session = broker.open_session()
            await session.configure("q", [("key_concurrency", "1")])
            for body in (b"first", b"second"):
                await session.publish("q", [body], [PublishOptions(key="a")])
            read = broker.loader.content

            async def fail_on_the_first(origin, count):
                if origin.serial == 1:
                    raise Unreadable("no memory")
                return await read(origin, count)

            with (
                mock.patch.object(broker.loader.blocks, "get_now", return_value=None),
                mock.patch.object(broker.loader, "content", fail_on_the_first),
            ):
                assert unpack(await session.receive("q", 2, 0, None, True)) == []
            return unpack(await session.receive("q", 2, 5000, None, True))

    world = World(0)
    with world.installed():
        assert [each.body for each in world.perform(story())] == [b"first", b"second"]


def one_slot_too_many(index, concurrency):
    return KeyLines(index, concurrency and concurrency + 1)


def forget_leases(state):
    for queue in state.queues.values():
        queue.pace = state._repace(None, queue.settings.rate)
        queue.key_pace = state._repace(None, queue.settings.key_rate)


def ack_despite_a_refusal(state, receipt, *arguments, whole=chaining.ack_and_publish, **keywords):
    try:
        return (yield from whole(state, receipt, *arguments, **keywords))
    except QueueFull:
        return settling.ack(state, [receipt])


def find_no_duplicate(state, name, options, reserved=None, find=duplicates.find):
    return None if options.unique else find(state, name, options, reserved)


def replay_no_firing(state, record, fire=State._fire):
    if state.output.size_bytes:  # During a recovery, nothing has been written.
        fire(state, record)


def skip_a_time(state, spec, due_at_ms, following=schedules._next_time_ms):
    return following(state, spec, due_at_ms) + spec.every_ms * (due_at_ms < state.now.wall_ms - 999)


FAULTS = {
    "a key has too many in progress": ("state.KeyLines", one_slot_too_many),
    "overtook another of its key": ("rules.timers._send_new_to_back", lambda state, _, due: due),
    "leases are bunched": ("rules.timers.restart_rates", forget_leases),
    "two messages hold one unique": ("rules.duplicates.find", find_no_duplicate),
    "a step of a chain is lost": ("rules.chaining.ack_and_publish", ack_despite_a_refusal),
    "track is untrue": ("rules.results.keep", lambda *arguments, **keywords: None),
    "a due time fired twice": ("state.State._fire", replay_no_firing),
    "a due time was skipped": ("rules.schedules._next_time_ms", skip_a_time),
    "a redrive strayed": ("rules.dead_letters.hash_source", lambda name: 1),
    "held for ever": ("flow.key_lines.KeyLines.next_rate_wait_ms", NEVER),
}


@pytest.mark.slow
@pytest.mark.parametrize("complaint", FAULTS)
def test_a_broken_rule_is_noticed(complaint, monkeypatch):
    name, broken = FAULTS[complaint]
    monkeypatch.setattr(f"headrace.core.{name}", broken)
    assert any(complaint in violation_of(seed) for seed in range(300))


def violation_of(seed):
    try:
        FlowWorld(seed).run()
    except Violation as violation:
        return str(violation)
    return ""
