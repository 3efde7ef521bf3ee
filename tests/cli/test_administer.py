"""The commands that look at queues and change them."""

import json
import re

import pytest

from tests import support


def table(text):
    return [re.split(r" {2,}", line.strip()) for line in text.splitlines()]


def test_queues_is_a_table_or_json(own_broker):
    assert support.succeed("queues", url=own_broker.url).startswith("No queues yet.")
    with own_broker.connect() as client:
        client.publish_many("[red]q", [b"x"] * 1025)
        client.receive("[red]q")
        client.pause("[red]q")
    headings, row = table(support.succeed("queues", "--url", own_broker.url))
    assert headings[:3] + headings[-2:] == ["QUEUE", "READY", "LEASED", "SIZE", "OLDEST"]
    assert row[:-1] == ["[red]q (paused)", "1,024", "1", "0", "0", "0", "0", "0", "1 KiB"]
    [stats] = json.loads(support.succeed("queues", "--json", url=own_broker.url))
    assert (stats["name"], stats["ready"], stats["paused"]) == ("[red]q", 1024, True)


def test_peek_shows_bodies_harmlessly_and_leases_nothing(succeed, client, queue):
    ids = client.publish_many(queue, [b"\x1b[2J\n\xff", b"second"])
    _, row = table(succeed("peek", queue, "--limit", 1))
    assert (row[0], row[-1]) == (ids[0], r"\x1b[2J\n\xff")
    [found] = json.loads(succeed("peek", queue, "--id", ids[1], "--json"))
    assert found["body"] == "second"
    assert "It holds 2 in other states" in succeed("peek", queue, "--state", "leased")


def test_dead_letters_are_seen_with_their_reason_and_redriven(succeed, client, queue):
    ids = client.publish_many(queue, [b"a", b"b", b"c"])
    client.reject(client.receive(queue, 3), "unwanted")
    assert table(succeed("peek", f"{queue}.dlq"))[1][-2:] == ["unwanted", "a"]
    assert succeed("redrive", queue, "--id", ids[2]) == f"Moved 1 dead letter back to {queue}.\n"
    rest = json.loads(succeed("redrive", f"{queue}.dlq", "--json"))
    assert rest == {"queue": queue, "redriven": 2}
    assert support.bodies(client.receive(queue, 3)) == [b"c", b"a", b"b"]


def test_configure_changes_only_what_is_named(succeed, fail, queue):
    flags = ["--lease", "90s", "--ttl", "2h", "--copy-to", "a", "--copy-to", "b"]
    shown = dict(table(succeed("configure", queue, *flags)))
    assert (shown["lease"], shown["ttl"], shown["copy_to"]) == ("90s", "2h", "a, b")
    found = json.loads(succeed("configure", queue, "--lease", "default", "--copy-to", "", "--json"))
    assert (found["lease"], found["ttl"], found["copy_to"]) == (30, 7200, [])
    assert "max_depth: it must be a whole number" in fail("configure", queue, "--max-depth", "x")


def test_bind_and_unbind(succeed, fail, client, queue):
    assert succeed("bind", queue, "cli.#") == f"Bound {queue} to cli.#.\n"
    assert client.settings(queue).patterns == ["cli.#"]
    succeed("unbind", queue, "cli.#")
    assert "is not bound to 'cli.#'" in fail("unbind", queue, "cli.#")


@pytest.mark.slow
def test_pause_resume_purge_and_delete(succeed, client, queue):
    client.publish_many(queue, [b"a", b"b"])
    assert (succeed("pause", queue), client.stats(queue).paused) == (f"Paused {queue}.\n", True)
    assert (succeed("resume", queue), client.stats(queue).paused) == (f"Resumed {queue}.\n", False)
    assert succeed("purge", queue) == f"Purged 2 messages from {queue}.\n"
    assert json.loads(succeed("delete", queue, "--json")) == {"queue": queue, "purged": 0}
    assert not client.stats(queue).exists


def test_compact_reports_what_it_freed(own_broker):
    with own_broker.connect() as client:
        client.publish("q", bytes(2**20))
        client.purge("q")
    sizes = json.loads(support.succeed("compact", "--json", url=own_broker.url))
    assert sizes["after_bytes"] < 1000 < 2**20 < sizes["before_bytes"]


@pytest.mark.parametrize("command", ["peek", "pause", "purge", "delete", "redrive"])
def test_a_mistyped_queue_is_reported_and_not_made(fail, client, queue, command):
    assert f"there is no queue {queue!r}" in fail(command, queue)
    assert not client.stats(queue).exists


def test_a_name_that_stores_its_accents_another_way_is_pointed_out(fail, client, queue):
    client.publish(f"{queue}-caf\xe9", "x")
    assert f"did you mean '{queue}-caf\\xe9'?" in fail("status", f"{queue}-cafe\u0301")
