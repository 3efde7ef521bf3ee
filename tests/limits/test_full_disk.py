"""A broker process on a file system that is really full."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

import headrace
from headrace.testing import Broker
from tests.journal.disks import segments
from tests.served import Served
from tests.small_disk import small_disk
from tests.support import HEADRACE, adds_up, bodies, eventually, fail, free_port

pytestmark = pytest.mark.slow

MIB = 2**20


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk", 192 * MIB) as made:
        yield made


@pytest.fixture
def broker(disk):
    with Broker(disk.path / "data", min_free_disk="1MiB", segment_size="4MiB") as running:
        yield running


@pytest.fixture
def start(disk, tmp_path, monkeypatch):
    """Starts a broker, and does not wait until it is ready."""
    monkeypatch.setattr("tests.served.HEADRACE", [*disk.entering, *HEADRACE])
    with ExitStack() as stack:

        def start(*arguments, **variables):
            address = f"127.0.0.1:{free_port()}"
            variables |= {"HEADRACE_HTTP_ADDR": address, "HEADRACE_MIN_FREE_DISK": "1MiB"}
            served = Served(tmp_path, ["--data-dir", disk.path / "data", *arguments], variables)
            stack.callback(served.kill)
            served.http_url = f"http://{address}"
            return served

        yield start


def readiness(broker):
    with suppress(httpx.TransportError):
        return httpx.get(broker.http_url + "/readyz", trust_env=False).json()["status"]


def is_waiting(broker):
    assert "error: " not in broker.log
    return "waiting for room" in broker.log


def lose_the_reserve(disk):
    (disk.path / "data" / "reserve").unlink()
    disk.fill()


def reject_until_it_waits(broker, pool):
    """Returns the work, which goes on once there is room."""

    def reject():
        with broker.connect() as client:
            for number, message in enumerate(client.receive("q", 5000, lease=600)):
                message.reject(f"{number:04}" * 1000)

    rejecting = pool.submit(reject)
    eventually(lambda: is_waiting(broker), timeout=120)
    return rejecting


def test_long_reasons_that_use_up_the_reserve_wait_for_room(disk, broker, client):
    client.publish_many("q", [b"x"] * 5000)
    disk.fill()
    with ThreadPoolExecutor() as pool:
        rejecting = reject_until_it_waits(broker, pool)
        assert readiness(broker) == "disk_full"
        refusal = httpx.post(broker.http_url + "/v1/queues/q/messages", trust_env=False)
        assert "disk_full" in refusal.text
        disk.make_room()
        rejecting.result(timeout=120)
    eventually(lambda: readiness(broker) == "ready")
    broker.kill()
    broker.start()
    assert client.stats("q").dead_lettered == client.stats("q.dlq").ready == 5000
    assert adds_up(client.stats("q"))


def test_a_broker_that_waits_for_room_confirms_nothing_and_can_be_stopped(disk, broker, dial):
    say = dial(broker)
    assert say("PUBLISH q confirmed") == "OK"
    broker.kill()
    broker.start()  # It has written no zeros ahead yet.
    os.kill(broker.pid, signal.SIGSTOP)  # Or it could make a new reserve while the disk fills.
    lose_the_reserve(disk)
    os.kill(broker.pid, signal.SIGCONT)
    say = dial(broker)
    say.send(*(f"HR.CONFIGURE {number} max_attempts 3" for number in range(1000)))
    eventually(lambda: is_waiting(broker))
    assert broker.stop() == 0
    confirmed = say.read_to_end()
    assert len(confirmed) < 1000
    with broker.start().connect() as client:
        disk.make_room()
        assert bodies(client.receive("q")) == [b"confirmed"]
        assert all(client.settings(str(n)).max_attempts == 3 for n in range(len(confirmed)))


def test_a_start_waits_for_room_and_leaves_no_litter(disk, broker, client, start):
    client.publish("q", b"confirmed")
    broker.stop()
    [path] = segments(broker.data_dir)
    torn = b"torn" * 5000
    path.write_bytes(path.read_bytes().rstrip(b"\0") + torn)
    lose_the_reserve(disk)
    for _ in range(2):
        waiting = start()
        eventually(lambda at=waiting: is_waiting(at))
        assert readiness(waiting) == "disk_full"
        waiting.process.terminate()
        assert waiting.process.wait(30) == 0
    assert list(broker.data_dir.glob("*torn*")) == []
    waiting = start()
    eventually(lambda: is_waiting(waiting))
    disk.make_room()
    with waiting.await_ready().connect() as client:
        assert bodies(client.receive("q")) == [b"confirmed"]
    assert [each.read_bytes() for each in broker.data_dir.glob("*torn*")] == [torn]


def test_a_first_start_waits_for_room(disk, start):
    disk.fill()
    waiting = start()
    eventually(lambda: is_waiting(waiting))
    disk.make_room()
    with waiting.await_ready().connect() as client:
        eventually(lambda: readiness(waiting) == "ready")
        client.publish("q", b"x")


def test_it_drains_while_another_writer_takes_all_that_comes_free(disk, broker, client):
    client.publish_many("q", [bytes(1000)] * 450)
    broker.restart()
    done = threading.Event()

    def keep_full():
        while not done.wait(0.001):
            disk.fill()

    disk.fill()
    with ThreadPoolExecutor() as pool:
        pool.submit(keep_full)
        try:
            for message in client.receive("q", 450):
                message.reject("a reason " * 450)
        finally:
            done.set()
    assert client.stats("q").dead_lettered == 450
    with pytest.raises(headrace.DiskFull):
        client.publish("q", b"x")


def test_compact_frees_a_drained_queue_beside_a_large_snapshot(disk, broker, client):
    client.configure("kept", ttl=3600)  # It makes each message's entry larger.
    for _ in range(17):
        client.publish_many("kept", [b""] * 100_000)
    client.publish("divider", bytes(4 * MIB))
    for _ in range(40):
        client.publish("drained", bytes(MIB))
    # The broker may have taken a snapshot by itself, which the reserve then need not cover.
    files = [broker.data_dir / name for name in ("reserve", "snapshot")]
    eventually(lambda: sum(each.stat().st_size for each in files if each.exists()) > 55 * MIB)
    disk.fill()
    client.purge("drained")
    client.compact()
    assert (broker.data_dir / "snapshot").stat().st_size > 20 * MIB
    assert sum(each.stat().st_size for each in segments(broker.data_dir)) < 30 * MIB
    eventually(lambda: readiness(broker) == "ready")
    broker.restart()
    assert client.stats("kept").ready == 1_700_000


@pytest.mark.parametrize("command", ["backup", "repair"])
def test_a_copy_to_a_full_disk_fails_and_does_not_wait(disk, own_broker, command):
    with own_broker.connect() as client:
        client.publish("q", bytes(4 * MIB))
    own_broker.stop()
    (room := disk.path / "room").write_bytes(bytes(MIB))
    disk.fill()
    room.unlink()
    line = fail(command, disk.path / "copy", "--data-dir", own_broker.data_dir, timeout=30)
    assert "No space left on device" in line


def test_a_log_file_that_is_rotated_on_a_full_disk_breaks_nothing(disk, start):
    log = disk.path / "log"
    served = start(HEADRACE_LOG_PATH=log).await_ready()
    with log.open("ab") as file:
        file.write(bytes(-log.stat().st_size % 4096))
    disk.fill()
    eventually(lambda: "No space left" in served.log)
    log.rename(disk.path / "log.1")  # What it could not write is still in its buffer.
    served.process.terminate()
    assert served.process.wait(30) == 0
    assert '"event": "stopped"' in served.log


def test_an_import_from_fsmq_waits_for_room_and_takes_each_job_once(disk, broker, start, tmp_path):
    broker.stop()
    (pool := tmp_path / "pool" / "q").mkdir(parents=True)
    for number in range(3):
        (pool / f"job{number}").write_text(str(number))
    disk.fill()
    waiting = start("--compat", "fsmq", FSMQ_QUEUE_POOL_PATH=pool.parent)
    eventually(lambda: is_waiting(waiting))
    assert readiness(waiting) == "disk_full"
    disk.make_room()
    with waiting.await_ready().connect() as client:
        assert sorted(bodies(client.receive("q", 10))) == [b"0", b"1", b"2"]
