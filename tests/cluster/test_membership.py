"""Brokers that join, leave and lose their database, and what their clients see."""

import asyncio
import json
import subprocess
import sys
from contextlib import closing

import pytest

import headrace
from headrace.cluster.membership import MemberInfo, MemberRegistry
from headrace.cluster.shard_manager import ShardManager
from headrace.journal.postgres.database import Database
from headrace.testing import Broker
from headrace.wire.feature_levels import NEWEST_STORED_VERSION
from scripts.cluster import Cluster
from scripts.postgres import Postgres, sql
from tests.clients import web
from tests.cluster.support import queue_of, queue_on, undisturbed_load
from tests.proxy import Proxy
from tests.support import FREE_PORTS, bodies, eventually, fail, free_port, port_of, run, succeed


def connections_of(broker):
    with web(broker) as http:
        return http.get("/v1/broker").json()["connections"]


def test_a_rolling_restart_fails_no_request_and_waits_for_no_lease(postgres):
    """The lease is longer than any wait here."""
    queues = [queue_on(shard, "q", 4) for shard in range(4)]
    config = {"shards": 4, "shard_lease": 600, "shutdown_timeout": 30}
    with (
        Cluster(postgres.new_database(), size=2, **config) as cluster,
        cluster.connect() as client,
        undisturbed_load(client, queues, 0.005),
    ):
        for leaver, stayer in (cluster.brokers, cluster.brokers[::-1]):
            assert leaver.stop() == 0
            assert '"level": "error"' not in leaver.log
            cluster.await_balance([stayer])
            leaver.start()
            cluster.await_balance()


@pytest.mark.slow
def test_heartbeats_stop_even_if_a_refresh_is_asked_for_at_that_moment(shelf):
    [(cluster_id,)] = shelf.sql("SELECT id FROM headrace.cluster")
    info = MemberInfo("me", "", "", "", "", "", leaving=True)

    async def stops(database):
        manager = ShardManager(MemberRegistry(database, cluster_id), info, 600, open_shard=None)
        manager.watchers.append(lambda view: has_beaten.set())
        has_beaten, running = asyncio.Event(), asyncio.create_task(manager.run())
        await has_beaten.wait()
        await asyncio.sleep(0.2)  # Into the pause between two heartbeats.
        manager.refresh_soon()
        running.cancel()
        await asyncio.wait([running], timeout=10)
        return running.cancelled()

    with closing(Database(shelf.url, info.id, 30)) as database:
        assert asyncio.run(stops(database))


def test_a_cluster_that_stops_altogether_keeps_everything(postgres):
    with Cluster(postgres.new_database(), size=1, shard_lease=600) as cluster:
        [broker] = cluster.brokers
        with broker.connect() as client:
            client.publish_many("q", ["held", "ready"])
            [message] = client.receive("q", lease=600)
            broker.restart()
            message.ack()
            assert bodies(client.receive("q", 9)) == [b"ready"]
        assert not list(broker.data_dir.glob("*.journal"))


def test_the_sdk_goes_straight_to_the_owner_from_any_address(postgres):
    with Cluster(postgres.new_database(), size=2, shard_lease=600) as cluster:
        seed, owner = cluster.brokers
        queue, idle = queue_of(cluster, owner, "q"), connections_of(owner)
        url = seed.url.replace("://", f"://127.0.0.1:{free_port()},")

        async def from_asyncio():
            async with headrace.connect_async(url) as client:
                await client.publish(queue, "x")
                return connections_of(owner)

        with headrace.connect(url) as client:
            client.publish(queue, "x")
            assert connections_of(owner) == idle + 1
            assert asyncio.run(from_asyncio()) == idle + 2


def test_a_broker_without_its_database_says_so_and_comes_back(postgres):
    with Proxy(postgres.port) as proxy:
        url = postgres.new_database().replace(str(postgres.port), str(proxy.port))
        with Cluster(url, size=1, shards=1, shard_lease=1) as cluster:
            with web(cluster.brokers[0]) as http:
                http.post("/v1/queues/q/messages", content="x").raise_for_status()
                proxy.cut_off()
                eventually(lambda: http.get("/readyz").json() == {"status": "no_database"})
                assert http.get("/healthz").is_success
                refusal = http.post("/v1/queues/q/messages", content="y")
                assert (refusal.status_code, "its database" in refusal.text) == (503, True)
                proxy.is_silent = False
                eventually(lambda: http.get("/readyz").is_success)
                eventually(lambda: "renewed the lease again" in cluster.brokers[0].log)
            with cluster.connect() as client:
                assert bodies(client.receive("q", 9)) == [b"x"]


def test_status_lists_brokers_and_shards(cluster):
    table = succeed("cluster", "status", url=cluster.url).splitlines()
    assert table[0].split()[:3] == ["BROKER", "ADDRESS", "STATE"]
    assert sorted(int(shard) for row in table[1:3] for shard in row.split()[-6:]) == [*range(12)]
    found = json.loads(succeed("cluster", "status", "--json", url=cluster.brokers[1].url))
    assert {each["owner"] for each in found["shards"]} == {each["id"] for each in found["brokers"]}


def test_status_fails_on_a_lone_broker_and_while_a_shard_is_unserved(own_broker, postgres):
    assert "is on its own" in fail("cluster", "status", url=own_broker.url)
    with Cluster(url := postgres.new_database(), size=1, shards=2) as cluster:
        [broker] = cluster.brokers
        broker.stop()
        sql(url, 'UPDATE headrace.shards SET snapshot = \'{"table": "gone"}\' WHERE number = 1')
        with broker.start().connect() as client:
            client.publish(queue_on(0, "q", 2), "the other shard is served")
        eventually(lambda: "the table gone is missing" in broker.log)
        eventually(lambda: "1 moving: 1" in run("cluster", "status", url=broker.url).err)


def test_status_fails_if_its_url_names_a_broker_from_elsewhere(cluster, own_broker, postgres):
    assert "Every one" in succeed("cluster", "status", url=f"{cluster.url},127.0.0.1:{free_port()}")
    with Cluster(postgres.new_database(), size=1, shards=1) as other:
        for stranger in (own_broker, *other.brokers):
            line = fail("cluster", "status", url=f"{cluster.url},127.0.0.1:{port_of(stranger)}")
            assert f"127.0.0.1:{port_of(stranger)} are not of one cluster" in line


def test_status_warns_of_brokers_that_advertise_one_address(postgres):
    with Cluster(url := postgres.new_database(), size=1, shards=1) as cluster:
        address = f"127.0.0.1:{port_of(cluster.brokers[0])}"
        warning = f"several brokers advertise {address}"
        with Broker(store=url, advertise_addr=address):
            eventually(lambda: warning in run("cluster", "status", url=cluster.url).err)


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ("SELECT 1", ["--shards", 5], "has 1 shard, not 5"),
        (
            f"UPDATE headrace.cluster SET version = {NEWEST_STORED_VERSION + 1}",
            [],
            f"schema version {NEWEST_STORED_VERSION + 1}, and this Headrace",
        ),
        ("UPDATE headrace.cluster SET importing = true", [], "has not finished"),
    ],
)
def test_a_cluster_that_it_cannot_join_is_named(shelf, tmp_path, change, flags, cause):
    shelf.sql(change)
    assert cause in fail("serve", *FREE_PORTS, "--store", shelf.url, *flags, cwd=tmp_path)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://headrace:hunter2@127.0.0.1:{closed}/x", "Connection refused"),
        ("postgresql://headrace:hunter2@127.0.0.1:{open}/absent", '"absent" does not exist'),
        ("postgresql://headrace:x@hunter2@127.0.0.1:{open}/x", "write that as %40"),
        ("postgresql://headrace:x@127.0.0.1/hunter2@127.0.0.1:{open}/x", "write that as %2F"),
        ("postgresql://127.0.0.1:x/hunter2@127.0.0.1:{open}/x", "write that as %2F"),
        ("postgresql://headrace:hunter2@127.0.0.1:{open}/x?sslmod=require", "parameter sslmod"),
        ("postgresql://headrace:hunter2%zz@127.0.0.1:{open}/x", "malformed"),
        ("mysql://headrace:hunter2@127.0.0.1:{open}/x", "postgresql://"),
    ],
)
def test_a_bad_store_is_explained_without_its_password(postgres, tmp_path, url, cause):
    url = url.format(closed=free_port(), open=postgres.port)
    line = fail("serve", *FREE_PORTS, "--store", url, cwd=tmp_path)
    assert (cause in line, "hunter2" in line) == (True, False), line


def test_a_store_is_named_by_the_host_and_port_in_use(tmp_path):
    variables = {"PGHOST": "127.0.0.1", "PGPORT": str(port := free_port())}
    line = fail("serve", *FREE_PORTS, "--store", "postgresql:///x", cwd=tmp_path, env=variables)
    assert f"the database at 127.0.0.1:{port}/x:" in line


@pytest.mark.parametrize(
    ("flags", "variables"), [(["--store", ""], {}), ([], {"HEADRACE_STORE": ""})]
)
def test_an_empty_store_is_warned_of(serve, flags, variables):
    assert "joins no cluster" in serve(*FREE_PORTS, *flags, **variables).log


def test_a_database_that_does_not_sync_is_refused(postgres):
    with Postgres(fsync="off") as careless, pytest.raises(headrace.HeadraceError, match="fsync"):
        Broker(store=careless.url()).__enter__()


def test_a_broker_on_its_own_loads_nothing_of_the_cluster():
    modules = "headrace.cli, headrace.server.process, headrace.maintenance.verify_backup_repair"
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert not {b"psycopg", b"headrace.cluster"} & set(loaded.split())
