"""grpc-js, in the version that the Node client's lock file pins."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.network.support import certificates, has_tls, program
from tests.support import ROOT, unavailable

pytestmark = pytest.mark.slow

MODULES = ROOT / "clients/node/node_modules"
PROTO = ROOT / "src/headrace/protocols/compat/messager/messager.proto"
SCRIPT = Path(__file__).with_name("grpc_js_client.cjs")


@pytest.fixture
def play(broker, queue):
    if not (MODULES / "@grpc/grpc-js").exists():
        unavailable("grpc-js is missing")

    def run(scenario):
        command = [program("node"), SCRIPT, scenario, PROTO, broker.grpc_addr, queue]
        command += [certificates().ca] if has_tls(broker) else []
        variables = {**os.environ, "NODE_PATH": str(MODULES)}
        return json.loads(subprocess.check_output(command, env=variables, timeout=60))

    return run


@pytest.mark.parametrize("scenario", ["large", "gzip"])
def test_a_message_goes_both_ways(play, client, queue, scenario):
    assert play(scenario) is True
    assert client.stats(queue).acked == 1


def test_a_deadline_ends_a_subscription_and_returns_its_message(play):
    assert play("deadline") == ["DEADLINE_EXCEEDED", "a"]


def test_cancelling_does_too(play):
    assert play("cancel") == ["CANCELLED", "a"]


def test_5000_publishes_at_once(play, client, queue):
    assert play("many") == client.stats(queue).ready == 5000


def test_a_consumer_that_stops_reading_holds_up_only_its_own_call(play):
    assert play("unread") == [*range(200)]
