"""PostgreSQL as people run it: with no locale, behind a pooler, and switched over by hand."""

import asyncio
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from headrace.journal.postgres.database import Database, Interrupted
from scripts.cluster import Cluster
from scripts.postgres import Postgres, sql
from tests.cluster.support import queue_of, undisturbed_load
from tests.support import FREE_PORTS, bodies, eventually, fail, free_port, require

pytestmark = pytest.mark.slow

_PGBOUNCER = """
[databases]
* = host=127.0.0.1 port={target}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users
default_pool_size = 40
{settings}
"""


@contextmanager
def pooled(postgres, *settings):
    """Yields the URL of a new database, through PgBouncer."""
    require(
        program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin") or "pgbouncer"
    )
    url = postgres.new_database().replace(str(postgres.port), str(port := free_port()))

    def answers():
        with suppress(psycopg.OperationalError):
            return sql(url, "SELECT 1")

    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "users").write_text('"headrace" ""\n')
        text = _PGBOUNCER.format(target=postgres.port, port=port, settings="\n".join(settings))
        Path(folder, "ini").write_text(text)
        as_user = ["--user=nobody"] * (os.geteuid() == 0)  # It refuses to run as root.
        with subprocess.Popen([program, "--quiet", *as_user, "ini"], cwd=folder) as process:
            try:
                eventually(answers)
                yield url
            finally:
                process.kill()


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_the_encoding_of_the_database_does_not_matter(postgres, encoding):
    """`initdb --no-locale` gives the first."""
    url = postgres.new_database(f"ENCODING {encoding} TEMPLATE template0")
    with Cluster(url, size=1) as cluster, cluster.connect() as client:
        client.publish("队列", "€", headers={"ключ": "值"})
        client.compact()
        cluster.brokers[0].restart()
        [message] = client.receive("队列")
        assert (message.body.decode(), message.headers) == ("€", {"ключ": "值"})


def test_a_role_that_may_not_create_tables_is_refused_or_shown(postgres, tmp_path):
    """The shard fails each time the compaction is tried again, and pauses in between."""
    sql(url := postgres.new_database(), "CREATE SCHEMA headrace")
    sql(url, f"CREATE ROLE {(role := f'app_{free_port()}')} LOGIN")
    sql(url, f"GRANT ALL ON SCHEMA headrace TO {role}")
    sql(url, f"GRANT ALL ON DATABASE {url.rpartition('/')[2]} TO {role}")
    as_role = url.replace("headrace@", f"{role}@")
    with Cluster(as_role, size=1, shards=1) as cluster, ThreadPoolExecutor() as pool:
        [broker] = cluster.brokers
        with cluster.connect(timeout=120) as client:
            client.publish("q", "kept")
            sql(url, f"REVOKE CREATE ON SCHEMA headrace FROM {role}")
            began, compacted = time.monotonic(), pool.submit(client.compact)
            eventually(lambda: broker.log.count("a shard failed") >= 3)
            assert broker.log.count("a shard failed") <= 2 + time.monotonic() - began
            eventually(lambda: cluster.status(broker)["shards"][0]["state"] == "moving")
            refusal = fail("serve", *FREE_PORTS, "--store", as_role, cwd=tmp_path)
            assert "GRANT CREATE ON SCHEMA headrace" in refusal
            sql(url, f"GRANT CREATE ON SCHEMA headrace TO {role}")
            compacted.result(timeout=120)
            assert bodies(client.receive("q")) == [b"kept"]


def test_brokers_follow_a_switchover_from_a_primary_that_stays_up():
    with Postgres() as old, Postgres(old) as new:
        old.insist_on_standby()
        url = f"postgresql://headrace@127.0.0.1:{old.port},127.0.0.1:{new.port}/postgres"
        with Cluster(url, size=2, shards=2, shard_lease=600) as cluster:
            queues = [queue_of(cluster, each, "q") for each in cluster.brokers]
            with cluster.connect(timeout=600) as client, undisturbed_load(client, queues, 0.01):
                eventually(lambda: client.stats(queues[0]).acked)
                old.sql("ALTER SYSTEM SET default_transaction_read_only = on")
                old.sql("SELECT pg_reload_conf()")
                eventually(
                    lambda: all(cluster.status(each)["is_stale"] for each in cluster.brokers)
                )
                new.sql("SELECT pg_promote()")
                before = client.stats(queues[0]).acked
                eventually(lambda: client.stats(queues[0]).acked > before + 10)
            assert cluster.await_balance()["evicted"] == []


@pytest.mark.parametrize(
    "settings",
    [
        ["pool_mode = transaction"],
        ["pool_mode = transaction", "server_round_robin = 1", "min_pool_size = 2"],
        ["pool_mode = statement"],
    ],
    ids=" ".join,
)
def test_a_pooler_that_shares_sessions_is_refused(postgres, tmp_path, settings):
    with pooled(postgres, *settings) as url:
        with psycopg.connect(url) as one, psycopg.connect(url) as other, suppress(psycopg.Error):
            one.execute("SELECT 1"), other.execute("SELECT 1")  # So that it has two to lend.
        assert "set pool_mode = session" in fail("serve", *FREE_PORTS, "--store", url, cwd=tmp_path)
        assert sql(
            url, "SELECT to_regnamespace('headrace')::text, current_setting('lock_timeout')"
        ) == [(None, "0")]


@pytest.mark.parametrize("adds_host", [0, 1])
def test_a_pooler_in_session_mode_works_and_slows_no_failover(postgres, adds_host):
    with (
        pooled(postgres, "pool_mode = session", f"application_name_add_host = {adds_host}") as url,
        Cluster(url, size=2, shard_lease=600) as cluster,
        cluster.connect() as client,
    ):
        survivor, victim = cluster.brokers
        client.publish(queue := queue_of(cluster, victim, "q"), "kept")
        victim.kill()
        assert bodies(client.receive(queue)) == [b"kept"]
        assert len(cluster.await_balance([survivor])["evicted"]) == 1


def test_a_pooler_with_no_session_left_is_named(postgres):
    async def ask(url):
        with closing(Database(url, "test", 0.5)) as database:
            await database.attempt("SELECT 1")

    with pooled(postgres, "max_db_connections = 1") as url, psycopg.connect(url) as other:
        other.execute("SELECT 1")
        with pytest.raises(Interrupted, match=r"17 sessions for each broker \(pool_size\)"):
            asyncio.run(ask(url))
