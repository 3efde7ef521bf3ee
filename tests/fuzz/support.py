"""Mutations of valid input, which reach further into a parser than noise does."""

import os

from hypothesis import settings
from hypothesis import strategies as st

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "300")))

_TELLING = [b"\0", b"\xff" * 4, b"\r\n", b'"', b"\\", b"*", b"$", b"-1", b"9" * 20, b"\xf3HRF"]


@st.composite
def mutated(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(data)))
        piece = draw(
            st.sampled_from(_TELLING) | st.binary(max_size=6) | st.just(data[-start:][:60])
        )
        length = draw(st.sampled_from([len(piece), len(piece), 0, 1, 50]))
        data[start : start + length] = piece
    return bytes(data)


@st.composite
def pieces(draw, data):
    cuts = sorted(draw(st.lists(st.integers(0, len(data)), max_size=8)))
    return [
        data[start:stop]
        for start, stop in zip([0, *cuts], [*cuts, None], strict=True)
        if data[start:stop]
    ]
