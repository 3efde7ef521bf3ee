"""Disk use follows live data, and a full disk can be drained."""

import asyncio
import os
from unittest.mock import Mock

import pytest

from headrace.core.entities import Now
from headrace.errors import DiskFull, HeadraceError
from headrace.journal.file_store import FileStore
from headrace.protocols.compat.fsmq.pool_import import Ledger, import_pool
from headrace.wire.options import PublishOptions
from tests.embedded import Peer, Subscriber, receipts
from tests.journal.disks import Hardware, damage, segments
from tests.support import bodies, eventually

SEGMENT = 4096


@pytest.fixture
def hardware():
    return Hardware()


@pytest.fixture
def hr(embed, hardware):
    """Without background work, which the tests do themselves."""
    return embed(disk=hardware.mount, segment_bytes=SEGMENT, tick_seconds=3600)


def churn(hr, count):
    for _ in range(count):
        hr.publish("busy", [bytes(SEGMENT)])
        hr.call("ack", receipts(hr.receive("busy")))


def measure(hr):
    hr.do(hr.broker.engine.store.check_room)


@pytest.mark.slow
@pytest.mark.parametrize("on_demand", [True, False])
def test_parked_messages_do_not_pin_the_disk(hr, on_demand):
    hr.publish("q", [b"delayed"], [PublishOptions(delay_ms=10**9)])
    churn(hr, 30)
    hr.publish("q", [b"dead"])
    hr.call("reject", receipts(hr.receive("q")), "unwanted")
    churn(hr, 30)
    hr.publish("q", [b"leased"])
    held = receipts(hr.receive("q"))
    churn(hr, 40)
    if on_demand:
        sizes = hr.call("compact")
        assert sizes.after_bytes < SEGMENT < 100 * SEGMENT < sizes.before_bytes
    else:
        hr.options["tick_seconds"] = 0.01
        hr.restart()
    eventually(lambda: hr.rest() or len(segments(hr.folder)) <= 3)
    hr.restart()
    assert bodies(hr.browse("q", "delayed") + hr.browse("q", "leased")) == [b"delayed", b"leased"]
    [dead] = hr.browse("q.dlq")
    assert (dead.body, dead.headers["headrace-reason"]) == (b"dead", "unwanted")
    assert hr.call("ack", held) == []


def test_what_dies_during_a_compaction_is_freed_when_the_broker_falls_idle(hr, monkeypatch):
    hr.publish("q", [b"parked"])
    churn(hr, 5)
    store = hr.broker.engine.store
    write_snapshot = store.write_snapshot

    async def write_amid_traffic(*arguments):
        for _ in range(50):
            hr.session.publish("busy", [bytes(SEGMENT)])
            hr.session.purge("busy")
            await hr.broker.engine.committer.synced()
        return await write_snapshot(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(store, "write_snapshot", write_amid_traffic)
        hr.do(hr.broker.compactor.run_once)
    for _ in range(3):
        hr.do(hr.broker.compactor.run_once)
    assert len(segments(hr.folder)) <= 4


@pytest.mark.slow
def test_disk_use_levels_off_under_endless_nacks(hr):
    hr.configure("q", max_attempts=0, backoff=0)
    hr.publish("q", [b""] * 1000)
    for _ in range(500):
        hr.call("nack", receipts(hr.receive("q")), "again", None, False)
        hr.do(hr.broker.compactor.run_once)
        assert hr.broker.compactor.disk_bytes() < 5 * SEGMENT
    assert {each.attempt for each in hr.restart().browse("q")} == {501}


def test_compaction_does_not_launder_a_damaged_body(hr):
    hr.publish("q", [b"rotten"])
    churn(hr, 3)
    damage(hr.folder, b"rotten")
    hr.call("compact")
    assert (hr.restart().receive("q"), hr.counts("q")) == ([], {"dead": 1})


def test_a_note_that_is_not_yet_synced_is_not_taken_for_damage(hr, monkeypatch):
    hr.publish("q", [b"survivor"])
    held = receipts(hr.receive("q"))
    hr.publish("q.dlq", [b"older"])
    churn(hr, 3)
    compactor, errors = hr.broker.compactor, Mock()
    evacuate = compactor._evacuate

    async def evacuate_after_a_reject(sparse):
        hr.session.reject(held, "unwanted")
        await evacuate(sparse)

    monkeypatch.setattr(compactor, "_evacuate", evacuate_after_a_reject)
    monkeypatch.setattr("headrace.broker.compactor.log.error", errors)
    assert hr.call("compact").after_bytes < SEGMENT
    assert (errors.call_args, bodies(hr.browse("q.dlq"))) == (None, [b"older", b"survivor"])


def test_a_snapshot_that_fails_drops_nothing_and_serving_goes_on(hr, hardware):
    hr.publish("q", [b"kept"])
    churn(hr, 1)
    before = segments(hr.folder)
    hardware.fail_next_sync(of="snapshot")
    with pytest.raises(HeadraceError, match="could not write a snapshot: Input/output error"):
        hr.call("compact")
    assert set(before) <= set(segments(hr.folder))
    assert list(hr.folder.glob("snapshot*")) == []
    hr.publish("q", [b"later"])
    assert bodies(hr.restart().browse("q")) == [b"kept", b"later"]


@pytest.mark.parametrize("free_bytes", [2**19, 0], ids=["nearly", "wholly"])
def test_a_full_disk_refuses_publishes_yet_drains_and_then_recovers(hr, hardware, free_bytes):
    hr.publish("q", [bytes(SEGMENT)] * 20)
    hardware.leave_free(free_bytes)
    measure(hr)
    for _ in range(2):
        with pytest.raises(DiskFull, match="consume or purge messages, or free some space"):
            hr.publish("q", [b"x"])
        assert hr.call("ack", receipts(hr.receive("q", 10))) == []
        hr.restart()
    assert (hr.counts("q"), hr.stats("q").acked) == ({}, 20)
    hardware.leave_free(2**30)
    measure(hr)
    hr.publish("q", [b"x"])
    assert (hr.folder / "reserve").exists()


@pytest.mark.parametrize(
    ("min_free_bytes", "cause"),
    [(2**20, "less than its min_free_disk of 1 MiB is free"), (0, "no room beyond the reserve")],
)
def test_a_refusal_names_the_limit_and_says_when_space_returns(
    embed, hardware, tmp_path, min_free_bytes, cause
):
    hr = embed(make_store=lambda: FileStore(hardware.mount(tmp_path), SEGMENT, min_free_bytes))
    hardware.leave_free(0)
    measure(hr)
    with pytest.raises(DiskFull, match=f"{cause}.* same journal segment have gone"):
        hr.publish("q", [b"x"])


def test_a_restart_does_not_ask_for_the_reserve_twice(hr, hardware):
    hardware.leave_free(4 * 2**20)
    hr.restart().publish("q", [b"x"])
    assert hr.counts("q") == {"ready": 1}


def fill(hr, hardware):
    """Wholly, with no reserve and no zeros written ahead."""
    hr.restart()
    (hr.folder / "reserve").unlink()
    hardware.leave_free(0)


def await_waiting(hr):
    eventually(lambda: hr.wait(asyncio.sleep(0.01)) or hr.broker.engine.store.shortage)


def test_time_spent_waiting_for_room_costs_no_attempt(hr, hardware):
    hr.configure("q", max_attempts=1)
    fill(hr, hardware)
    subscriber, peer = Subscriber(hr, "q", 1, lease_ms=1000), Peer(hr)
    peer.send("PUBLISH q x")
    await_waiting(hr)
    assert (peer.received, subscriber.held) == (b"", [])
    hr.now = Now(hr.now.wall_ms + 60_000, hr.now.monotonic_ms + 60_000)
    hardware.leave_free(2**30)
    hr.rest()
    assert (peer.received, hr.counts("q")) == (b"+OK\r\n", {"leased": 1})
    hr.pass_time(1000)
    assert hr.counts("q") == {"dead": 1}


def test_half_a_frame_that_filled_the_disk_does_not_keep_it_from_being_drained(hr, hardware):
    hr.publish("q", [b"confirmed"])
    hr.crash()
    [path] = segments(hr.folder)
    before = path.read_bytes().rstrip(b"\0")
    hr.start().publish("q", [b"x" * 3000])
    hr.crash()
    path.write_bytes(path.read_bytes()[: len(before) + 2000])
    (hr.folder / "reserve").unlink()
    hardware.leave_free(0)
    assert bodies(held := hr.start().receive("q")) == [b"confirmed"]
    assert hr.call("ack", receipts(held)) == []


def test_compact_frees_a_full_disk_whose_every_segment_has_a_survivor(hr, hardware, monkeypatch):
    """There is room to copy only some of the survivors at a time."""
    monkeypatch.setattr("headrace.journal.disk_reserve._RESERVE_BYTES", 2**15)
    (hr.folder / "reserve").unlink()
    hr.restart()
    for _ in range(50):
        hr.publish("kept", [bytes(1000)])
        hr.publish("drained", [bytes(SEGMENT)])
    measure(hr)
    hardware.leave_free(0)
    measure(hr)
    hr.call("purge", "drained")
    assert hr.call("compact").after_bytes < 70_000
    assert bodies(hr.restart().browse("kept")) == [bytes(1000)] * 50


def test_a_snapshot_that_does_not_fit_leaves_room_for_acks(hr, hardware, monkeypatch):
    monkeypatch.setattr("headrace.journal.disk_reserve._RESERVE_BYTES", 2**15)
    monkeypatch.setattr("headrace.journal.snapshot_file.CHUNK_BYTES", 4096)
    hr.publish("q", [b""] * 10_000)
    (hr.folder / "reserve").unlink()
    hr.restart()
    hardware.leave_free(0)
    with pytest.raises(HeadraceError, match="could not write a snapshot: No space left"):
        hr.call("compact")
    assert list(hr.folder.glob("snapshot*")) == []
    hardware.leave_free(0)  # Another writer takes what the snapshot had.
    assert hr.call("ack", receipts(hr.receive("q", 10_000))) == []
    assert hr.call("compact").after_bytes < SEGMENT


def test_compact_works_on_the_last_of_the_reserve(hr, hardware):
    hr.publish("q", [bytes(SEGMENT)] * 20)
    hr.call("purge", "q")
    hr.publish("kept", [b""] * 10_000)
    os.truncate(hr.folder / "reserve", 2**18)
    hardware.leave_free(0)
    sizes = hr.call("compact")
    assert sizes.before_bytes - sizes.after_bytes > 19 * SEGMENT


def test_compaction_does_not_spend_the_reserve_on_copies_of_long_reasons(
    embed, hardware, monkeypatch
):
    monkeypatch.setattr("headrace.journal.disk_reserve._RESERVE_BYTES", 2**20)
    monkeypatch.setattr("headrace.broker.block_copying.MAX_RUNS", 10)
    hr = embed(disk=hardware.mount, segment_bytes=2**22, tick_seconds=3600)
    hr.publish("q", [b"x"] * 400)
    for message in hr.receive("q"):
        hr.session.reject(receipts([message]), "a reason " * 400)
    hr.rest()
    hardware.leave_free(0)
    measure(hr)
    hr.call("compact")
    assert (hr.folder / "reserve").stat().st_size > 0.9 * 2**20


def test_jobs_that_a_full_ledger_could_not_record_are_imported_once(hr, tmp_path):
    (pool := tmp_path / "pool" / "q").mkdir(parents=True)
    for number in range(300):
        (pool / f"job-{number}").write_text(str(number))
    (ledger := Ledger(hr.folder)).open(create=True)
    ledger._open.execute("PRAGMA max_page_count = 1")  # SQLite says that the disk is full.
    with pytest.raises(DiskFull):
        hr.do(import_pool, pool.parent, hr.session, ledger, hr.folder)
    ledger._open.execute("PRAGMA max_page_count = 1000")
    hr.do(import_pool, pool.parent, hr.session, ledger, hr.folder)
    assert sorted(map(int, bodies(hr.restart().browse("q")))) == list(range(300))
