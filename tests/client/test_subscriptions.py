"""What a subscription holds, and when it lets go."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import eventually


def waiting(client, queue):
    return [(each.body, each.attempt) for each in client.browse(queue).messages]


@pytest.fixture
def backlog(client, queue):
    client.publish_many(queue, [b"a", b"b", b"c"])


@pytest.mark.usefixtures("backlog")
def test_leaving_the_loop_gives_back_the_prefetched_and_keeps_the_one_in_hand(client, queue):
    for message in client.subscribe(queue):  # noqa: B007
        break
    assert waiting(client, queue) == [(b"b", 1), (b"c", 1)]
    assert client.consumers(queue) == []
    message.ack()


@pytest.mark.usefixtures("backlog")
def test_closing_spends_an_attempt_only_of_what_was_taken(client, queue):
    with client.subscribe(queue) as subscription:
        next(subscription)
    assert waiting(client, queue) == [(b"a", 2), (b"b", 1), (b"c", 1)]
    assert subscription.get() is None


def test_closing_the_client_ends_a_loop_on_another_thread(client, queue):
    with ThreadPoolExecutor() as threads:
        loop = threads.submit(list, client.subscribe(queue))
        client.close()
        assert loop.result(20) == []


def test_one_thread_that_leaves_its_loop_does_not_strand_another(client, queue):
    client.publish(queue, b"a")
    with ThreadPoolExecutor() as threads, client.subscribe(queue) as subscription:
        for message in subscription:
            message.ack()
            other = threads.submit(subscription.get, 10)
            eventually(lambda: subscription._stream.buffer._waiters)
            break
        client.publish(queue, b"b")
        assert other.result().body == b"b"


@pytest.mark.usefixtures("backlog")
def test_a_neglected_subscription_steps_aside_until_the_app_returns(client, queue):
    with client.subscribe(queue, lease=1) as subscription:
        eventually(lambda: client.stats(queue).ready == 3)
        assert waiting(client, queue) == [(b"a", 1), (b"b", 1), (b"c", 1)]
        assert subscription.get(20).body == b"a"


@pytest.mark.usefixtures("backlog")
def test_a_program_that_just_ends_spends_no_attempts(broker, client, queue):
    program = f"import headrace; next(headrace.connect({broker.url!r}).subscribe({queue!r})).ack()"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert waiting(client, queue) == [(b"b", 1), (b"c", 1)]


FORKING = """
import os, sys, headrace
subscription = headrace.connect(sys.argv[1]).subscribe(sys.argv[2], lease=3600)
held = next(subscription)
if os.fork():
    os._exit(0)
try:
    subscription.get()
except headrace.HeadraceError as error:
    print(error, flush=True)
sys.stdin.read()
"""


def test_a_forked_child_does_not_keep_its_parents_messages(broker, client, queue, spawn):
    client.publish(queue, b"a")
    command = [sys.executable, "-c", FORKING, broker.url, queue]
    parent = spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with parent.stdin, parent.stdout:
        assert b"subscribe in the child" in parent.stdout.readline()
        assert eventually(lambda: waiting(client, queue)) == [(b"a", 2)]
