"""Requests that overlap."""

import json
from contextlib import suppress

import pytest

from tests.sqs.conformance.differences import Difference
from tests.sqs.conformance.errors import (
    NO_QUEUE,
)
from tests.sqs.conformance.support import (
    bodies,
    change,
    counts,
    delete,
    receive,
    send,
    send_all,
)
from tests.sqs.support import attributes_of, create


@pytest.fixture
def start_poll(sqs, url, threads):
    def start(seconds=20):
        poll = threads.submit(receive, sqs, url, WaitTimeSeconds=seconds)
        with pytest.raises(TimeoutError):
            poll.result(0.5)
        return poll

    return start


def test_equal_creations_all_succeed(sqs, queue, threads):
    urls = set(threads.map(lambda _: create(sqs, queue, DelaySeconds=5), range(8)))
    assert [attributes_of(sqs, url)["DelaySeconds"] for url in urls] == ["5"]


def test_of_unequal_creations_one_succeeds(sqs, fails, queue, threads):
    tries = [threads.submit(create, sqs, queue, DelaySeconds=n) for n in range(1, 9)]
    [winner] = [each for each in tries if not each.exception()]
    assert attributes_of(sqs, winner.result())["DelaySeconds"] == str(tries.index(winner) + 1)
    for loser in set(tries) - {winner}:
        with fails("QueueNameExists"):
            loser.result()


def test_no_tag_is_lost(sqs, url, threads):
    tags = {str(n): "x" for n in range(16)}
    list(threads.map(lambda key: sqs.tag_queue(QueueUrl=url, Tags={key: "x"}), tags))
    assert sqs.list_queue_tags(QueueUrl=url)["Tags"] == tags


def test_tags_never_pass_their_limit(sqs, differs, url, threads):
    sets = [{f"{letter}{n}": "x" for n in range(20)} for letter in "abcdef"]
    tries = [threads.submit(sqs.tag_queue, QueueUrl=url, Tags=tags) for tags in sets]
    with differs(Difference.CHECKS):
        assert sum(not each.exception() for each in tries) == 2
        assert len(sqs.list_queue_tags(QueueUrl=url)["Tags"]) == 40


def test_no_permission_is_lost(sqs, differs, url, threads):
    given = {"QueueUrl": url, "AWSAccountIds": ["111122223333"], "Actions": ["*"]}
    list(threads.map(lambda label: sqs.add_permission(Label=label, **given), "abcdefgh"))
    with differs(Difference.PERMISSIONS):
        statements = json.loads(attributes_of(sqs, url)["Policy"])["Statement"]
        assert sorted(each["Sid"] for each in statements) == list("abcdefgh")


def test_duplicates_leave_one_message(sqs, fifo, threads):
    list(threads.map(lambda _: send(sqs, fifo, group="g"), range(8)))
    assert counts(sqs, fifo) == (1, 0, 0)


def test_consumers_never_share_a_message(sqs, url, threads):
    send_all(sqs, url, "abcdefghij")
    taken = threads.map(lambda _: bodies(receive(sqs, url, 2)), range(8))
    assert sorted(body for some in taken for body in some) == list("abcdefghij")


def test_an_old_receipt_deletes_nothing_of_a_queue_that_is_made_again(sqs, queue, url):
    send(sqs, url)
    [old] = receive(sqs, url)
    sqs.delete_queue(QueueUrl=url)
    send(sqs, create(sqs, queue))
    receive(sqs, url)
    with suppress(sqs.exceptions.ReceiptHandleIsInvalid):
        delete(sqs, url, old)
    assert counts(sqs, url) == (0, 1, 0)


@pytest.mark.slow
def test_a_poll_ends_empty_and_leaves_its_queue_deleted(
    sqs, fails, differs, queue, url, start_poll
):
    poll = start_poll(2)
    sqs.delete_queue(QueueUrl=url)
    with differs(Difference.DELETION):
        assert poll.result() == []
    sqs.close()  # ElasticMQ may hang up on the connection of a poll that has failed.
    with fails(NO_QUEUE):
        sqs.get_queue_url(QueueName=queue)


@pytest.mark.slow
def test_a_poll_outlasts_a_change_and_a_purge(sqs, url, start_poll):
    poll = start_poll()
    change(sqs, url, VisibilityTimeout=600)
    sqs.tag_queue(QueueUrl=url, Tags={"a": "b"})
    sqs.purge_queue(QueueUrl=url)
    send(sqs, url)
    assert bodies(poll.result()) == ["x"]
    assert counts(sqs, url) == (0, 1, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(0, 600), (600, 0)])
def test_a_poll_hides_its_message_for_the_timeout_that_it_began_with(
    sqs, differs, url, start_poll, before, after
):
    change(sqs, url, VisibilityTimeout=before)
    poll = start_poll()
    change(sqs, url, VisibilityTimeout=after)
    send(sqs, url)
    assert bodies(poll.result()) == ["x"]
    with differs(Difference.ATTRIBUTES):
        assert len(receive(sqs, url, 1)) == (before == 0)
