"""What is particular to Java: its programs must end, whatever their threads are doing."""

import subprocess

import pytest

from tests.every_client.drivers import java_class_path
from tests.proxy import Proxy
from tests.support import port_of
from tests.worker.support import dead_letters

pytestmark = pytest.mark.slow


def run(program, url, queue):
    command = ["java", "-cp", java_class_path(), "headrace.Endings", program, url, queue]
    return subprocess.run(command, timeout=60, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("program", "status", "acked", "error"),
    [
        ("exit", 3, 0, "had not ended"),
        ("timeout", 0, 0, "timed out"),
        ("drain", 0, 0, "had not ended"),
        ("each_other", 0, 2, ""),
        ("long_poll", 0, 0, ""),
    ],
)
def test_a_program_ends(broker, client, queue, program, status, acked, error):
    client.configure(queue, max_attempts=1)
    client.publish(queue, "x")
    assert run(program, broker.url, queue).returncode == status
    assert (client.stats(queue).acked, client.stats(queue).dead) == (acked, bool(error))
    assert error in dead_letters(client, queue).get("x", "")


def test_a_publish_that_is_stored_does_not_fail_because_its_client_closes(broker, client, queue):
    with Proxy(port_of(broker)) as link:
        link.lose_reply_to, link.losses_left = b"HR.PUBLISH", 6
        printed = run("in_doubt", link.url, queue).stdout
    assert [each.id for each in client.receive(queue, 10)] == [printed]
