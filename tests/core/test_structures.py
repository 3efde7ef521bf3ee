"""The packed structures, each against the plain one that it stands for."""

from hypothesis import given
from hypothesis import strategies as st

from headrace.core.index import ranges
from headrace.core.index.keyed_heap import NEVER, KeyedHeap
from headrace.core.index.ranges import RangeMap
from headrace.wire import ids, units
from headrace.wire.block import Block

SPANS = st.builds(lambda at, length: (at, at + length), st.integers(0, 30), st.integers(1, 10))
TEXT = st.text(max_size=3)
MESSAGES = st.lists(
    st.tuples(
        st.binary(max_size=8),
        st.none() | st.text(min_size=1, max_size=3),
        st.dictionaries(TEXT, TEXT, max_size=2),
    ),
    min_size=1,
    max_size=6,
)


def positions(spans):
    return [position for start, stop in spans for position in range(start, stop)]


def block_of(messages):
    return Block.decode(Block.build(*zip(*messages, strict=True)).encode())


def messages_of(block):
    return [(body, block.key(n), block.headers(n)) for n, body in enumerate(block.bodies())]


@given(st.lists(st.tuples(SPANS, st.none() | st.integers())), SPANS)
def test_a_range_map_behaves_like_a_dict(changes, probe):
    packed, plain = RangeMap(), {}
    for span, value in changes:
        packed.remove(*span) if value is None else packed.put(*span, value)
        plain |= dict.fromkeys(range(*span), value)
    plain = {position: value for position, value in plain.items() if value is not None}
    spelled = [(at, value) for start, stop, value in packed.spans for at in range(start, stop)]
    assert spelled == sorted(plain.items())
    inside, outside = packed.split(*probe)
    assert positions(inside) == [each for each in range(*probe) if each in plain]
    assert positions(outside) == [each for each in range(*probe) if each not in plain]


@given(st.sets(st.integers(0, 40)).map(sorted), st.integers(0, 20), st.integers(0, 20))
def test_a_window_on_ranges_is_a_slice(plain, skip, count):
    assert positions(ranges.window(ranges.coalesce(plain), skip, count)) == plain[skip:][:count]


@given(st.lists(st.tuples(st.integers(0, 2), SPANS)))
def test_merged_receipts_cover_each_position_once(given_receipts):
    merged = ids.merge_receipts([ids.Receipt(lease, *span) for lease, span in given_receipts])
    wanted = {(lease, at) for lease, span in given_receipts for at in range(*span)}
    assert [(lease, at) for lease, *span in merged for at in range(*span)] == sorted(wanted)
    assert [ids.parse_receipt(ids.format_receipt(*each)) for each in merged] == merged


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([1, 2, 3, NEVER]))))
def test_a_keyed_heap_pops_by_rank_and_then_by_age(changes):
    heap, plain = KeyedHeap(), {}
    for key, rank in changes:
        heap.set(key, rank)
        plain.pop(key, None)
        plain |= {} if rank == NEVER else {key: rank}
    assert [heap.pop() for _ in range(len(heap))] == sorted(plain, key=plain.get)


@given(st.lists(MESSAGES, min_size=1, max_size=3), st.integers(0, 18), st.integers(0, 18))
def test_joining_and_cutting_blocks_is_joining_and_slicing_lists(lists, start, length):
    whole = [message for each in lists for message in each]
    start, stop = min(start, len(whole)), min(start + length, len(whole))
    piece = Block.join([block_of(each) for each in lists]).cut(start, stop)
    assert messages_of(Block.decode(piece.encode())) == whole[start:stop]


@given(MESSAGES, st.dictionaries(TEXT, TEXT, max_size=2))
def test_added_headers_win_and_change_nothing_else(messages, added):
    expected = [(body, key, headers | added) for body, key, headers in messages]
    assert messages_of(block_of(messages).with_headers(added)) == expected


@given(st.integers(0, units.MAX_DURATION_MS))
def test_a_duration_reads_back_as_it_was_written(milliseconds):
    assert units.parse_duration(units.format_duration(milliseconds)) == milliseconds
