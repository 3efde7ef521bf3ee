"""Nothing leaves the broker before the sync that it rests on."""

import asyncio
import errno
import re

import pytest

from headrace.journal.store import StoreError
from tests.embedded import Peer, Subscriber
from tests.journal.disks import Hardware
from tests.support import bodies


@pytest.fixture
def hardware():
    return Hardware()


@pytest.fixture
def hr(embed, hardware):
    """Without background work, which syncs too."""
    return embed(disk=hardware.mount, segment_bytes=2**20, tick_seconds=3600)


@pytest.mark.parametrize(
    "command",
    [
        "PUBLISH q x",
        "HR.PUBLISH q x",
        "HR.RECEIVE q",
        "HR.TAKE q {id}",
        "HR.SUBSCRIBE q",
        "HR.ACK {receipt}",
        "HR.NACK {receipt}",
        "HR.EXTEND {receipt} LEASE 5",
        "HR.CLAIM q lake 0 0 me",
        "HR.PURGE q",
    ],
)
def test_the_reply_follows_the_sync(hr, hardware, command):
    hr.publish("q", [b"held", b"ready"])
    [held], [ready] = hr.receive("q", 1), hr.browse("q")
    peer, received_at_sync = Peer(hr), []
    hardware.before_sync = lambda name: received_at_sync.append(peer.received)
    peer.send(command.format(receipt=held.receipt, id=ready.id))
    hr.rest()
    assert received_at_sync == [b""]
    assert peer.received[:1] in (b"+", b"$", b"*", b":")


def test_nobody_learns_of_a_message_that_is_not_yet_synced(hr):
    consumer, producer = Subscriber(hr, "q", 1), Peer(hr)
    onlookers = {command: Peer(hr) for command in ("HR.STATS q", "HR.BROWSE q STATE leased")}
    with hr.stalled_disk():
        producer.send("PUBLISH q x")
        for command, peer in onlookers.items():
            peer.send(command)
        hr.spin()
        assert consumer.held == []
        assert [peer.received for peer in (producer, *onlookers.values())] == [b""] * 3
    assert (producer.received, bodies(consumer.held)) == (b"+OK\r\n", [b"x"])


def test_all_that_arrives_during_one_sync_shares_the_next(hr, hardware):
    peers, before = [Peer(hr) for _ in range(50)], hardware.syncs
    with hr.stalled_disk():
        for number, peer in enumerate(peers):
            peer.send(f"PUBLISH q{number % 5} x")
    assert {peer.received for peer in peers} == {b"+OK\r\n"}
    assert hardware.syncs - before == 2


def test_a_lease_shares_the_sync_of_the_publish_or_ack_that_allows_it(hr, hardware):
    consumer = Subscriber(hr, "q", 1)
    before = hardware.syncs
    hr.publish("q", [b"a", b"b"])
    consumer.ack(consumer.held)
    assert (bodies(consumer.held), hardware.syncs - before) == ([b"b"], 2)


def test_requests_that_follow_a_crowd_at_once_share_its_sync(hr, hardware):
    peers, before = [Peer(hr) for _ in range(12)], hardware.syncs

    async def arrive_over_three_turns():
        for some in (peers[:8], peers[8:10], peers[10:]):
            for peer in some:
                peer.arrive(b"PUBLISH q x\r\n")
            await asyncio.sleep(0)

    hr.do(arrive_over_three_turns)
    assert ({peer.received for peer in peers}, hardware.syncs - before) == ({b"+OK\r\n"}, 1)


def test_an_ack_and_the_receives_behind_it_share_a_sync(hr, hardware):
    hr.publish("q", [b"first", b"second", b"third"])
    [held], peer, before = hr.receive("q", 1), Peer(hr), hardware.syncs
    peer.send(f"HR.ACK {held.receipt}", "HR.RECEIVE q", "HR.RECEIVE q PACKED")
    hr.rest()
    assert re.fullmatch(rb"\+OK\r\n.*second.*third.*", peer.received, re.DOTALL)
    assert hardware.syncs - before == 1


@pytest.mark.parametrize("command", ["HR.SUBSCRIBE other", "PUBLISH q x"])
def test_a_push_follows_the_earlier_replies_on_its_own_connection(hr, command):
    hr.publish("other", [b"x"])
    (peer := Peer(hr)).send("HR.SUBSCRIBE q")
    hr.rest()
    peer.send(command)
    hr.rest()
    assert peer.received.startswith(b"+OK\r\n+OK\r\n*3\r\n$8\r\nmessages")


def test_a_frame_that_is_written_in_pieces_is_recovered_whole(hr, hardware):
    sent = [bytes([number]) * size for number, size in enumerate([5, 300_000, 0, 70_000] * 8)]
    before = hardware.syncs
    hr.do(lambda: [hr.session.publish("q", [body]) for body in sent])
    assert hardware.syncs - before == 1
    assert bodies(hr.restart().browse("q")) == sent


def test_after_one_failed_sync_nothing_more_is_confirmed(hr, hardware):
    consumer, first, second = Subscriber(hr, "q", 5), Peer(hr), Peer(hr)
    hr.publish("q", [b"confirmed"])
    hardware.fail_next_sync()

    def publish_in_two_groups():
        with hr.stalled_disk():
            first.send("PUBLISH q doomed")
            second.send("PUBLISH q later")

    with pytest.raises(StoreError, match="Input/output error; nothing more was confirmed"):
        publish_in_two_groups()
    assert (first.received, second.received) == (b"", b"")
    assert bodies(consumer.held) == [b"confirmed"]
    assert hr.start().browse("q")[0].body == b"confirmed"


@pytest.mark.parametrize("rotating", [False, True])
def test_a_sync_that_finds_the_disk_full_is_not_tried_again(hr, hardware, rotating):
    hr.publish("q", [b"confirmed"])
    if rotating:
        hr.broker.engine.store.begin_extent()
    hardware.fail_next_sync(of=".journal", number=errno.ENOSPC)
    with pytest.raises(StoreError, match="No space left on device; nothing more was confirmed"):
        hr.publish("q", [b"doomed"])
    assert hr.start().browse("q")[0].body == b"confirmed"


def test_a_stalled_disk_stops_the_reading_of_requests(hr):
    peer, echo = Peer(hr), "ECHO " + "x" * 2**16
    with hr.stalled_disk():
        peer.send("PUBLISH q x")
        sent = 0
        while peer.reading and sent < 500:
            peer.send(echo)
            sent += 1
        assert not peer.reading
    for _ in range(5):
        hr.rest()
    assert (peer.reading, peer.received.count(b"$65536")) == (True, sent)


@pytest.mark.parametrize(
    ("last", "reply"), [("PING", b"+PONG\r\n"), ("QUIT", b"+OK\r\n"), ("HR.RECEIVE z WAIT 99", b"")]
)
def test_a_client_that_has_stopped_sending_still_gets_its_confirms(hr, last, reply):
    peer = Peer(hr)
    with hr.stalled_disk():
        peer.send("PUBLISH q x", last)
        peer.stop_sending()
    assert (peer.received, peer.closed) == (b"+OK\r\n" + reply, True)
    assert hr.stats("z").consumers == 0
