"""One fixed story, with the power cut at each of its I/O steps, and at each of the recovery's."""

import asyncio
import itertools
from contextlib import suppress

import pytest

from headrace.wire.ids import format_ids
from headrace.wire.options import PublishOptions
from tests.embedded import receipts, unpack
from tests.simulation.drive import Halted
from tests.simulation.world import World


async def story(world, broker):
    """The first boot, rotations, acks, dead letters, snapshots and a compaction."""
    session, model = broker.open_session(), world.model
    for round in range(4):
        bodies = [b"%08d" % (10 * round + n) + bytes(150) for n in range(5)]
        fates = model.sending(["q"], bodies, options := [PublishOptions()] * 5)
        ids = format_ids(await session.publish("q", bodies, options))
        model.confirmed(fates, ids)
        held = [model.delivered(each) for each in unpack(await session.receive("q", 4, 0, None))]
        for how, chosen, *reason in [("ack", held[:2]), ("reject", held[2:], "unwanted")]:
            answered = model.settling(how, chosen)
            await getattr(session, how)(receipts(each.message for each in chosen), *reason)
            answered([])
        if round == 2:
            await session.compact()


def live(world, cut_at, use):
    """Returns the kind of step that the power was cut before, or None if there were fewer."""
    mount, steps, cut = world.mount(), itertools.count(), []

    def before_step(step, name):
        if next(steps) == cut_at:
            mount.alive = False
            cut.append(f"{step} {name.rpartition('.')[2]}".strip())

    async def serve():
        with suppress(Halted, asyncio.CancelledError):
            async with world.serving(mount) as broker:
                await use(world, broker)

    world.drive.before_step = before_step
    world.perform(serve())
    world.drive.cut_power()
    return cut[0] if cut else None


async def audit(world, broker):
    world.model.audit(await world.holdings(broker))


@pytest.mark.slow
def test_it_starts_unaided_with_every_confirmed_message_in_one_place():
    reached = set()
    for first in range(1000):
        for second in range(100):
            world = World(first * 100 + second, segment_bytes=600)
            with world.installed():
                reached.add(first_cut := live(world, first, story))
                second_cut = live(world, second, audit)
                assert live(world, None, audit) is None
            if not second_cut:
                break
        if not first_cut:
            break
    assert reached >= {None, "create lock", "rename journal", "rename snapshot", "remove journal"}


def test_the_first_confirm_in_a_new_segment_survives():
    async def publish_into_a_new_segment(world, broker):
        for body in (b"in the old segment" + bytes(600), b"in the new"):
            fates = world.model.sending(["q"], [body], [PublishOptions()])
            world.model.confirmed(fates, [await broker.open_session().publish_one("q", body)])
        assert len(broker.engine.store.extents()) == 2
        raise Halted

    for seed in range(30):
        world = World(seed, segment_bytes=600)
        with world.installed():
            live(world, None, publish_into_a_new_segment)
            live(world, None, audit)
        assert [fate.ended_at for fate in world.model.fates.values()] == [float("inf")] * 2
