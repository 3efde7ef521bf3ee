"""Frames and snapshots read back as they were written, or not at all."""

import asyncio
from contextlib import closing, suppress
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from headrace.core import snapshot
from headrace.errors import Damaged
from headrace.journal import damage_scan, segment, snapshot_file
from headrace.journal.file_store import FileStore
from headrace.journal.folder_view import ReadOnlyFolder
from headrace.journal.frame_builder import FrameBuilder, records_of
from headrace.journal.store import Extent, Frame, ReplayPoint
from tests.fuzz.support import fuzz, mutated
from tests.simulation.drive import Drive
from tests.simulation.loop import Loop

PIECES = st.lists(st.binary(min_size=1, max_size=30) | st.just(b"\xf3HRF\xf3HRS"), max_size=3)
GROUPS = st.lists(st.tuples(PIECES, PIECES), min_size=1, max_size=5)
SALTS = st.integers(0, 2**32 - 1)
NUMBERS = st.integers(0, 2**62)


def journal(groups, salt):
    frame_builder, data = FrameBuilder(), segment.encode_header(0, 1, salt)
    for blocks, records in groups:
        for block in blocks:
            frame_builder.add_block(block)
        for record in records:
            frame_builder.add_record(record)
        data += segment.encode_frame(frame_builder.seal(), salt)
    return data


def read(reader, data):
    with asyncio.Runner(loop_factory=Loop) as runner:
        return runner.run(reader(Drive(Random(0)).holding({segment.name(0): data}).mount()))


async def recover(disk):
    with closing(FileStore(disk)) as store:
        return [
            list(map(bytes, records_of(each))) async for each in store.replay(await store.open())
        ]


async def scavenge(disk):
    await (folder := ReadOnlyFolder(disk)).take()
    found = [each async for each in damage_scan.scan(folder) if isinstance(each, Frame)]
    return {each.sequence: list(map(bytes, records_of(each))) for each in found}


@fuzz
@given(GROUPS, SALTS, st.binary(max_size=50))
def test_frames_read_back_whatever_trails_them(groups, salt, trailing):
    data, written = journal(groups, salt) + trailing, [records for _, records in groups]
    assert read(recover, data) == list(read(scavenge, data).values()) == written


@fuzz
@given(GROUPS, SALTS, st.data())
def test_a_mutated_journal_gives_its_own_records_or_an_error(groups, salt, data):
    written = [records for _, records in groups]
    changed = data.draw(mutated(journal(groups, salt)))
    changed = changed[:8] + b"\1\0\0\0" + changed[12:]  # Another version has its own error.
    with suppress(Damaged):
        recovered = read(recover, changed)
        assert recovered == written[: len(recovered)]
    for sequence, records in read(scavenge, changed).items():
        assert records == written[sequence - 1]


@fuzz
@given(GROUPS, SALTS)
def test_frames_outlast_the_header_of_their_segment(groups, salt):
    found = read(scavenge, bytes(40) + journal(groups, salt)[40:])
    assert list(found.values()) == [records for _, records in groups]


@st.composite
def snapshots(draw):
    replay_point = draw(st.builds(ReplayPoint, NUMBERS, NUMBERS, NUMBERS))
    chunks = draw(st.lists(st.lists(st.binary(max_size=30), min_size=1, max_size=4), max_size=3))
    needed = sorted(draw(st.lists(st.builds(Extent, NUMBERS, NUMBERS), max_size=3)))
    pieces = [snapshot_file.encode_header(replay_point), *map(snapshot_file.encode_chunk, chunks)]
    return b"".join(pieces) + snapshot_file.encode_closing(needed), (replay_point, chunks, needed)


def read_snapshot(data):
    file, needed = Drive(Random(0)).holding({"file": data}).mount().open("file"), []
    replay_point = snapshot_file.read_replay_point(file, "file")
    return replay_point, list(snapshot_file.read_chunks(file, "file", needed)), needed


@fuzz
@given(snapshots(), st.data())
def test_a_snapshot_reads_back_whole_or_not_at_all(written, data):
    encoded, content = written
    assert read_snapshot(encoded) == content
    changed = data.draw(mutated(encoded))
    with suppress(Damaged):
        assert read_snapshot(changed[:8] + b"\1\0\0\0" + changed[12:]) == content


@fuzz
@given(mutated(b"\x99\x02\xcd\x01\x00\xa6orders\xc2\x80" * 2))
def test_a_guess_at_names_gives_only_valid_ones(data):
    assert all(
        name.isprintable() or not name.isascii() for name in snapshot.guess_names(data).values()
    )
