"""Each client's worker, and so its subscriptions."""

import re
import signal

import pytest

from headrace import Outgoing
from tests.every_client.drivers import LANGUAGES, driving
from tests.support import bodies, eventually
from tests.worker.support import dead_letters, until_empty

pytestmark = pytest.mark.slow


def doing(action, body=None):
    return Outgoing(body or action, {"do": action})


def let_pass(client, queue, seconds):
    """By the broker's clock."""
    client.publish(f"{queue}-clock", "tick", delay=seconds)
    client.ack(client.receive(f"{queue}-clock", wait=60))


def test_returning_acks_and_throwing_spends_an_attempt(driver, client, queue):
    client.configure(queue, max_attempts=2, backoff=0)
    client.publish_many(queue, [doing("fail"), doing("reject"), "plain"])
    driver.work(queue=queue, concurrency=1, prefetch=1)
    stats = until_empty(client, queue)
    assert (stats.acked, stats.dead, stats.retried) == (1, 2, 1)
    assert driver.runs() == [["fail", 1], ["fail", 2], ["reject", 1], ["plain", 1]]
    assert dead_letters(client, queue)["fail"].endswith(": no stock")
    assert "river" in dead_letters(client, queue, "traceback")["fail"]
    assert dead_letters(client, queue, "reason")["reject"] == "never"


def test_one_handler_at_a_time_keeps_the_order(driver, client, queue):
    client.publish_many(queue, numbers := [str(n) for n in range(2000)])
    driver.work(queue=queue, concurrency=1, prefetch=100)
    until_empty(client, queue)
    assert driver.runs() == [[each, 1] for each in numbers]


def test_no_lease_runs_out_while_messages_run_and_wait(driver, client, queue):
    client.publish_many(queue, [doing("hold", str(n)) for n in range(7)])
    driver.work(queue=queue, concurrency=2, prefetch=5, lease_ms=1500)
    eventually(lambda: len(driver.runs()) == 2)
    let_pass(client, queue, 3.2)
    stats = client.stats(queue)
    # A client may renew the three that wait, or give them back.
    assert (len(driver.runs()), stats.delivered, stats.retried) == (2, 5, 0)
    driver.let_go()
    until_empty(client, queue)
    assert sorted(driver.runs()) == [[str(n), 1] for n in range(7)]


def test_a_stop_finishes_what_runs_and_spends_no_attempt_of_the_rest(driver, client, queue):
    client.configure(queue, max_attempts=1)
    client.publish_many(queue, [doing("hold"), *"abcde"])
    driver.work(queue=queue, concurrency=1, prefetch=4)
    eventually(lambda: driver.runs() and client.stats(queue).leased == 4)
    driver.stop()
    eventually(lambda: client.stats(queue).leased == 1)
    driver.let_go()
    driver.join()
    stats = client.stats(queue)
    assert (stats.acked, stats.ready, stats.retried, stats.dead, stats.consumers) == (1, 5, 0, 0, 0)


def test_a_handler_can_stop_its_worker(driver, client, queue):
    client.publish(queue, "stop", {"do": "stop"})
    driver.work(queue=queue, concurrency=1, prefetch=1)
    driver.join()
    assert client.stats(queue).acked == 1


def test_a_handler_that_takes_too_long_is_nacked(driver, client, queue):
    client.configure(queue, max_attempts=1)
    client.publish_many(queue, [doing("hold")])
    driver.work(queue=queue, concurrency=1, prefetch=1, timeout_ms=200)
    eventually(lambda: client.stats(queue).dead)
    assert re.search("timed out|timeout", dead_letters(client, queue)["hold"])
    driver.let_go()
    client.publish(queue, "next")
    assert until_empty(client, queue).acked == 1


def test_a_retry_does_not_wait_for_a_run_that_has_timed_out(driver, client, queue):
    client.configure(queue, max_attempts=2, backoff=0)
    client.publish_many(queue, [doing("hold")])
    driver.work(queue=queue, concurrency=2, prefetch=2, timeout_ms=200)
    eventually(lambda: client.stats(queue).dead)
    assert driver.runs() == [["hold", 1], ["hold", 2]]


def test_an_ack_that_publishes_waits_for_room_past_the_timeout(driver, client, queue):
    client.configure(following := f"{queue}-next", max_depth=1)
    client.publish(following, "first")
    client.publish_many(queue, [doing("chain", following)])
    driver.work(queue=queue, concurrency=1, prefetch=1, timeout_ms=1000)
    eventually(driver.runs)
    let_pass(client, queue, 1.5)
    client.ack(client.receive(following))
    stats = until_empty(client, queue)
    assert (stats.acked, stats.delivered) == (1, 1)
    assert bodies(client.receive(following)) == [b"next"]


def test_a_handler_that_catches_the_refusal_of_its_ack_is_not_acked(driver, client, queue):
    client.configure(queue, max_attempts=1)
    client.publish_many(queue, [doing("try_chain", "two\nlines")])
    driver.work(queue=queue, concurrency=1, prefetch=1)
    stats = until_empty(client, queue)
    assert (stats.acked, stats.dead) == (0, 1)
    assert "contains a control character" in dead_letters(client, queue)["two\nlines"]


@pytest.mark.parametrize("action", ["chain", "try_chain"])
def test_a_stop_gives_back_a_message_whose_ack_waits_for_room(driver, client, queue, action):
    client.configure(following := f"{queue}-next", max_depth=1)
    client.publish(following, "first")
    client.publish_many(queue, [doing(action, following)])
    driver.work(queue=queue, concurrency=1, prefetch=1)
    eventually(driver.runs)
    driver.stop()
    driver.join()
    stats = client.stats(queue)
    assert (stats.ready, stats.retried) == (1, 0)


def test_a_frozen_worker_does_not_run_what_others_have_done(driver, client, queue):
    client.configure(queue, backoff=0)
    client.publish_many(queue, [doing("hold"), "a", "b"])
    driver.work(queue=queue, concurrency=1, prefetch=3, lease_ms=1000)
    eventually(lambda: driver.runs() and client.stats(queue).leased == 3)
    client.pause(queue)
    driver.process.send_signal(signal.SIGSTOP)
    try:
        eventually(lambda: client.stats(queue).ready == 3)
        client.purge(queue)
    finally:
        driver.process.send_signal(signal.SIGCONT)
    driver.let_go()
    client.resume(queue)
    client.publish(queue, "new")
    until_empty(client, queue)
    assert driver.runs() == [["hold", 1], ["new", 1]]


# The Python driver's worker is not on its main thread; tests/worker has its signals.
@pytest.mark.parametrize("language", LANGUAGES[1:])
def test_sigterm_ends_a_worker_cleanly(language, broker, client, queue):
    client.configure(queue, max_attempts=1)
    client.publish_many(queue, [doing("hold"), *"abc"])
    with driving(language) as driver:
        driver.connect(url=broker.url)
        driver.work(queue=queue, concurrency=1, prefetch=4)
        eventually(lambda: driver.runs() and client.stats(queue).leased == 4)
        driver.process.terminate()
        eventually(lambda: client.stats(queue).leased == 1)
        driver.process.stdin.write(b'{"do": "let_go"}\n')
        driver.process.stdin.flush()
        eventually(lambda: client.stats(queue).acked)
        stats = client.stats(queue)
        assert (stats.acked, stats.ready, stats.dead) == (1, 3, 0)
