"""A broker process whose hard limit on open files is used up by idle connections."""

import resource
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from functools import partial
from unittest import mock

import pytest

from headrace.testing import Broker
from tests.capped import allow_connections
from tests.raw import Raw
from tests.support import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="prlimit needs Linux")

LIMIT = 1024


class LimitedBroker(Broker):
    def start(self):
        limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (LIMIT, LIMIT))
        with mock.patch("subprocess.Popen", partial(subprocess.Popen, preexec_fn=limit)):
            return super().start()


@pytest.fixture(scope="module")
def broker():
    allow_connections()
    with LimitedBroker(segment_size="64KiB", read_timeout="10m") as running:
        yield running


def open_idle(stack, location, count):
    for _ in range(count):
        address = "127.0.0.1", int(location.rpartition(":")[2])
        with suppress(ConnectionResetError):
            stack.enter_context(socket.create_connection(address, timeout=30))


def is_served(broker):
    with suppress(EOFError, ConnectionError), closing((another := Raw(broker)).socket):
        return another("PING") == "PONG"


def test_the_start_says_that_the_limit_is_too_low(broker):
    [warning] = [line for line in broker.log.splitlines() if "limit on open files" in line]
    assert '"level": "warning"' in warning
    assert '"limit": 1024' in warning
    assert '"max_connections": 824' in warning


def test_a_connection_that_does_not_fit_is_told_why(broker, dial):
    with ExitStack() as stack:
        for _ in range(824):
            stack.enter_context(closing((known := Raw(broker)).socket))
            assert known("PING") == "PONG"
        assert "at its max_connections of 824" in dial(broker).read()
    eventually(lambda: is_served(broker))


@pytest.mark.parametrize("listeners", ["url", "http_url", "grpc_addr", "grpc_addr http_url url"])
def test_idle_connections_leave_the_journal_its_files(broker, client, queue, listeners):
    """There are more segments to read than the journal keeps open, and new ones to write."""
    for _ in range(80):
        client.publish_many(queue, [bytes(700)] * 100)
    with ExitStack() as stack:
        for name in listeners.split():
            open_idle(stack, getattr(broker, name), LIMIT + 100)
        for _ in range(3):
            client.publish_many(queue, [bytes(700)] * 100)
        client.compact()

        def is_drained():
            if messages := client.receive(queue, 1000):
                client.ack(messages)
            return not client.stats(queue).depth

        eventually(is_drained)
        assert (client.stats(queue).acked, client.stats(queue).dead_lettered) == (8300, 0)
    eventually(lambda: is_served(broker))
    assert "damaged" not in broker.log


def test_with_no_descriptor_at_all_it_waits_and_loses_nothing(dial):
    with Broker(segment_size=4096) as broker, broker.connect() as client:
        client.configure("q", max_attempts=1)
        client.publish("q", bytes(5000))
        say = dial(broker)
        assert say("PUBLISH other x") == "OK"
        usual = resource.prlimit(broker.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, (0, usual[1]))
        assert client.receive("q") == []
        assert say("PUBLISH other", bytes(5000)) == "OK"
        say.send("PUBLISH other needs-a-new-segment")
        eventually(lambda: "waiting for a file descriptor" in broker.log)
        resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, usual)
        assert say.read() == "OK"
        [message] = client.receive("q", wait=30)
        assert (len(message.body), message.attempt) == (5000, 1)
