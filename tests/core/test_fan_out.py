"""Topics and `copy_to`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.core.index.topic_trie import TopicTrie
from headrace.core.steps import finish
from headrace.errors import InvalidArgument, QueueFull, Unroutable
from headrace.wire.options import PublishOptions
from tests.support import bodies


def dotted(words):
    return st.lists(st.sampled_from(words), min_size=1, max_size=5).map(".".join)


def matches(pattern, key):
    if not pattern:
        return not key
    if pattern[0] == "#":
        return any(matches(pattern[1:], key[skip:]) for skip in range(len(key) + 1))
    return bool(key) and pattern[0] in ("*", key[0]) and matches(pattern[1:], key[1:])


@given(
    st.dictionaries(st.tuples(st.sampled_from("pqr"), dotted("ab*#")), st.booleans()),
    st.lists(dotted(["a", "b", "c", "", "#"]), min_size=5),
)
def test_routing_agrees_with_a_plain_matcher(bindings, keys):
    topics = TopicTrie()
    for binding in bindings:
        topics.bind(*binding)
    for binding, stays in bindings.items():
        if not stays:
            topics.unbind(*binding)
    kept = [binding for binding, stays in bindings.items() if stays]
    for key in keys:
        reached = {queue for queue, each in kept if matches(each.split("."), key.split("."))}
        assert finish(topics.route(key)) == sorted(reached)


def test_a_pattern_of_many_wildcards_does_not_backtrack():
    topics = TopicTrie()
    topics.bind("q", "#.a." * 45 + "b")
    assert finish(topics.route("a." * 99 + "c")) == []


def test_a_run_of_wildcards_costs_one_step_however_it_is_spelled():
    topics = TopicTrie()
    for number in range(1000):
        mixed = ".".join("*" if number >> bit & 1 else "#" for bit in range(10))
        topics.bind(f"q{number}", mixed + ".#" * 90)
    assert sum(topics.route("a." * 99 + "a")) < 20
    assert len(finish(topics.route("a." * 99 + "a"))) == 1000


def test_routing_visits_each_word_of_a_pattern_once_and_can_pause_between():
    topics = TopicTrie()
    for number in range(100):
        topics.bind("q", "*." * (number % 10) + "a." * (number // 10) + "#.a." * 40 + "b")
    steps = list(topics.route("a." * 99 + "a"))
    assert len(steps) <= 100 * 82
    assert max(steps) < 10


def test_a_topic_message_reaches_each_queue_once_with_its_own_id(hr):
    for queue, pattern in [("a", "orders.#"), ("a", "*.eu.*"), ("b", "#"), ("c", "orders.*")]:
        hr.call("bind", queue, pattern)
    ids = hr.restart().call("publish_topic", "orders.eu.paid", b"x", PublishOptions())
    assert (list(ids), len(set(ids.values()))) == (["a", "b"], 2)
    assert [hr.stats(queue).ready for queue in "abc"] == [1, 1, 0]


def test_deleting_a_queue_unbinds_it(hr):
    hr.call("bind", "q", "#")
    hr.call("delete", "q")
    with pytest.raises(Unroutable, match="routing key 'orders'"):
        hr.call("publish_topic", "orders", b"x", PublishOptions())


def test_a_wildcard_must_be_a_whole_word(hr):
    with pytest.raises(InvalidArgument, match="whole words"):
        hr.call("bind", "q", "orders.e*")


def test_one_full_queue_refuses_a_topic_message_for_all(hr):
    hr.configure("b", max_bytes=3)
    for queue in "ab":
        hr.call("bind", queue, "#")
    with pytest.raises(QueueFull, match="queue 'b' is full"):
        hr.call("publish_topic", "key", b"four", PublishOptions())
    assert hr.counts("a") == hr.counts("b") == {}


def test_one_full_copy_refuses_a_publish_for_all_and_spends_no_dedup_id(hr):
    hr.configure("q", copy_to="lake")
    hr.configure("lake", max_depth=1)
    hr.publish("q", [b"first"])
    with pytest.raises(QueueFull, match="queue 'lake' is full"):
        hr.publish("q", [b"second"], [PublishOptions(dedup_id="2")])
    assert hr.counts("q") == {"ready": 1}
    hr.call("purge", "lake")
    hr.publish("q", [b"second"], [PublishOptions(dedup_id="2")])
    assert bodies(hr.browse("lake")) == [b"second"]


def test_a_cycle_of_copies_reaches_each_queue_once(hr):
    for source, target in ["ab", "bc", "ca"]:
        hr.configure(source, copy_to=target)
    hr.publish("b", [b"x"])
    copies = [message for queue in "abc" for message in hr.browse(queue)]
    assert [each.queue for each in copies] == ["a", "b", "c"]
    assert len({each.id for each in copies}) == 3


def test_a_queue_cannot_copy_to_itself(hr):
    with pytest.raises(InvalidArgument, match="cannot copy to itself"):
        hr.configure("q", copy_to="q")
