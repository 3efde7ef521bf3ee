"""Real processes in trouble: a slow start, a message that kills its worker, awkward names."""

import subprocess
import threading
from contextlib import suppress
from urllib.parse import quote

import httpx
import pytest

from headrace.testing import Broker
from tests.clients import Rpc, web
from tests.raw import pack
from tests.support import HEADRACE, bodies, eventually

pytestmark = pytest.mark.slow

FRAGILE_WORKER = """
import os, headrace

worker = headrace.Worker()

@worker.handler({queue!r}, prefetch={prefetch})
def handle(message):
    if message.body == b"poison":
        os._exit(9)
"""
NAMES = ["a-b", "A", "a", "a/b", "..", " a b ", "größe", "队列", "é" * 100]


def test_a_long_recovery_is_alive_at_once_and_shows_its_progress(own_broker, dial):
    say = dial(own_broker)
    options = [word for n in range(10_000) for word in ("FOR", n, "PRIORITY", n % 2)]
    for _ in range(15):
        say.socket.sendall(pack("HR.PUBLISH_MANY", "q", 10_000, *[b"x"] * 10_000, *options))
        assert len(say.read()) == 10_000
    own_broker.kill()
    starting, percents = threading.Thread(target=own_broker.start), set()

    def is_ready():
        with suppress(httpx.TransportError):
            assert http.get("/healthz").status_code == 200
            report = http.get("/readyz").json()
            percents.add(report.get("percent"))
            return report["status"] == "ready"

    with web(own_broker) as http:
        starting.start()
        eventually(is_ready, timeout=120)
        starting.join()
        assert http.get("/v1/queues/q").json()["ready"] == 150_000
    assert len(percents - {None, 0}) >= 3
    assert max(percents - {None}) <= 100


@pytest.mark.parametrize("prefetch", [1, 10])
def test_only_the_message_that_kills_its_worker_is_dead_lettered(
    broker, client, queue, spawn, tmp_path, prefetch
):
    (tmp_path / "app.py").write_text(FRAGILE_WORKER.format(queue=queue, prefetch=prefetch))
    client.configure(queue, max_attempts=3)
    client.publish_many(queue, [b"good"] * 4 + [b"poison"] + [b"good"] * 5)
    command = [*HEADRACE, "worker", "app:worker", "--url", broker.url]
    for _ in range(10):
        worker = spawn(command, cwd=tmp_path, stderr=subprocess.DEVNULL)
        eventually(lambda at=worker: at.poll() or not client.stats(queue).depth)
        if not client.stats(queue).depth:
            break
    [dead] = client.browse(queue + ".dlq").messages
    assert (dead.body, client.stats(queue).acked) == (b"poison", 9)
    assert (dead.headers["headrace-reason"], dead.headers["headrace-attempts"]) == (
        "max_attempts",
        "3",
    )
    assert "the consumer was lost" in dead.headers["headrace-error"]


def test_awkward_names_work_in_every_protocol_across_a_restart(dial):
    with Broker() as broker, broker.connect() as client:
        with web(broker) as http, Rpc(broker) as rpc:
            for name in NAMES:
                escaped = quote(name, safe="").replace(".", "%2E")  # httpx would resolve `..`.
                client.publish(name, b"sdk")
                assert dial(broker)("PUBLISH", name, "resp") == "OK"
                http.post(f"/v1/queues/{escaped}/messages", content=b"rest").raise_for_status()
                http.post(f"/messages/{escaped}", content=b"vfmp").raise_for_status()
                http.post(f"/publish/{escaped}", content=b"miniqueue").raise_for_status()
                rpc("Publish", queue=name, payload=b"messager")
                client.receive(name)[0].reject()
        broker.restart()
        with Rpc(broker) as rpc:
            for name in NAMES:
                assert bodies(rpc.consume(name)) == [
                    b"resp",
                    b"rest",
                    b"vfmp",
                    b"miniqueue",
                    b"messager",
                ]
                assert bodies(client.receive(name + ".dlq")) == [b"sdk"]
