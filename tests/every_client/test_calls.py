"""Each call of each client, checked through the Python SDK or by what comes back."""

import time
from datetime import timedelta

import pytest

from tests.every_client.drivers import Refusal, outgoing, receipts, texts
from tests.support import bodies, eventually
from tests.worker.support import dead_letters

pytestmark = pytest.mark.slow

HOUR_MS = 3_600_000


def refusal(action, **arguments):
    with pytest.raises(Refusal) as raised:
        action(**arguments)
    return raised.value


def test_a_message_arrives_as_it_was_published(driver, queue):
    content = {"headers": {"trace": "é\r\n", "empty": ""}, "key": "客户", "priority": 7}
    body = bytes(range(256)) * 4096
    first = driver.publish(queue=queue, message=outgoing(body, ttl_ms=HOUR_MS, **content))
    second = driver.publish(queue=queue, message=outgoing(""))
    [full], [bare] = (driver.receive(queue=queue) for _ in range(2))

    published_at_ms = full["published_at_ms"]
    assert abs(published_at_ms - 1000 * time.time()) < 300_000
    counts = {"attempt": 1, "deliveries": 1, "deferrals": 0, "redrives": 0}
    expected = outgoing(body, id=first["id"], queue=queue, **content, **counts)
    assert full.items() >= (expected | {"expires_at_ms": published_at_ms + HOUR_MS}).items()
    absent = dict.fromkeys(["key", "due_at_ms", "expires_at_ms"])
    assert bare.items() >= outgoing("", id=second["id"], headers={}, priority=0, **absent).items()


def test_a_delay_and_a_time_hold_a_message_back(driver, client, queue):
    at_ms = 1000 * int(time.time()) + HOUR_MS + 123
    driver.publish(queue=queue, message=outgoing("at", at_ms=at_ms))
    driver.publish(queue=queue, message=outgoing("delay", delay_ms=2 * HOUR_MS))
    assert driver.receive(queue=queue) == []
    timed, delayed = client.browse(queue, "delayed").messages
    assert round(1000 * timed.due_at.timestamp()) == at_ms
    assert delayed.due_at - delayed.published_at == timedelta(hours=2)


@pytest.mark.parametrize("option", ["dedup_id", "unique", "job_id"])
def test_a_repeat_stores_nothing_and_says_so(driver, client, queue, option):
    named = outgoing("named", **{option: "7"})
    first = driver.publish(queue=queue, message=named)
    repeat = {"id": first["id"], "duplicate": True}
    assert not first["duplicate"]
    assert driver.publish(queue=queue, message=named) == repeat
    plain, again = driver.publish_many(queue=queue, messages=[outgoing("plain"), named])
    assert (plain["duplicate"], again) == (False, repeat)
    assert bodies(client.receive(queue, 10)) == [b"named", b"plain"]


def test_a_batch_keeps_its_order_and_each_messages_options(driver, queue):
    batch = [outgoing(f"{n}", **({"key": f"k{n}"} if n % 3 else {})) for n in range(1500)]
    ids = [each["id"] for each in driver.publish_many(queue=queue, messages=batch)]
    messages = driver.receive(queue=queue, max=2000)
    assert [(each["id"], each["body"], each["key"]) for each in messages] == [
        (id, each["body"], each.get("key")) for id, each in zip(ids, batch, strict=True)
    ]
    driver.settle(how="ack", receipts=receipts(messages)[::-2])
    assert driver.stats(queue=queue) == [0, 750, 0, 0, 1500, 750]
    assert driver.publish_many(queue=queue, messages=[]) == []
    driver.settle(how="ack", receipts=[])


def test_a_refusal_has_its_code_and_stores_nothing(driver, client, queue):
    client.configure(queue, max_depth=2)
    full = refusal(driver.publish_many, queue=queue, messages=[outgoing("x")] * 3)
    assert (full.code, queue in str(full)) == ("queue_full", True)
    for name, options in (queue, {"priority": 10}), (queue, {"delay_ms": -1}), ("a\n", {}):
        wrong = refusal(driver.publish, queue=name, message=outgoing("x", **options))
        assert wrong.code == "invalid_argument"
    assert refusal(driver.take, queue=queue, id="missing").code == "not_found"
    assert client.stats(queue).published == 0


def test_a_topic_reaches_the_queues_that_are_bound(driver, client, queue):
    driver.bind(queue=queue, pattern=f"{queue}.*")
    topic = {"routing_key": f"{queue}.paid", "message": outgoing("x", key="k")}
    assert driver.publish_topic(**topic) == {queue: client.receive(queue)[0].id}
    assert [driver.unbind(queue=queue, pattern=f"{queue}.*") for _ in range(2)] == [True, False]
    assert refusal(driver.publish_topic, **topic).code == "unroutable"
    assert driver.purge(queue=queue) == 1


def test_a_receive_waits_for_a_message(driver, client, queue):
    assert driver.receive(queue=queue, wait_ms=50) == []
    client.publish(queue, "later", delay=0.3)
    assert texts(driver.receive(queue=queue, wait_ms=60_000)) == ["later"]


def test_a_wait_may_outlast_the_timeout(driver, broker, queue):
    driver.connect(url=broker.url, timeout_ms=1000, retry_for_ms=0)
    assert driver.receive(queue=queue, wait_ms=1500) == []


@pytest.mark.parametrize("count", [1, 2])
def test_every_way_to_settle(driver, client, queue, count):
    def settle(how, **options):
        messages = driver.receive(queue=queue, max=count, wait_ms=30_000)
        driver.settle(how=how, receipts=receipts(messages), **options)
        return texts(messages), messages[0]["attempt"], messages[0]["deferrals"]

    front, back = ["a"] * count, ["b"] * count
    client.configure(queue, backoff="1h")
    client.publish_many(queue, front + back)
    assert settle("release") == (front, 1, 0)
    assert settle("nack", error="first", delay_ms=0) == (front, 1, 0)
    assert settle("release", back=True) == (front, 2, 0)
    assert settle("reject", reason="never") == (back, 1, 0)
    assert settle("release", delay_ms=1) == (front, 2, 0)
    assert settle("nack", error="second") == (front, 2, 1)
    assert driver.stats(queue=queue) == [0, 0, count, count, 2 * count, 0]
    assert dead_letters(client, queue, "reason") == {"b": "never"}


def test_a_lease_can_be_extended_and_a_lost_one_is_named(driver, client, queue):
    ids = client.publish_many(queue, list("abcd"))
    messages = driver.receive(queue=queue, max=4, lease_ms=HOUR_MS)
    driver.settle(how="extend", receipts=receipts(messages[1:3]), lease_ms=1)
    eventually(lambda: client.stats(queue).leased == 2)
    lost = refusal(driver.settle, how="ack", receipts=receipts(messages))
    assert (lost.code, lost.ids) == ("lease_lost", ids[1:3])
    assert client.stats(queue).acked == 2
    assert refusal(driver.settle, how="ack", receipts=receipts(messages[:1])).ids == ids[:1]


def test_a_message_can_be_taken_out_of_turn(driver, client, queue):
    ids = client.publish_many(queue, ["a", "b"])
    client.ack(driver.take(queue=queue, id=ids[1])["receipt"])
    assert bodies(client.receive(queue, 2)) == [b"a"]


def test_settings_keep_a_key_in_order(driver, client, queue):
    changes = {"key_concurrency": 1, "fair": True, "copy_to": [f"{queue}-a", f"{queue}-b"]}
    changes["max_depth"] = 1
    driver.configure(queue=queue, lease_ms=90_500, **changes)
    settings = client.settings(queue)
    assert {name: getattr(settings, name) for name in changes} == changes
    assert settings.lease == 90.5
    driver.configure(queue=queue, lease_ms=90_500, **changes | {"copy_to": [], "max_depth": None})
    assert (client.settings(queue).copy_to, client.settings(queue).max_depth) == ([], None)

    driver.publish_many(queue=queue, messages=[outgoing(body, key="k") for body in "abc"])
    first = driver.receive(queue=queue, max=3)
    assert (texts(first), driver.receive(queue=queue)) == (["a"], [])
    driver.settle(how="ack", receipts=receipts(first))
    assert texts(driver.receive(queue=queue, max=3, consecutive=True)) == ["b", "c"]


def test_an_ack_publishes_and_keeps_a_result_or_does_nothing(driver, client, queue):
    client.configure(queue, keep_results="1h")
    client.configure(following := f"{queue}-next", max_depth=1)
    id = driver.publish(queue=queue, message=outgoing("x", job_id="job"))["id"]
    [receipt] = receipts(driver.receive(queue=queue))
    driver.progress(receipt=receipt, text="40 of 200")
    step = [following, outgoing("next", key="k")]
    full = refusal(driver.complete, receipt=receipt, result="", publish=[step] * 2)
    assert full.code == "queue_full"
    known = {"id": id, "attempt": 1, "reason": None}
    running = {"state": "running", "progress": "40 of 200", "result": None}
    assert driver.track(queue=queue, id="job", wait_ms=20) == known | running

    driver.complete(receipt=receipt, result="ff00", publish=[step])
    done = {"state": "done", "progress": None, "result": "ff00"}
    assert driver.track(queue=queue, id="job", wait_ms=60_000) == known | done
    assert refusal(driver.complete, receipt=receipt, result="", publish=[]).ids == [id]
    assert [(each.body, each.key) for each in client.receive(following, 5)] == [(b"next", "k")]


def test_a_waiting_message_can_be_cancelled(driver, client, queue):
    client.configure(queue, keep_results="1h")
    id = client.publish(queue, "x")
    assert [driver.cancel(queue=queue, id=id) for _ in range(2)] == [True, False]
    assert driver.track(queue=queue, id=id)["reason"] == "cancelled"
    assert driver.track(queue=queue, id="other")["state"] == "unknown"


def test_schedules(driver, queue):
    nightly = {"cron": "0 2 29 2 *", "timezone": "Europe/Berlin"}
    driver.schedule(queue=queue, name="nightly", message=outgoing("n"), **nightly)
    driver.schedule(queue=queue, name="often", message=outgoing("o", key="k"), every_ms=1000)
    assert driver.schedules(queue=queue) == [
        ["nightly", *nightly.values(), None],
        ["often", None, None, 1000],
    ]
    assert driver.receive(queue=queue, wait_ms=30_000)[0]["key"] == "k"
    assert [driver.unschedule(queue=queue, name="often") for _ in range(2)] == [True, False]


def test_many_callers_share_one_client(driver, client, queue):
    ids = driver.publish_at_once(queue=queue, threads=80, each=5)
    stored = {each.id: each.body.decode() for each in client.receive(queue, 1000)}
    assert stored == {ids[thread][n]: f"{thread}-{n}" for thread in range(80) for n in range(5)}


@pytest.mark.parametrize("option", ["key", "dedup_id", "unique", "job_id"])
def test_text_that_is_cut_inside_a_character_names_no_message(driver, client, queue, option):
    """With that half replaced, two different names would become one."""
    message = outgoing("x", **{option: "a\ud83d"})
    assert refusal(driver.publish, queue=queue, message=message).code == "invalid_argument"
    driver.publish(queue=queue, message=outgoing("x", **{option: "a\N{GRINNING FACE}"}))
    assert client.stats(queue).published == 1
