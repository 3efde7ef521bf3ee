"""A quick set of seeds, and proof that the simulator would notice a missing sync."""

import ast
import asyncio
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import headrace
from headrace.errors import HeadraceError, QueueFull
from headrace.journal.disk import Disk
from tests.simulation.drive import STEPS
from tests.simulation.model import Violation
from tests.simulation.seeds import try_seed
from tests.simulation.world import World
from tests.support import ROOT

SOURCE = Path(headrace.__file__).parent
SYNC_CALLS = {
    f"{path.stem}:{node.lineno}": (str(path), node.lineno)
    for package in ("journal", "broker", "maintenance")
    for path in sorted((SOURCE / package).rglob("*.py"))
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.Attribute) and node.attr in ("sync", "sync_folder", "sync_parents")
}


def test_nothing_is_lost_invented_or_brought_back():
    seen = sum(map(try_seed, range(150)), Counter())
    assert not seen["failures"]
    reached = [
        f"{fate} at a {step}" for fate in ("power cut", "kill", "disk error") for step in STEPS
    ]
    reached += ["torn tails", "lost folder changes", "writes to a full disk", "stale receipts"]
    reached += ["compactions", "backups", "claims", "retries", "reject", "disk_full", "queue_full"]
    reached += ["waiting for room on the disk", "waiting for a file descriptor"]
    reached += ["postponed unreadable messages", "left unreadable messages in place"]
    reached += ["checks of invariants", "refused rules"]
    assert [each for each in reached if not seen[each]] == []


def test_a_disk_that_fills_again_while_the_broker_waits_is_freed_again():
    assert not try_seed(3451)["failures"]


def test_a_run_that_cannot_end_fails(monkeypatch, capsys):
    monkeypatch.setattr(World, "final_audit", lambda world: asyncio.sleep(10**6))
    assert try_seed(0) == {"failures": 1}
    assert "the run does not end" in capsys.readouterr().err


def test_a_seed_replays_the_same_in_another_process():
    def replay(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "1000", "5"]
        variables = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.check_output(command, cwd=ROOT, env=variables).splitlines()[:-1]

    assert replay("1") == replay("2") != []


def test_a_failure_names_its_seed(monkeypatch, capsys):
    monkeypatch.setattr("headrace.core.state.State._end", lambda state, record: None)
    seed = next(seed for seed in range(3, 8) if try_seed(seed) == {"failures": 1})
    assert f"Replay it with: python -m tests.simulation {seed}" in capsys.readouterr().err


def test_a_rule_that_refuses_after_a_write_is_noticed(monkeypatch, capsys):
    def refuse_late(state, receipts):
        state.output.add_block(b"written")
        raise QueueFull("too late")

    monkeypatch.setattr("headrace.core.rules.settling.plan_ack", refuse_late)
    assert any(try_seed(seed) == {"failures": 1} for seed in range(3, 8))
    assert "a refused rule changed the state" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("call", SYNC_CALLS)
def test_without_any_one_sync_some_seed_fails(call):
    def run_seeds():
        for seed in range(3000):
            print(seed)
            World(seed, skipped_sync=SYNC_CALLS[call]).run()

    with pytest.raises((Violation, HeadraceError)):
        run_seeds()


def test_the_real_disk_passes_each_sync_on(tmp_path, monkeypatch):
    """This layer is the one that the simulator replaces."""
    synced = []
    for name in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, name, lambda number: synced.append(os.fstat(number).st_ino))
    disk = Disk(tmp_path / "new" / "data")
    disk.make_folder()
    assert synced[:2] == [each.stat().st_ino for each in (tmp_path / "new", tmp_path)]
    disk.open("file", create=True).sync()
    disk.sync_folder()
    assert synced[-2:] == [each.stat().st_ino for each in (disk.path / "file", disk.path)]


@pytest.mark.slow
def test_an_audit_reads_a_queue_that_takes_several_pages():
    assert not try_seed(54564)["failures"]
