"""The connector, pipelines and bulk commands on a broker with keys and TLS."""

import os
from pathlib import Path

import httpx
import pytest
import trustme
from pyspark.errors import PySparkException

import headrace
from headrace.pipeline import Pipeline
from headrace.testing import Broker
from tests.clients import with_key
from tests.spark.support import in_parquet, in_queue, numbered
from tests.support import succeed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """A URL without its key, and a key that may publish and consume but not administer."""
    folder, ca = tmp_path_factory.mktemp("secured"), trustme.CA()
    ca.cert_pem.write_to_path(folder / "ca")
    ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "pem")
    grants = ["--publish", "queue-*", "--consume", "queue-*"]
    key = succeed("keys", "add", "spark", *grants, "--data-dir", folder).strip()
    with Broker(folder, tls_cert=pem, tls_key=pem) as broker:
        yield f"{broker.url}?ca={folder / 'ca'}", key


def all_that_spark_shows(spark, folder):
    context = spark.sparkContext
    api = f"{context.uiWebUrl}/api/v1/applications/{context.applicationId}"
    pages = [f"{api}/{each}" for each in ("environment", "jobs", "stages", "sql?length=99999")]
    pages += [f"{context.uiWebUrl}/StreamingQuery/"]
    shown = [
        httpx.get(each, timeout=60, trust_env=False).raise_for_status().content for each in pages
    ]
    files = [*folder.rglob("*"), *Path(os.environ["XDG_STATE_HOME"]).rglob("*.log")]
    return b"".join(shown + [path.read_bytes() for path in files if path.is_file()])


def test_all_of_it_works_with_a_key_that_spark_never_shows(spark, secured, queue, tmp_path):
    url, key = with_key(*secured), secured[1]
    with headrace.connect(url) as client:
        client.publish_many(queue, numbered(0, 20))
        rows = spark.read.format("headrace").options(url=url, queue=queue).load().select("value")
        rows.write.format("headrace").options(url=url, queue=queue).mode("append").save()
        stream = (
            spark.readStream.format("headrace").options(url=url, queue=queue, reader="r").load()
        )
        writer = stream.select("value").writeStream.format("headrace").trigger(availableNow=True)
        query = writer.start(url=url, queue=f"{queue}-2", checkpointLocation=str(tmp_path / "c"))
        assert query.awaitTermination(120)
        sinks = [{"parquet": tmp_path / "out"}, {"queue": f"{queue}-3"}]
        keys = {"schema": "n int", "sinks": sinks, "checkpoint": tmp_path / "checkpoint"}
        Pipeline("p", source={"queue": f"{queue}-2"}, **keys).run(
            url, spark=spark, until_empty=True
        )
        twice = sorted([*range(20)] * 2)
        assert in_parquet(tmp_path / "out") == in_queue(client, f"{queue}-3") == twice

    with pytest.raises(PySparkException, match="may not consume from 'other'") as refusal:
        spark.read.format("headrace").options(url=url, queue="other").load().count()
    shown = all_that_spark_shows(spark, tmp_path)
    assert b"headrace" in shown
    assert key.encode() not in shown
    assert key not in f"{refusal.value}{query.recentProgress}"


def test_without_a_key_the_cause_is_named(spark, secured, queue):
    with pytest.raises(PySparkException, match="this broker needs a key"):
        spark.read.format("headrace").options(url=secured[0], queue=queue).load().count()
