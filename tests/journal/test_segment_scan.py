"""A scan of a segment finds the same frames, whatever the size of its window."""

from types import SimpleNamespace

import pytest

from headrace.journal import segment
from headrace.journal.segment import SegmentScan
from headrace.journal.store import Frame

SALT = 7


@pytest.mark.parametrize("rest", [b"", bytes(300), b"\xf3HRF and a torn frame"])
def test_every_size_of_window_finds_the_same_frames_and_the_same_rest(rest):
    frames, address = [], 0
    for sequence, size in enumerate([0, 5, 200, 1, 40], 1):
        frames.append(Frame.of(address, sequence, bytes([sequence]) * size, 0))
        address = frames[-1].end
    encoded = [segment.encode_frame(frame, SALT) for frame in frames]
    data = b"".join([segment.encode_header(0, 1, SALT), *encoded, rest])
    file = SimpleNamespace(read=lambda offset, length: data[offset : offset + length])

    for window_bytes in range(len(data) + 2):
        scan = SegmentScan(file, "a segment", 0, 0, 1, window_bytes)
        found = [frame for _ in frames for frame in scan.next_frames()] + scan.next_frames()
        assert found == frames
        assert (scan.last_frame, scan.rest, scan.address) == (encoded[-1], rest, address)
