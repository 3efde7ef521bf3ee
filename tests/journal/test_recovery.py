"""Starting from a folder that was cut short, damaged, or is in use."""

import os
import re
import zlib
from functools import partial

import pytest

from headrace.errors import Damaged
from headrace.journal import file_header
from headrace.journal.store import StoreError
from headrace.wire.feature_levels import NEWEST_STORED_VERSION
from tests.embedded import receipts
from tests.journal.disks import damage, flip_bit, segments
from tests.support import bodies


def end_of_journal(hr):
    """As an offset in the first segment."""
    return file_header.SIZE + hr.broker.engine.frame_builder.replay_point.address


def fill_segments(hr, count):
    for number in range(count):
        hr.publish("q", [b"<%d>" % number + bytes(5000)])


@pytest.fixture
def embed(embed):
    """So that no frame or snapshot is written but those that a test asks for."""
    return partial(embed, tick_seconds=3600)


@pytest.mark.slow
@pytest.mark.parametrize("padding", [b"", b"\0"], ids=["cut", "zeroed"])
def test_a_tail_torn_at_any_byte_is_cut_and_kept_aside(hr, padding):
    hr.publish("q", [b"confirmed"])
    start = end_of_journal(hr)
    hr.publish("q", [b"torn"])
    hr.crash()
    [path] = segments(hr.folder)
    whole = path.read_bytes().rstrip(b"\0")
    aside = path.with_name(f"{path.name}.torn-{start}")
    for cut in range(start + 1, len(whole)):
        path.write_bytes(whole[:cut] + padding * 1000)
        hr.start().publish("q", [b"later"])
        assert bodies(hr.restart().browse("q")) == [b"confirmed", b"later"]
        hr.crash()
        assert aside.read_bytes() == whole[start:cut].rstrip(b"\0")
        aside.unlink()


def test_a_second_tear_in_one_place_does_not_overwrite_the_first(hr):
    hr.publish("q", [b"confirmed"])
    for text in (b"the first to be torn", b"the second"):
        hr.publish("q", [b"!" + text])
        hr.crash()
        damage(hr.folder, b"!" + text)
        hr.start()
    kept = [each.read_bytes() for each in sorted(hr.folder.glob("*.torn-*"))]
    assert [(b"first" in each, b"second" in each) for each in kept] == [(1, 0), (0, 1)]


def test_the_copies_that_failed_starts_of_an_earlier_release_left_are_tidied_away(hr):
    hr.publish("q", [b"confirmed"])
    end = end_of_journal(hr)
    hr.crash()
    [path] = segments(hr.folder)
    path.write_bytes(path.read_bytes()[:end] + b"a torn tail")
    name = f"{path.name}.torn-{end}"
    for count in range(256 - len(name)):
        (hr.folder / (name + "+" * count)).write_bytes([b"", b"a torn"][count == 5])
    (hr.folder / (name + "+")).write_bytes(b"another")
    assert bodies(hr.start().browse("q")) == [b"confirmed"]
    kept = sorted(each.read_bytes() for each in hr.folder.glob("*torn*"))
    assert kept == [b"a torn tail", b"another"]


def test_a_body_that_holds_frames_does_not_pass_for_them(hr):
    for _ in range(3):
        hr.publish("q", [b"x"])
    hr.publish("q", [b"mark" + segments(hr.folder)[0].read_bytes().rstrip(b"\0")])
    hr.crash()
    damage(hr.folder, b"mark")
    assert bodies(hr.start().browse("q")) == [b"x"] * 3


def test_a_bit_flipped_anywhere_in_a_confirmed_frame_stops_the_start(hr):
    hr.publish("q", [b"first"])
    start = end_of_journal(hr)
    hr.publish("q", [b"last"])
    stop = end_of_journal(hr)
    hr.stop()
    [path] = segments(hr.folder)
    for offset in range(start, stop):
        flip_bit(path, offset)
        with pytest.raises(Damaged, match=f"{re.escape(str(path))} .* at offset {start},"):
            hr.start()
        flip_bit(path, offset)
    assert bodies(hr.start().browse("q")) == [b"first", b"last"]


def test_damage_at_the_end_of_an_older_segment_is_no_torn_tail(hr):
    fill_segments(hr, 2)
    hr.crash()
    path = damage(hr.folder, b"<0>")
    with pytest.raises(Damaged, match=f"{path.name} is damaged"):
        hr.start()


@pytest.mark.parametrize("from_snapshot", [False, True])
@pytest.mark.parametrize("index", [0, 1])
def test_a_missing_segment_is_named(hr, index, from_snapshot):
    fill_segments(hr, 3)
    if from_snapshot:
        hr.call("compact")
    hr.stop()
    path = segments(hr.folder)[index]
    path.unlink()
    with pytest.raises(Damaged, match=f"{path.name} is missing"):
        hr.start()


def test_the_loss_of_the_newest_segment_is_no_clean_end(hr):
    fill_segments(hr, 2)
    hr.crash()
    path = segments(hr.folder)[-1]
    path.unlink()
    with pytest.raises(Damaged, match=f"{path.name} is missing"):
        hr.start()


def test_a_segment_that_a_crash_left_unsealed_is_sealed_by_the_recovery(hr):
    fill_segments(hr, 2)
    hr.crash()
    old, new = segments(hr.folder)
    os.truncate(old, old.read_bytes().rindex(b"\xf3HRS"))
    os.truncate(new, file_header.SIZE)
    hr.start().publish("q", [b"in the new segment"])
    hr.crash()
    new.unlink()
    with pytest.raises(Damaged, match=f"{new.name} is missing"):
        hr.start()


def test_a_bit_flipped_anywhere_in_the_snapshot_stops_the_start(hr):
    hr.publish("q", [b"x"])
    hr.call("compact")
    hr.stop()
    path = hr.folder / "snapshot"
    for offset in range(0, path.stat().st_size, 3):
        flip_bit(path, offset)
        with pytest.raises(Damaged, match=r"snapshot .*is damaged at offset"):
            hr.start()
        flip_bit(path, offset)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(Damaged, match="snapshot is damaged at offset"):
        hr.start()


@pytest.mark.parametrize("pattern", ["snapshot", "*.journal"])
def test_a_newer_format_is_refused_and_left_alone(hr, pattern):
    hr.publish("q", [b"x"])
    hr.call("compact")
    hr.stop()
    path = max(hr.folder.glob(pattern))
    version = NEWEST_STORED_VERSION + 1
    fields = path.read_bytes()[:8] + bytes([version]) + path.read_bytes()[9:36]
    newer = fields + zlib.crc32(fields).to_bytes(4, "little") + path.read_bytes()[40:]
    path.write_bytes(newer)
    with pytest.raises(StoreError, match=f"has format version {version}.*run the newer release"):
        hr.start()
    assert path.read_bytes() == newer


@pytest.mark.parametrize("pattern", ["snapshot", "*.journal"])
def test_a_header_damaged_in_its_version_and_elsewhere_is_not_taken_for_a_newer_one(hr, pattern):
    hr.publish("q", [b"x"])
    hr.call("compact")
    hr.stop()
    for offset in (9, 30):
        flip_bit(max(hr.folder.glob(pattern)), offset)
    with pytest.raises(Damaged, match="its header fails its checksum"):
        hr.start()


def test_a_body_damaged_while_serving_is_dead_lettered_and_never_delivered(hr):
    hr.publish("q", [b"rotten"])
    hr.publish("q", [b"sound"])
    path = damage(hr.folder, b"rotten")
    with pytest.raises(Damaged, match=f"{path.name} at offset"):
        hr.browse("q")
    assert bodies(hr.receive("q")) == [b"sound"]
    assert hr.counts("q") == {"leased": 1, "dead": 1}


def test_a_damaged_dead_letter_does_not_hold_up_those_behind_it(hr):
    hr.publish("q.dlq", [b"rotten"])
    hr.publish("q.dlq", [b"sound"])
    damage(hr.folder, b"rotten")
    assert hr.receive("q.dlq", 1) == []
    hr.pass_time(30_000)
    sound = hr.receive("q.dlq", 1)
    assert bodies(sound) == [b"sound"]
    hr.call("ack", receipts(sound))
    assert hr.counts("q.dlq") == {"delayed": 1}


def test_a_second_broker_is_kept_out_until_the_first_stops(embed):
    first = embed()
    first.publish("q", [b"x"])
    with pytest.raises(StoreError, match=rf"locked by another broker \(process {os.getpid()}\)"):
        embed()
    first.stop()
    assert embed().counts("q") == {"ready": 1}
