"""What every store must do, tried on local files and on PostgreSQL."""

import asyncio
import random

import pytest

from headrace.errors import Damaged
from headrace.journal.disk import Disk
from headrace.journal.file_store import FileStore
from headrace.journal.frame_builder import BLOCK_HEADER, FrameBuilder, records_of
from headrace.journal.store import ReplayPoint
from headrace.wire.options import PublishOptions
from tests.embedded import receipts
from tests.support import bodies

EXTENT = 4096


@pytest.fixture(params=["files", pytest.param("postgres", marks=pytest.mark.slow)])
def make_store(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("shelf").store
    return lambda: FileStore(Disk(tmp_path / "data"), EXTENT, min_free_bytes=2**20)


class Journal:
    def __init__(self, make_store):
        self._make_store = make_store
        self.store = None
        self.blocks = {}

    async def reopen(self):
        """Returns the snapshot's parts, and the records after it."""
        if self.store:
            self.store.close()
        self.store, self.frame_builder, records = self._make_store(), FrameBuilder(), []
        replay_point = await self.store.open()
        parts = [bytes(part) async for part in self.store.read_snapshot()]
        async for frame in self.store.replay(replay_point):
            records += map(bytes, records_of(frame))
            self.frame_builder.begin(frame.end, frame.sequence + 1)
        return parts, records

    async def append(self, record, *blocks):
        self.blocks |= {self.frame_builder.add_block(block): block for block in blocks}
        self.frame_builder.add_record(record)
        await self.store.append(self.frame_builder.seal())

    async def check_blocks(self):
        for address, block in self.blocks.items():
            assert await self.store.read(address + BLOCK_HEADER.size, len(block)) == block

    async def snapshot(self, parts, needed):
        async def one_by_one():
            for part in parts:
                yield part

        replay_point = self.frame_builder.replay_point
        await self.append(b"at the replay point")
        await self.store.write_snapshot(replay_point, one_by_one(), needed)


@pytest.fixture
def on_journal(make_store):
    def run(scenario):
        async def main():
            journal = Journal(make_store)
            assert await journal.reopen() == ([], [])
            try:
                await scenario(journal)
            finally:
                journal.store.close()

        asyncio.run(main())

    return run


def test_records_replay_in_order_and_blocks_read_back_across_extents_and_reopenings(on_journal):
    chance, written = random.Random(1), []

    @on_journal
    async def _(journal):
        for _ in range(3):
            for _ in range(15):
                sizes = chance.choices([0, 1, 300, 9000, 400_000], k=chance.randrange(3))
                written.append(chance.randbytes(chance.choice([1, 50, 20_000])))
                await journal.append(written[-1], *map(chance.randbytes, sizes))
                await journal.check_blocks()
            extents = journal.store.extents()
            assert await journal.reopen() == ([], written)
            assert journal.store.extents() == extents
        assert len(extents) > 10
        await journal.check_blocks()


def test_a_snapshot_replaces_the_last_and_outlives_the_extents_before_it(on_journal):
    parts = [b"", b"small", random.Random(1).randbytes(3 * 2**20), b"last"]

    @on_journal
    async def _(journal):
        await journal.append(b"dropped", bytes(EXTENT))
        journal.blocks.clear()
        await journal.append(b"pinned", b"kept" * EXTENT)
        dropped, pinned = journal.store.extents()
        await journal.snapshot([b"old"], [dropped, pinned])
        await journal.snapshot(parts, [pinned])
        await journal.store.drop([dropped])
        await journal.append(b"later")
        assert await journal.reopen() == (parts, [b"at the replay point", b"later"])
        assert journal.store.extents()[0] == pinned
        assert journal.store.snapshot_bytes > 3 * 2**20
        await journal.check_blocks()


@pytest.mark.parametrize("has_snapshot", [False, True])
def test_a_missing_extent_is_damage(on_journal, has_snapshot):
    @on_journal
    async def _(journal):
        for _ in range(3):
            await journal.append(b"record", bytes(EXTENT))
        middle = journal.store.extents()[1]
        if has_snapshot:
            await journal.snapshot([b"part"], [middle])
        await journal.store.drop([middle])
        with pytest.raises(Damaged, match="missing"):
            await journal.reopen()


def test_an_extent_begins_on_request_but_is_never_left_empty(on_journal):
    @on_journal
    async def _(journal):
        assert journal.frame_builder.replay_point == ReplayPoint()
        for _ in range(2):
            journal.store.begin_extent()
            await journal.append(b"record")
        first, second = journal.store.extents()
        assert 0 == first.start < first.stop == second.start < second.stop


def test_compaction_keeps_parked_messages_and_frees_the_rest(embed, make_store):
    hr = embed(make_store=make_store, tick_seconds=3600)
    hr.publish(
        "q",
        [b"delayed", b"dead", b"held"],
        [PublishOptions(delay_ms=10**9), *[PublishOptions()] * 2],
    )
    dead, held = hr.receive("q")
    hr.call("reject", receipts([dead]), "unwanted")
    for _ in range(20):
        hr.publish("busy", [bytes(EXTENT)])
        hr.call("ack", receipts(hr.receive("busy")))
    sizes = hr.call("compact")
    assert sizes.after_bytes < EXTENT < 20 * EXTENT < sizes.before_bytes
    hr.restart()
    assert bodies(hr.browse("q", "delayed") + hr.browse("q.dlq")) == [b"delayed", b"dead"]
    assert hr.call("ack", receipts([held])) == []
