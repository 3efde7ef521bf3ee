"""The broker as a process: signals and logs."""

import json
import os
import signal

import pytest

import headrace
from headrace.testing import Broker
from tests.support import adds_up, bodies, eventually


@pytest.fixture
def patient():
    with Broker(shutdown_timeout="1h") as broker:
        yield broker


def send_and_await(broker, number, event):
    os.kill(broker.pid, number)
    eventually(lambda: f'"event": "{event}"' in broker.log)


def exit_status(broker):
    """Once it has ended by itself."""
    return broker._process.wait(30)


def test_sigterm_refuses_publishes_stops_delivering_and_waits_for_acks(patient, dial):
    with patient.connect(retry_for=0) as client:
        ids = client.publish_many("q", [b"pushed", b"received", b"waiting"])
        subscriber = dial(patient)
        subscriber("HELLO 3")
        subscriber("HR.SUBSCRIBE q")
        [pushed], [received] = subscriber.read()[2], client.receive("q")
        send_and_await(patient, signal.SIGTERM, "draining")

        with pytest.raises(headrace.ShuttingDown):
            client.publish("q", b"late")
        assert subscriber("PUBLISH q late").startswith("-SHUTTING_DOWN ")
        assert subscriber("HR.ACK", pushed["receipt"]) == "OK"
        assert client.receive("q") == []
        with pytest.raises(headrace.ShuttingDown):
            client.take("q", ids[2])
        received.ack()

        assert (exit_status(patient), subscriber.read_to_end()) == (0, [])
        patient.start()
        assert bodies(client.receive("q", 9)) == [b"waiting"]


def test_a_second_signal_cuts_the_wait_short(patient):
    with patient.connect() as client:
        client.publish("q", b"x")
        client.receive("q", lease=3600)
    send_and_await(patient, signal.SIGINT, "draining")
    assert patient.stop() == 0


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGKILL"])
def test_messages_in_every_state_return_after(dial, name):
    with Broker(shutdown_timeout="10ms") as broker, broker.connect() as client:
        client.publish_many("q", [b"acked", b"dead", b"leased", b"pushed", b"claimed", b"ready"])
        client.publish("q", b"delayed", delay=3600)
        acked, dead, leased = client.receive("q", 3, lease=3600)
        acked.ack()
        dead.reject()
        subscriber = dial(broker)
        subscriber("HR.SUBSCRIBE q")
        dial(broker)("HR.CLAIM q lake 0 0 me MAX 1")

        os.kill(broker.pid, signal.Signals[name])
        assert exit_status(broker) == (-9 if name == "SIGKILL" else 0)
        broker.start()

        for state in ("delayed", "leased", "claimed"):
            assert bodies(client.browse("q", state).messages) == [state.encode()]
        assert bodies(client.browse("q.dlq").messages) == [b"dead"]
        ready = client.receive("q", 9)
        assert [(each.body, each.attempt) for each in ready] == [(b"pushed", 1), (b"ready", 1)]
        leased.ack()
        assert adds_up(client.stats("q"))


def test_logs_are_json_and_hold_no_bodies(own_broker, dial):
    say = dial(own_broker)
    say("PUBLISH q top-secret")
    say("HR.PUBLISH q top-secret top-secret")
    say("HR.HEARTBEAT 10ms")
    say.read_to_end()
    own_broker.stop()
    lines = [json.loads(line) for line in own_broker.log.splitlines()]
    assert [(line["level"], line["event"]) for line in lines] == [
        ("info", "ready"),
        ("warning", "dropped a silent connection"),
        ("info", "draining"),
        ("info", "stopped"),
    ]
    assert "secret" not in own_broker.log
