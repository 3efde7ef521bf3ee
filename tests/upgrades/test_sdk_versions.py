"""This checkout's SDK against the released broker, and the released SDK against this broker."""

import json
import re
import select
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import headrace
from headrace.errors import all_kinds
from headrace.testing import Broker
from headrace.wire import tracebacks
from tests.raw import Raw
from tests.support import succeed

pytestmark = pytest.mark.slow

TOUR = Path(__file__).with_name("sdk_tour.py")
ERRORS = {kind.__name__ for kind in all_kinds()}


def add_reader(broker, queue):
    """As Spark would, since the SDK's public methods cannot make one."""
    say = Raw(broker)
    with say.socket:
        say(f"PUBLISH {queue} row")
        say(f"HR.CLAIM {queue} spark 0 0 query")


def tour(python, broker):
    with broker:
        add_reader(broker, "blocking-lake")
        add_reader(broker, "async-lake")
        printed = subprocess.check_output([python, "-I", TOUR, broker.url], timeout=200)
        assert '"level": "error"' not in broker.log
    return json.loads(printed)


def cut_to(expected, seen):
    """Without the fields that have been added since the release."""
    if isinstance(expected, dict) and isinstance(seen, dict):
        return {name: cut_to(expected[name], seen[name]) for name in expected if name in seen}
    if isinstance(expected, list) and isinstance(seen, list) and len(expected) == len(seen):
        return list(map(cut_to, expected, seen))
    return seen


@pytest.fixture(scope="module")
def as_released(released):
    return tour(released.python, released.broker())


def test_the_tour_uses_every_released_operation_and_a_worker(released, as_released):
    methods = released.run("import headrace; print(*vars(headrace.Client))").split()
    operations = {name for name in methods if not name.startswith("_")} - {"url"}
    for client in ("blocking", "async"):
        assert {name for name, _ in as_released[client]} >= operations
        refusals = [each for each in as_released[client] if str(each[1]) in ERRORS]
        assert refusals == [
            ["publish", "QueueFull"],
            ["publish_topic", "Unroutable"],
            ["ack", "LeaseLost"],
            ["peek", "NotFound"],
        ]
    attempts = [["bad", 1], ["bad", 2], ["flaky", 1], ["flaky", 2], ["good", 1]]
    assert as_released["worker"] == [attempts, 2, 1, "ValueError: it failed"]


def test_this_sdk_sees_the_same_on_the_released_broker(released, as_released):
    seen = tour(sys.executable, released.broker())
    # That broker has no header for a worker's traceback, so it keeps it after the error.
    seen["worker"][-1], traceback = tracebacks.split(seen["worker"][-1])
    assert "in handle" in traceback
    assert cut_to(as_released, seen) == as_released


def test_the_released_sdk_sees_the_same_on_this_broker(released, as_released):
    assert tour(released.python, Broker()) == as_released


def test_this_command_line_reads_the_released_broker(released):
    with released.broker() as broker:
        succeed("publish", "q", "x", "--priority", "3", url=broker.url)
        assert "No consumer is connected" in succeed("status", "q", url=broker.url)
        assert re.search("lease +5s", succeed("configure", "q", "--lease", "5s", url=broker.url))


def test_a_setting_that_the_broker_lacks_is_refused_in_words(released):
    with released.broker() as broker, broker.connect() as client:
        with pytest.raises(headrace.InvalidArgument, match="from_the_future: no such setting"):
            client.configure("q", lease=5, from_the_future=1)
        assert client.settings("q").lease == 30


@contextmanager
def rewritten(broker, pattern, replacement):
    """A URL that leads to the broker, and changes its replies, as another version would."""
    address, changes = urlsplit(broker.url), []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((address.hostname, address.port)) as upstream:
                while True:
                    [source, *_], _, _ = select.select([self.request, upstream], [], [])
                    if not (data := source.recv(2**20)):
                        return
                    if source is upstream:
                        data, count = re.subn(pattern, replacement, data)
                        changes.append(count)
                    (self.request if source is upstream else upstream).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"headrace://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
    assert any(changes)


def test_this_sdk_takes_defaults_for_fields_that_a_broker_lacks(released):
    lacking = rb"\b(published|max_attempts|copy_to|ttl_ms|prefetch|lag|before_bytes)(?=\r\n)"
    with released.broker() as broker, broker.connect() as direct:
        add_reader(broker, "q")
        settings = direct.configure("q", lease=5, max_attempts=3, ttl=60, copy_to=["other"])
        with (
            direct.subscribe("q", prefetch=7),
            rewritten(broker, lacking, lambda match: match[0].upper()) as url,
            headrace.connect(url) as client,
        ):
            assert client.settings("q") == replace(settings, max_attempts=12, ttl=None, copy_to=[])
            for stats in (client.stats("q"), *client.queues()):
                assert (stats.claimed, stats.published) == (1, 0)
            assert [each.prefetch for each in client.consumers("q")] == [0]
            assert [(each.claimed, each.lag) for each in client.readers()] == [(1, 0)]
            assert client.compact().before_bytes == 0


@pytest.mark.parametrize("sdk", ["released", "this"])
def test_an_sdk_skips_fields_that_it_does_not_know(released, sdk):
    program = """if True:
        import sys, headrace
        with headrace.connect(sys.argv[1]) as c, c.subscribe("q", prefetch=7):
            print(c.settings("q").lease, c.stats("q").claimed, c.queues()[0].name, end=" ")
            print(c.consumers("q")[0].prefetch, c.readers()[0].lag, c.compact().after_bytes >= 0)
    """

    def with_another_field(header):
        return b"%%%d\r\n$6\r\nnew_ms\r\n:1\r\n" % (int(header[1]) + 1)

    python = released.python if sdk == "released" else sys.executable
    with Broker() as broker:
        add_reader(broker, "q")
        with rewritten(broker, rb"%(\d+)\r\n", with_another_field) as url:
            printed = subprocess.check_output([python, "-I", "-c", program, url], timeout=100)
    assert printed.split() == b"30.0 1 q 7 1 True".split()
