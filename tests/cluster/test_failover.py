"""When a broker loses its shards, when it must not, and what operators are told.

A lease or a timeout of ten minutes shows that nobody waited for it. `make bench` has the times.
"""

import asyncio
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import psycopg
import pytest

import headrace
from headrace.cluster.membership import MemberInfo
from scripts.cluster import Cluster
from scripts.postgres import Postgres, sql
from tests.clients import web
from tests.cluster.support import queue_of, undisturbed_load
from tests.support import bodies, eventually, free_port, run, succeed

pytestmark = pytest.mark.slow


def epochs_of(cluster):
    return [each["epoch"] for each in cluster.await_balance()["shards"]]


def test_a_killed_broker_is_evicted_at_once_and_leaves_a_trace(postgres):
    with Cluster(postgres.new_database(), shard_lease=600) as cluster, cluster.connect() as client:
        victim, *survivors = cluster.brokers
        client.publish(queue := queue_of(cluster, victim, "q"), "before")
        victim.kill()
        client.publish(queue, "after")
        assert bodies(client.receive(queue, 9)) == [b"before", b"after"]
        cluster.await_balance(survivors)

        address = victim.start().url.partition("://")[2]
        cluster.await_balance()
        [evicted] = json.loads(succeed("cluster", "status", "--json", url=victim.url))["evicted"]
        assert (evicted["address"], evicted["cause"]) == (address, "died")
        table = succeed("cluster", "status", url=victim.url)
        assert f"{evicted['id']} at {address}, since its process died" in table
        assert victim.stop() == 0
        assert len(cluster.await_balance(survivors)["evicted"]) == 1


def test_a_broker_that_is_killed_and_started_again_waits_for_no_lease_of_its_own(postgres):
    with Cluster(postgres.new_database(), size=1, shard_lease=600) as cluster:
        [broker] = cluster.brokers
        with broker.connect() as client:
            client.publish("q", "kept")
            broker.kill()
            broker.start()
            assert bodies(client.receive("q")) == [b"kept"]


def test_only_the_latest_evictions_are_kept(postgres):
    with Cluster(url := postgres.new_database(), size=1, shards=1):
        nowhere = f"127.0.0.1:{free_port()}"
        card = msgspec.json.encode(MemberInfo("new", "", nowhere, nowhere, "", "")).decode()
        sql(
            url,
            "INSERT INTO headrace.evictions SELECT 'old', now() - n * interval '1 min', '', 'died' "
            "FROM generate_series(1, 25) AS n;"
            f"INSERT INTO headrace.brokers VALUES ('new', now(), '{card}')",
        )
        eventually(lambda: sql(url, "SELECT count(*) FROM headrace.evictions") == [(20,)])
        assert sql(url, "SELECT id FROM headrace.evictions ORDER BY evicted_at")[-1] == ("new",)


def test_an_outage_of_the_database_is_reported_at_once_and_moves_no_shard():
    with Postgres() as postgres, Cluster(postgres.url(), shards=3, shard_lease=600) as cluster:
        before, broker = epochs_of(cluster), cluster.brokers[0]
        queues = [queue_of(cluster, each, "q") for each in cluster.brokers]
        with cluster.connect(timeout=600) as client, undisturbed_load(client, queues, 0.01):
            postgres.crash()
            # Each finds out at its own next heartbeat, and a client may ask any of them.
            eventually(lambda: all(cluster.status(each)["is_stale"] for each in cluster.brokers))
            status = cluster.status(broker)
            assert {each["state"] for each in status["brokers"] + status["shards"]} == {"unknown"}
            assert "has lost its database" in run("cluster", "status", url=broker.url).err
            postgres.start()
            assert epochs_of(cluster) == before
        assert cluster.status(broker)["evicted"] == []


def test_a_frozen_broker_is_silent_before_it_is_evicted(postgres):
    with Cluster(url := postgres.new_database(), size=2, shards=2, shard_lease=600) as cluster:
        survivor, victim = cluster.brokers
        os.kill(victim.pid, signal.SIGSTOP)
        its_row = f"card ->> 'address' = '{victim.url.partition('://')[2]}'"

        def states_with(left):
            sql(url, f"UPDATE headrace.brokers SET lease_until = now() + '{left}' WHERE {its_row}")
            status = cluster.status(survivor)
            return [
                sorted(each["state"] for each in status[kind]) for kind in ("brokers", "shards")
            ]

        eventually(lambda: states_with("200 s") == [["silent", "up"], ["serving", "unknown"]])
        assert "1 unknown" in run("cluster", "status", url=survivor.url).err


@pytest.mark.parametrize("may_end_sessions", [True, False])
def test_a_frozen_broker_is_evicted_whatever_the_roles_allow(postgres, may_end_sessions):
    url, app, owner = (
        postgres.new_database(),
        f"app_{may_end_sessions:d}",
        f"owner_{may_end_sessions:d}",
    )
    sql(
        url,
        f"CREATE ROLE {owner}; CREATE ROLE {app} LOGIN IN ROLE {owner};"
        f"ALTER ROLE {app} SET role {owner};"
        f"ALTER DATABASE {url.rpartition('/')[2]} OWNER TO {owner}",
    )
    if not may_end_sessions:
        sql(url, "REVOKE EXECUTE ON FUNCTION pg_terminate_backend FROM PUBLIC")
    url = url.replace("headrace@", f"{app}@")
    with Cluster(url, size=2, shards=2, shard_lease=3) as cluster:
        survivor, victim = cluster.brokers
        status = cluster.status(victim)
        [id] = [each["id"] for each in status["brokers"] if victim.url.endswith(each["address"])]
        with closing(psycopg.connect(url, application_name=f"headrace {id}")) as half_done:
            if may_end_sessions:  # Only the end of its session can free this lock.
                half_done.execute("SELECT FROM headrace.shards WHERE owner = %s FOR SHARE", [id])
            os.kill(victim.pid, signal.SIGSTOP)
            [evicted] = cluster.await_balance([survivor])["evicted"]
        assert (evicted["id"], evicted["cause"]) == (id, "lapsed")
        assert ("cannot end the sessions" in survivor.log) != may_end_sessions
        with web(survivor) as http:
            assert http.get("/readyz").is_success


def test_every_kind_of_wait_leaves_a_frozen_broker_once_it_is_evicted(postgres):
    with Cluster(postgres.new_database(), size=2, shard_lease=3) as cluster:
        survivor, victim = cluster.brokers
        polled, pushed, sent = (queue_of(cluster, victim, each) for each in "abc")

        async def from_asyncio():
            async with headrace.connect_async(cluster.url, timeout=600) as client:
                return await client.receive(polled, wait=600)

        def from_a_new_client():
            """It has never been greeted, and may try the frozen broker first."""
            with cluster.connect(timeout=600) as client:
                return client.publish(sent, "new")

        with cluster.connect(timeout=600) as client, ThreadPoolExecutor() as pool:
            try:
                polls = [
                    pool.submit(client.receive, polled, wait=600),
                    pool.submit(asyncio.run, from_asyncio()),
                ]
                subscription = client.subscribe(pushed, lease=3)
                client.publish(pushed, "first")
                subscription.get(30).ack()
                eventually(lambda: client.stats(polled).consumers == 2)
                os.kill(victim.pid, signal.SIGSTOP)
                sends = [pool.submit(from_a_new_client) for _ in range(4)]
                sends.append(pool.submit(client.publish, sent, bytes(2**20)))
                assert len({each.result(60) for each in sends}) == client.stats(sent).ready == 5
                client.publish_many(polled, ["x", "x"])
                assert [bodies(each.result(60)) for each in polls] == [[b"x"], [b"x"]]
                client.publish(pushed, "second")
                assert subscription.get(60).body == b"second"
            finally:
                victim.kill()
        cluster.await_balance([survivor])
