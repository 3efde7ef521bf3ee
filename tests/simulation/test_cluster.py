"""A quick set of a cluster's seeds, and proof that they would notice a missing check."""

import asyncio
import os
import re
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest

from headrace.cluster import outbox_relay
from headrace.core.rules import idempotency
from tests.simulation.cluster.tables import Tables
from tests.simulation.cluster.world import ClusterWorld
from tests.simulation.model import Violation
from tests.simulation.seeds import try_seed
from tests.support import ROOT


def test_nothing_is_lost_doubled_or_left_half_done():
    seen = sum(map(partial(try_seed, kind=ClusterWorld), range(25)), Counter())
    assert not seen["failures"]
    ways = "batch", "keyed", "topic", "staged", "named", "pipelined"
    reached = [*ClusterWorld.DISASTERS, *(f"{way} publishes" for way in ways)]
    reached += ["brokers evicted as died", "brokers evicted as lapsed", "handing a shard over"]
    reached += ["commits of unknown outcome", "commits lost in a promotion", "retries"]
    reached += ["steps of chains", "firings", "claims", "pushes", "redriven letters", "compactions"]
    reached += ["a shard was taken over", "queue_full", "disk_full"]
    assert [each for each in reached if not seen[each]] == []


def test_a_seed_replays_the_same_in_another_process():
    def replay(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "--cluster", "1000", "4"]
        variables = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.check_output(command, cwd=ROOT, env=variables).splitlines()[:-1]

    assert replay("1") == replay("2") != []


async def _idle(*_):
    await asyncio.Event().wait()


# What is left out, and the harm that a client must then come to.
MISSING = {
    "a write's epoch check": (
        (Tables, "has_right", lambda *_: True),
        "a confirmed message is lost|a count lacks confirmed|came back|lease was forgotten",
    ),
    "knowing a retry": ((idempotency, "outcome_of", lambda *_: None), "stored twice"),
    "relaying an outbox": ((outbox_relay.OutboxRelay, "run", _idle), "the cluster is stuck"),
}


@pytest.mark.slow
@pytest.mark.parametrize("what", MISSING)
def test_without_it_some_seed_fails(what, monkeypatch):
    change, harm = MISSING[what]
    monkeypatch.setattr(*change)

    def is_harmed(seed):
        try:
            ClusterWorld(seed).run()
        except Exception as failure:
            print(seed, repr(failure)[:100])
            return isinstance(failure, Violation) and re.search(harm, str(failure))
        return False

    assert any(map(is_harmed, range(1000)))
