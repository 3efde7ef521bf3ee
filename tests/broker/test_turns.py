"""No request holds the event loop for long. Time here is work: it passes as records are written."""

import asyncio
import random
from functools import partial
from itertools import pairwise

import pytest

from headrace.core.entities import Now
from headrace.core.index.keyed_heap import NEVER
from headrace.core.rules.idempotency import RequestId
from headrace.core.state import State
from headrace.errors import QueueFull
from headrace.journal.disk import Disk
from headrace.protocols.http.gateway import Gateway
from headrace.protocols.http.http1 import Http1Connection
from headrace.protocols.network.open_sockets import Timeouts
from headrace.protocols.resp import replies
from headrace.protocols.rest import api
from headrace.protocols.rest.typed_route import refuse
from headrace.wire.options import PublishOptions
from tests.embedded import Peer, embed, hr, receipts  # noqa: F401
from tests.raw import pack
from tests.support import bodies

# ruff: noqa: F811

RECORDS_PER_MS = 40
MOST_RECORDS = 50 * RECORDS_PER_MS


@pytest.fixture
def timed(hr, monkeypatch):
    """A broker whose clock follows its work."""
    commit = State.commit

    def commit_slowly(state, record):
        commit(state, record)
        if not hr.broker.engine.frame_builder.record_count % RECORDS_PER_MS:
            hr.now = Now(hr.now.wall_ms + 1, hr.now.monotonic_ms + 1)

    async def run_at_once(_, work):
        """On a thread, a sync would last for as many turns as the real disk happened to take."""
        return work()

    monkeypatch.setattr(State, "commit", commit_slowly)
    monkeypatch.setattr(Disk, "run", run_at_once)
    return hr


def watch(hr, action, is_done):
    """How many records were written in each turn of the loop, from the action until it is done."""

    async def count():
        frame_builder, counts = hr.broker.engine.frame_builder, []
        before = frame_builder.record_count
        action()
        for _ in range(1_000_000):
            counts.append(frame_builder.record_count - before)
            if is_done():
                return counts
            before = frame_builder.record_count
            await asyncio.sleep(0)
        pytest.fail("it never ended")

    return hr.wait(count())


def send(hr, peers, data):
    """At once on each connection."""

    def action():
        for peer in peers:
            peer.arrive(data + pack("ECHO", "done"))

    return watch(hr, action, lambda: all(peer.received.endswith(b"done\r\n") for peer in peers))


def bind_many(hr, count):
    names = [f"q{number}" for number in range(count)]
    hr.do(lambda: [hr.session.bind(name, "wide") for name in names])
    hr.call("configure", "source", [("copy_to", name) for name in names])
    return names


@pytest.mark.parametrize(
    ("width", "connections", "commands", "depth"),
    [
        (1000, 1, ["HR.PUBLISH_TOPIC wide x"] * 5, 5),
        (100, 1, ["HR.PUBLISH_TOPIC wide x"] * 50, 50),
        (100, 50, ["HR.PUBLISH_TOPIC wide x"], 50),
        (100, 1, ["MULTI", *["HR.PUBLISH_TOPIC wide x"] * 50, "EXEC"], 50),
        (3000, 1, ["HR.PUBLISH_TOPIC wide x"], 1),
        (3000, 1, ["PUBLISH source x"] * 2, 2),
        (1000, 1, ["HR.PUBLISH_MANY source 3 a b c FOR 1 PRIORITY 1"], 3),
        (3000, 1, ["HR.STAGE t source 1 x", "HR.COMMIT_STAGES 1 t"], 1),
    ],
    ids=["wide", "pipeline", "connections", "MULTI", "very wide", "plain", "batch", "stage"],
)
def test_fan_outs_are_spread_over_turns(timed, width, connections, commands, depth):
    names, peers = bind_many(timed, width), [Peer(timed) for _ in range(connections)]
    counts = send(timed, peers, b"".join(pack(*each.split()) for each in commands))
    assert max(counts) <= MOST_RECORDS < sum(counts)
    assert timed.counts(names[0]) == timed.counts(names[-1]) == {"ready": depth}


def test_rest_requests_that_arrive_together_take_turns(timed):
    bind_many(timed, 100)
    timed.broker.ready = True
    gateway = timed.do(Gateway, timed.broker, api.routes(timed.broker), refuse, None)

    def connect(socket):
        return Http1Connection(socket, gateway.serve, Timeouts(), timed.broker, as_http2=connect)

    def action():
        for peer in peers:
            peer.arrive(b"POST /v1/topics/wide/messages HTTP/1.1\r\ncontent-length: 1\r\n\r\nx")

    peers = [Peer(timed, connect) for _ in range(50)]
    counts = watch(timed, action, lambda: all(peer.received for peer in peers))
    statuses = [int(peer.received.split()[1]) for peer in peers]
    assert statuses == [201] * 50
    assert max(counts) <= MOST_RECORDS < sum(counts)


def test_a_transaction_of_costly_routing_is_spread_over_turns(hr):
    patterns = ["*." * (n % 10) + "a." * (n // 10) + "#.a." * 40 + "#" for n in range(50)]
    hr.do(lambda: [hr.session.bind("q", pattern) for pattern in patterns])
    publishes = pack("HR.PUBLISH_TOPIC", "a." * 99 + "a", "x") * 40
    counts = send(hr, [Peer(hr)], pack("MULTI") + publishes + pack("EXEC"))
    assert max(counts) <= 10 < sum(counts) == 40


@pytest.mark.alone("its reply waits for a commit, which in PostgreSQL takes any number of turns")
def test_a_light_client_goes_before_heavy_ones_that_are_waiting(timed):
    bind_many(timed, 100)
    light, *heavy = (Peer(timed) for _ in range(21))
    light.send("PING")

    def action():
        for peer in heavy:
            peer.arrive(pack("HR.PUBLISH_TOPIC", "wide", "x") * 10)
        light.arrive(pack("ECHO", "done"))

    assert sum(watch(timed, action, lambda: b"done" in light.received)) < 20_000 / 4


def test_a_light_client_goes_before_new_connections_that_turn_out_heavy(timed):
    bind_many(timed, 1000)
    light, *heavy = (Peer(timed) for _ in range(21))
    light.send("PING")

    def action():
        for peer in heavy:
            peer.arrive(pack("HR.PUBLISH_TOPIC", "wide", "x"))
        light.arrive(pack("HR.PUBLISH", "light", "x"))

    queues = timed.broker.engine.state.queues
    assert sum(watch(timed, action, lambda: "light" in queues)) < 20_000 / 4


def test_a_crash_in_the_middle_of_a_wide_publish_keeps_none_of_it(hr):
    bind_many(hr, 4000)
    state = hr.broker.engine.state
    watch(hr, lambda: hr.session.publish("source", [b"x"]), lambda: state.depth)
    assert state.depth < 4000
    assert hr.restart().broker.engine.state.depth == 0


def test_a_wide_publish_that_one_queue_refuses_reaches_none(hr):
    names = bind_many(hr, 3000)
    hr.configure(names[-1], max_bytes=1)
    with pytest.raises(QueueFull, match=names[-1]):
        hr.publish("source", [b"long"])
    assert hr.broker.engine.state.depth == 0


def test_a_retry_during_a_wide_publish_repeats_nothing(hr):
    names, retry = bind_many(hr, 1000), ("wide", b"x", PublishOptions(), RequestId(b"me", 1, 0))

    def publish_twice():
        results = [hr.session.publish_topic(*retry) for _ in range(2)]
        return asyncio.gather(*results)

    first, second = hr.do(publish_twice)
    assert first == second
    assert hr.broker.engine.state.depth == len(first) == len(names)


def test_a_long_list_of_receipts_is_settled_over_turns_and_once(hr):
    hr.publish("q", [b"x"] * 6000)
    held = receipts(hr.receive("q", 6000))[::2]
    random.Random(0).shuffle(held)
    request, leased = RequestId(b"me", 1, 0), set()

    def is_done():
        leased.add(sum(lease.held.total() for lease in hr.broker.engine.state.leases.values()))
        return 3000 in leased

    watch(hr, lambda: hr.session.ack(held * 2, request), is_done)
    assert len(leased) > 3
    assert hr.call("ack", held * 2, request) == []
    assert hr.call("ack", held) == sorted(held)
    assert hr.stats("q").acked == 3000


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("HR.QUEUES", b"$4\r\nname\r\n"),
        ("HR.RECEIVE many MAX 1000", b"$4\r\nbody\r\n"),
        ("HR.BROWSE many LIMIT 1000", b"$4\r\nbody\r\n"),
        ("HR.SUBSCRIBE many PREFETCH 1000", b"$4\r\nbody\r\n"),
    ],
)
def test_a_long_reply_is_made_over_turns(hr, monkeypatch, command, expected):
    bind_many(hr, 1000)
    hr.publish("many", [b"x"] * 1000)
    peer, encode, encoded, totals = Peer(hr), replies.encode, [], []
    monkeypatch.setattr(replies, "encode", lambda *each: encoded.append(1) or encode(*each))

    def is_done():
        totals.append(len(encoded))
        return peer.received.count(expected) == 1000

    watch(hr, lambda: peer.arrive(pack(*command.split())), is_done)
    assert max(after - before for before, after in pairwise([0, *totals])) < len(encoded) / 3


def test_dead_letters_that_died_apart_are_redriven_over_turns_and_in_order(hr):
    hr.publish("q", [b"%d" % number for number in range(3000)])
    held = hr.receive("q", 3000)
    hr.call("reject", receipts(held[::2]), "")
    dead, depths = hr.broker.engine.state.queues["q.dlq"].index, set()
    redrive = partial(hr.session.redrive, "q", NEVER, [], NEVER)
    watch(hr, redrive, lambda: depths.add(dead.depth) or not dead.depth)
    assert len(depths) > 2
    assert bodies(hr.browse("q")) == bodies(held[::2])


def test_many_queues_are_listed_in_order(hr):
    names = sorted([*bind_many(hr, 9000), "source"])
    assert hr.call("queue_names") == names
    assert [row.name for row in hr.call("queues", names[10], 500)] == names[11:511]
