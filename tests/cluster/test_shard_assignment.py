from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from headrace.cluster.shard_assignment import assign_shards
from headrace.wire.sharding import shard_of

NAMES = st.sampled_from("abcdefg")
OWNERS = st.lists(st.none() | NAMES, min_size=1, max_size=40)


@given(OWNERS, st.sets(NAMES, min_size=1))
def test_shares_are_even_and_no_broker_both_gives_and_takes(owners, brokers):
    assigned = assign_shards(owners, brokers)
    shares = [Counter(assigned)[each] for each in brokers]
    assert (sum(shares), max(shares) - min(shares) <= 1) == (len(owners), True)
    moves = [(old, new) for old, new in zip(owners, assigned, strict=True) if old != new]
    assert not {old for old, _ in moves} & {new for _, new in moves}
    assert assigned == assign_shards(owners, sorted(brokers, reverse=True))


@given(OWNERS, st.sets(NAMES, min_size=1), st.randoms())
def test_moves_made_in_any_order_come_to_rest_and_move_no_shard_twice(owners, brokers, chance):
    moved = []
    while due := [n for n, new in enumerate(assign_shards(owners, brokers)) if new != owners[n]]:
        moved.append(shard := chance.choice(due))
        assert len(moved) == len(set(moved))
        owners[shard] = assign_shards(owners, brokers)[shard]


def test_a_queue_keeps_its_shard_for_good_and_shares_it_with_its_dead_letters():
    names = ["orders", "orders.dlq", "orders.dlq.dlq", "émile/1", ""]
    assert [shard_of(name, 12) for name in names] == [8, 8, 8, 4, 6]
