"""Caps, limits, settings and names."""

import pytest

from headrace.core.settings import Limits
from headrace.errors import InvalidArgument, LimitReached, QueueFull, TooLarge
from headrace.wire.options import PublishOptions
from tests.embedded import receipts
from tests.support import bodies

NAMES = ["a-b", "a_b", "A", "a", "a/b", "..", "../up", " a b ", "größe", "队列", "é" * 100]


@pytest.mark.parametrize("cap", [{"max_depth": 3}, {"max_bytes": 6}])
def test_a_full_queue_refuses_a_whole_batch_until_it_is_drained(hr, cap):
    hr.configure("q", **cap)
    hr.publish("q", [b"aa", b"bb"])
    held = hr.receive("q", 1)
    with pytest.raises(QueueFull, match=next(iter(cap))):
        hr.publish("q", [b"cc", b"dd"])
    hr.call("ack", receipts(held))
    hr.publish("q", [b"ee", b"ff"])
    assert bodies(hr.browse("q")) == [b"bb", b"ee", b"ff"]


def test_dead_lettering_ignores_caps_and_limits(embed):
    hr = embed(limits=Limits(max_headers=1, max_queues=1))
    hr.publish("q", [b"a", b"b"])
    hr.call("reject", receipts(hr.receive("q", 1)), "a long reason")
    hr.configure("q.dlq", max_depth=1)
    hr.call("reject", receipts(hr.receive("q", 1)), "a long reason")
    assert hr.counts("q") == {"dead": 2}


@pytest.mark.parametrize(
    ("limit", "error", "fits", "too_much"),
    [
        ("max_body", TooLarge, (b"ab", PublishOptions()), (b"abc", PublishOptions())),
        (
            "max_headers",
            TooLarge,
            (b"", PublishOptions({"a": "b"})),
            (b"", PublishOptions({"a": "é"})),
        ),
        ("max_messages", LimitReached, (b"", PublishOptions()), (b"", PublishOptions())),
    ],
)
def test_a_limit_is_exact_and_named_in_its_refusal(embed, limit, error, fits, too_much):
    hr = embed(limits=Limits(**{limit: 2}))
    hr.publish("q", *zip(fits, strict=True))
    with pytest.raises(error, match=limit):
        hr.publish("q", *zip(fits, too_much, strict=True))
    assert hr.counts("q") == {"ready": 1}


def test_the_limit_of_queues_counts_copies_and_frees_up_on_delete(embed):
    hr = embed(limits=Limits(max_queues=2))
    hr.configure("a", copy_to="copy")
    hr.publish("b", [b"x"])
    with pytest.raises(LimitReached, match=r"'copy'.*max_queues of 2"):
        hr.publish("a", [b"x"])
    hr.call("delete", "b")
    hr.publish("a", [b"x"])
    assert hr.counts("a") == hr.counts("copy") == {"ready": 1}


@pytest.mark.parametrize(
    ("setting", "text", "problem"),
    [
        ("lease", "0", "more than zero"),
        ("lease", "soon", "not a duration"),
        ("ttl", "101000d", "100 years"),
        ("max_attempts", "-1", "whole number"),
        ("max_depth", "0", "at least 1"),
        ("max_bytes", "lots", "not a size"),
        ("max_bytes", "999999999999999999TiB", "too large a size"),
        ("copy_to", "a\nb", "control character"),
        ("colour", "red", "no such setting"),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(hr, setting, text, problem):
    with pytest.raises(InvalidArgument, match=f"^{setting}: .*{problem}"):
        hr.configure("q", backoff="5s", **{setting: text})
    assert not hr.stats("q").exists


@pytest.mark.alone("it looks at the data folder")
def test_every_kind_of_name_is_its_own_queue_across_a_restart(hr):
    for name in NAMES:
        hr.publish(name, [b"dead", name.encode()])
        hr.call("reject", receipts(hr.receive(name, 1)), "")
    hr.call("compact")
    hr.restart()
    for name in NAMES:
        assert bodies(hr.receive(name)) == [name.encode()]
        assert bodies(hr.receive(name + ".dlq")) == [b"dead"]
    assert list(hr.folder.parent.iterdir()) == [hr.folder]


@pytest.mark.parametrize("name", ["", ".dlq", "a" * 201, "é" * 101, "a\0", "a\tb", "\x85"])
def test_a_bad_name_is_refused(hr, name):
    with pytest.raises(InvalidArgument, match="a queue name"):
        hr.publish(name, [b"x"])
