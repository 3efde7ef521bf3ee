"""A standalone Spark cluster on loopback, whose executors have no Headrace installed."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pyspark
import pytest

from tests.spark.support import in_delta, in_parquet, in_queue, numbered
from tests.support import HEADRACE, eventually, fail, free_port, require, succeed

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SPARK_HOME = Path(pyspark.__file__).parent
SPARKS_OWN_NEEDS = ("numpy", "pandas", "pyarrow", "dateutil", "pytz", "tzdata", "six")
CONF = ["spark.driver.host=127.0.0.1", "spark.executor.memory=600m", "spark.driver.memory=1g"]


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self.ui_port = free_port()
        self.url = f"spark://127.0.0.1:{free_port()}"
        python = self.bare_python()
        self.environment = {"SPARK_HOME": str(SPARK_HOME), "SPARK_LOCAL_IP": "127.0.0.1"}
        self.environment |= {"PYSPARK_PYTHON": str(python), "PYSPARK_DRIVER_PYTHON": str(python)}
        self.flags = ["--master", self.url, *(word for each in CONF for word in ("--conf", each))]

    def bare_python(self):
        """One path for all, as on a real cluster. On a worker it has only what PySpark needs."""
        packages = self.folder / "packages"
        packages.mkdir()
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if path.name.startswith(SPARKS_OWN_NEEDS):
                (packages / path.name).symlink_to(path)
        python = self.folder / "python"
        python.write_text(
            f'#!/bin/sh\n[ -z "$ON_WORKER" ] && exec "{sys.executable}" "$@"\n'
            f'PYTHONPATH="$PYTHONPATH:{packages}" exec "{sys.executable}" -S "$@"\n'
        )
        python.chmod(0o755)
        return python

    def launch(self, program, *arguments, **variables):
        with (self.folder / f"{len(self.processes)}.log").open("w") as log:
            process = subprocess.Popen(
                [SPARK_HOME / "bin" / program, *map(str, arguments)],
                env={**os.environ, **self.environment, **variables},
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def start(self):
        deploy, port = "org.apache.spark.deploy", self.url.rpartition(":")[2]
        where = ["--host", "127.0.0.1", "--webui-port"]
        no_rest = {"SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false"}
        self.launch(
            "spark-class",
            f"{deploy}.master.Master",
            "--port",
            port,
            *where,
            self.ui_port,
            **no_rest,
        )
        eventually(self.status, 120)
        for number in range(2):
            size = ["--cores", 1, "--memory", "1g", "--work-dir", self.folder / f"work{number}"]
            self.launch(
                "spark-class", f"{deploy}.worker.Worker", *where, 0, *size, self.url, ON_WORKER="1"
            )
        eventually(lambda: self.status()["aliveworkers"] == 2, 120)

    def status(self):
        with suppress(OSError, ValueError):
            page = build_opener(ProxyHandler({})).open(
                f"http://127.0.0.1:{self.ui_port}/json/", timeout=5
            )
            return json.load(page)

    def executors(self):
        workers = ",".join(str(process.pid) for process in self.processes[1:3])
        found = subprocess.run(["pgrep", "-P", workers, "java"], capture_output=True).stdout
        return [int(pid) for pid in found.split()]

    def stop(self):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require("java")
    require("pgrep")
    running = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        running.start()
        yield running
    finally:
        running.stop()


def write_pipeline(folder, queue, sinks):
    (folder / "p.yaml").write_text(
        f"name: lake\nsource: {{queue: {queue}, max_messages: 20000}}\nschema: n int\n"
        f"expect: {{rule: n % 1000 != 7}}\nsinks: [{sinks}]\n"
    )


def test_the_counts_hold_when_an_executor_is_killed(
    cluster, broker, client, queue, spawn, tmp_path
):
    write_pipeline(
        tmp_path, queue, f"parquet: out, delta: delta, {{queue: {queue}-out, where: n < 30000}}"
    )
    client.publish_many(queue, numbered(0, 60_000))
    command = [
        *HEADRACE,
        "pipeline",
        "run",
        "p.yaml",
        "--until-empty",
        "--json",
        "--url",
        broker.url,
    ]
    environment = {**os.environ, **cluster.environment}
    process = spawn(
        [*command, *cluster.flags], cwd=tmp_path, env=environment, stdout=subprocess.PIPE
    )

    def writing_second_batch():
        assert process.poll() is None
        return client.stats(queue).acked and any(tmp_path.glob(".out.staging/*/*"))

    eventually(writing_second_batch, 400)
    victim, _ = cluster.executors()
    os.kill(victim, signal.SIGKILL)
    summary = json.loads(process.communicate(timeout=400)[0])

    expected = [n for n in range(60_000) if n % 1000 != 7]
    assert (summary["read"], summary["passed"], summary["rejected"]) == (60_000, 59_940, 60)
    assert in_parquet(tmp_path / "out") == in_delta(tmp_path / "delta") == expected
    assert in_queue(client, queue + "-out") == expected[:29_970]
    assert (client.stats(queue).depth, client.stats(queue).dead) == (0, 60)
    assert (
        "Lost executor" in Path(os.environ["XDG_STATE_HOME"], "headrace/lake.spark.log").read_text()
    )


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs Linux's /proc")
def test_a_folder_that_executors_do_not_share_is_refused(cluster, broker, client, queue, tmp_path):
    write_pipeline(
        tmp_path, queue, "parquet: /proc/self/cwd/out"
    )  # Another folder in each process.
    client.publish(queue, '{"n": 1}')
    options = {"url": broker.url, "cwd": tmp_path, "env": cluster.environment}
    assert "does not see /proc/self/cwd/out" in fail(
        "pipeline", "run", "p.yaml", *cluster.flags, **options
    )
    assert client.stats(queue).ready == 1


COPY = """
import sys
from pyspark.sql import SparkSession

url, queue, checkpoint, *remote = sys.argv[1:]
spark = (SparkSession.builder.remote(*remote) if remote else SparkSession.builder).getOrCreate()
rows = spark.read.format("headrace").options(url=url, queue=queue).load()
rows.write.format("headrace").options(url=url, queue=queue + "-batch").mode("append").save()
rows = spark.readStream.format("headrace").options(url=url, queue=queue).load()
writer = rows.writeStream.format("headrace").options(url=url, queue=queue + "-stream")
query = writer.option("checkpointLocation", checkpoint).trigger(availableNow=True).start()
query.awaitTermination()
"""


def assert_copied(client, queue):
    assert in_queue(client, queue + "-batch") == in_queue(client, queue + "-stream") == [0, 1, 2]
    assert client.stats(queue).depth == 0


def test_the_connector_under_spark_submit(cluster, broker, client, queue, tmp_path):
    client.publish_many(queue, numbered(0, 3))
    (tmp_path / "job.py").write_text(COPY)
    arguments = [
        "--total-executor-cores",
        1,
        tmp_path / "job.py",
        broker.url,
        queue,
        tmp_path / "c",
    ]
    assert cluster.launch("spark-submit", *cluster.flags, *arguments).wait(400) == 0
    assert_copied(client, queue)


def test_the_connector_and_the_commands_under_spark_connect(
    cluster, broker, client, queue, tmp_path
):
    port = free_port()
    binding = [
        f"--conf=spark.connect.grpc.binding.{each}"
        for each in (f"port={port}", "address=127.0.0.1")
    ]
    server = "org.apache.spark.sql.connect.service.SparkConnectServer"
    cluster.launch(
        "spark-submit", "--class", server, "--master", "local[2]", *binding, "spark-internal"
    )
    log = cluster.folder / f"{len(cluster.processes) - 1}.log"
    eventually(lambda: "Spark Connect server started" in log.read_text(), 200)
    remote = f"sc://127.0.0.1:{port}"

    client.publish_many(queue, numbered(0, 3))
    subprocess.run(
        [sys.executable, "-c", COPY, broker.url, queue, tmp_path / "c", remote],
        check=True,
        timeout=300,
    )
    assert_copied(client, queue)

    options = {"url": broker.url, "cwd": tmp_path}
    (tmp_path / "in.csv").write_text("n\n5\n6\n7\n")
    succeed("load", queue, "in.csv", "--master", remote, **options)
    write_pipeline(tmp_path, queue, "parquet: out")
    succeed("pipeline", "run", "p.yaml", "--until-empty", "--master", remote, **options)
    assert in_parquet(tmp_path / "out") == [5, 6]
    query = f"SELECT reason FROM {queue}.dlq"
    assert "rule: expected" in succeed("sql", query, "--master", remote, **options)
