"""Only a failed checksum is damage. A read that fails costs no message anything."""

import errno
import os
from contextlib import closing, contextmanager

import pytest

from headrace.core.rules.claiming import ClaimId, ClaimRequest
from headrace.errors import HeadraceError, Unavailable
from headrace.journal.disk import Disk, File
from headrace.maintenance.verify_backup_repair import Maintenance
from tests.embedded import Subscriber, receipts, unpack
from tests.journal.disks import segments
from tests.support import bodies

ERRORS = pytest.mark.parametrize("number", [errno.EIO, errno.ENOMEM], ids=errno.errorcode.get)


@pytest.fixture
def hr(embed):
    running = embed(make_store=None, tick_seconds=3600)
    running.configure("q", max_attempts=1)
    running.publish("q", [b"healthy"])
    return running


@contextmanager
def failing_reads(number, of=b"healthy", times=10**6):
    """Reads that would return this text fail."""
    pread, failures = os.pread, iter(range(times))

    def fail(*arguments):
        if of in (data := pread(*arguments)) and next(failures, None) is not None:
            raise OSError(number, os.strerror(number))
        return data

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "pread", fail)
        patch.setattr(File, "read_cached", lambda *_: None)
        yield


def maintain(hr, operation, *arguments):
    with closing(Disk(hr.folder)) as disk:
        work = getattr(Maintenance(disk, lambda: hr.now, 1), operation)(*arguments)
        return hr._loop.run_until_complete(work)


@ERRORS
def test_an_unreadable_message_is_delivered_later_and_holds_up_no_other(hr, number):
    hr.publish("q", [b"behind"])
    with failing_reads(number):
        subscriber = Subscriber(hr, "q", 1)
        assert bodies(subscriber.held) == [b"behind"]
        subscriber.ack(subscriber.held)
        for _ in range(2):
            hr.pass_time(1000)
        assert hr.counts("q") == {"delayed": 1}
    hr.pass_time(1000)
    [message] = subscriber.held
    assert (message.body, message.attempt, message.deferrals) == (b"healthy", 1, 0)


def test_a_read_that_fails_once_keeps_the_order(hr):
    hr.publish("q", [b"behind"])
    with failing_reads(errno.EIO, times=1):
        assert bodies(hr.receive("q")) == [b"healthy", b"behind"]


@ERRORS
def test_a_browse_a_take_and_a_claim_say_to_try_again(hr, number):
    [listed] = hr.browse("q")
    hr.restart()
    refused = pytest.raises(Unavailable, match=f"cannot read .*journal.*{os.strerror(number)}")
    with failing_reads(number):
        with refused:
            hr.browse("q")
        with refused:
            hr.call("take", "q", listed.id, None)
        hr.pass_time(1000)
        claim = hr.call("claim", ClaimRequest(ClaimId("q", "r", 0, 0), "me", 10), 0)
        id = ClaimId("q", "r", claim["epoch"], claim["number"])
        with refused:
            hr.call("read_claim", id, 0, 10)
    assert bodies(unpack(hr.call("read_claim", id, 0, 10))) == [b"healthy"]


@ERRORS
def test_compaction_leaves_what_it_cannot_read_for_the_next_time(hr, number, monkeypatch):
    events = []
    monkeypatch.setattr(
        "headrace.broker.compactor.log.error", lambda text, **_: events.append(text)
    )
    hr.publish("busy", [bytes(3000)])
    hr.call("ack", receipts(hr.receive("busy")))
    first = segments(hr.folder)[0]
    with failing_reads(number):
        hr.call("compact")
    assert (first.exists(), events) == (True, ["left unreadable messages in place"])
    hr.call("compact")
    assert (first.exists(), bodies(hr.restart().receive("q"))) == (False, [b"healthy"])


def test_a_read_that_stops_short_is_not_the_end_of_the_journal(hr, monkeypatch):
    """When an error comes part of the way through a read, Linux returns what it has."""
    hr.publish("q", [b"confirmed"])
    hr.crash()
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: pread(file, min(size, 100), at))
    assert bodies(hr.start().browse("q")) == [b"healthy", b"confirmed"]


@ERRORS
def test_a_recovery_that_cannot_read_cuts_nothing(hr, number):
    hr.crash()
    with failing_reads(number), pytest.raises(HeadraceError, match=os.strerror(number)) as failure:
        hr.start()
    assert failure.value.code == "store_failed"
    assert bodies(hr.start().browse("q")) == [b"healthy"]


def test_a_lack_of_memory_fails_verify_and_repair_and_is_no_damage(hr, tmp_path):
    hr.stop()
    with failing_reads(errno.ENOMEM), closing(Disk(tmp_path / "repaired")) as target:
        for arguments in (["verify"], ["repair", target]):
            with pytest.raises((OSError, Unavailable), match=os.strerror(errno.ENOMEM)):
                maintain(hr, *arguments)


def test_a_sector_that_reads_at_the_second_try_is_no_damage(hr):
    hr.stop()
    with failing_reads(errno.EIO, times=2):
        report = maintain(hr, "verify")
    assert (report.damage, report.lost, report.messages) == ([], [], 1)
