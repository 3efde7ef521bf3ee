"""What is done for a whole batch at once gives what doing it one by one would."""

import hiredis
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import InvalidArgument
from headrace.client.resp_codec import pack_plainly
from headrace.wire.ids import IdRun, format_id, format_ids

RUNS = st.builds(IdRun, st.integers(0, 2**47), st.integers(0, 2**48 - 1), st.integers(0, 600))


@given(st.lists(RUNS, max_size=3))
def test_ids(runs):
    singly = [format_id(serial + n, writer) for serial, writer, count in runs for n in range(count)]
    assert format_ids(runs) == singly


@given(st.lists(st.binary() | st.text() | st.integers(), min_size=1))
def test_commands(words):
    assert pack_plainly(words) == hiredis.pack_command(tuple(words))


@pytest.mark.parametrize(
    "sizes", [[3000] * 200, [0, 1, 700_000] * 12 + [5]], ids=["even", "uneven"]
)
def test_a_batch_that_takes_several_writes_arrives_whole(client, queue, sizes):
    sent = [bytes([number]) * size for number, size in enumerate(sizes)]
    client.publish_many(queue, sent)
    received = []
    while messages := client.receive(queue, 1000):
        received += [each.body for each in messages]
    assert received == sent


def test_a_word_of_no_known_type_is_refused_in_a_long_command_too(client):
    for count in (1, 100):
        with pytest.raises(InvalidArgument, match="cannot send an argument"):
            client.publish_many(None, [b"x"] * count)


def test_receipts_of_any_mix_of_deliveries(client, queue):
    for priority in (0, 5, 0):  # So that positions jump inside one delivery.
        for _ in range(3):
            client.publish(queue, "x", priority=priority)
    first, second = client.receive(queue, 6), client.receive(queue, 3)
    client.ack([*first[1:5], second[2], second[0], first[2], second[1].receipt])
    left = client.browse(queue, "leased").messages
    assert [each.id for each in left] == [first[0].id, first[5].id]
