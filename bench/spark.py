"""The connector and the pipeline, beside plain Spark doing the same from files.

Times run from starting the query or job to its end, on a warm session. The messages are generated
orders padded to 256 bytes, and every run's row count is checked.
"""

import json
import shutil
import tempfile
import time
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import median

from pyspark.sql import functions as sql

from bench.report import compare, heading, verdict
from headrace.cli import orders
from headrace.pipeline import Pipeline
from headrace.spark.session import spark_session
from headrace.testing import Broker

ROWS = 2_000_000
SCHEMA = orders.SCHEMA + ", note string"
TRANSFORM = "SELECT *, quantity * price AS total FROM messages"
RULE = "quantity > 0"


def write_orders(path):
    """One in a thousand breaks the rule. The notes differ, so Parquet cannot store just one."""
    with path.open("w") as file:
        for number, body in enumerate(islice(orders.generate(seed=1), ROWS)):
            order = json.loads(body)
            order["quantity"] *= -1 if number % 1000 == 0 else 1
            order["note"] = (order["order_id"] * 10)[: 256 - len(json.dumps(order)) - 12]
            print(json.dumps(order), file=file)


class Contestants:
    def __init__(self, spark, client, folder):
        self.spark, self.client, self.folder = spark, client, folder
        self.numbers = count()
        self.lines = folder / "orders.jsonl"
        write_orders(self.lines)
        queue = self.fill(ROWS)
        rows = spark.read.format("headrace").options(url=client.url, queue=queue).load()
        rows.write.parquet(str(folder / "messages"))
        self.message_schema = rows.schema
        client.delete(queue)

    def fill(self, rows):
        queue = f"orders-{next(self.numbers)}"
        with self.lines.open("rb") as file:
            for _ in range(rows // 1000):
                self.client.publish_many(queue, [line[:-1] for line in islice(file, 1000)])
        return queue

    def scratch(self):
        shutil.rmtree(self.folder / "scratch", ignore_errors=True)
        return self.folder / "scratch"

    def stream(self, source, sink):
        scratch = self.scratch()
        began = time.perf_counter()
        writer = source().writeStream.format(sink).option("checkpointLocation", f"{scratch}/c")
        query = writer.trigger(availableNow=True).start(
            f"{scratch}/out" if sink != "noop" else None
        )
        query.awaitTermination()
        seconds = time.perf_counter() - began
        assert sum(progress.numInputRows for progress in query.recentProgress) == ROWS
        return ROWS / seconds

    def our_source(self, sink):
        options = {"url": self.client.url, "queue": self.fill(ROWS)}
        return self.stream(self.spark.readStream.format("headrace").options(**options).load, sink)

    def parquet_source(self, sink):
        reader = self.spark.readStream.schema(self.message_schema)
        return self.stream(lambda: reader.parquet(str(self.folder / "messages")), sink)

    def pipeline(self, rows=ROWS):
        queue, scratch = self.fill(rows), self.scratch()
        began = time.perf_counter()
        Pipeline(
            "orders",
            source={"queue": queue},
            schema=SCHEMA,
            expect={"positive": RULE},
            transform=TRANSFORM,
            sinks=[{"parquet": scratch / "out"}],
            checkpoint=scratch / "checkpoint",
        ).run(self.client.url, spark=self.spark, until_empty=True)
        seconds = time.perf_counter() - began
        assert self.client.stats(queue).dead == rows // 1000
        assert self.spark.read.parquet(str(scratch / "out")).count() == rows - rows // 1000
        return rows / seconds

    def by_hand(self):
        """Parse, check, keep the originals of what fails, transform, and write Parquet."""
        scratch = self.scratch()
        began = time.perf_counter()
        parsed = sql.from_json("value", SCHEMA + ", _corrupt_record string").alias("row")
        rows = (
            self.spark.read.text(str(self.lines)).select("value", parsed).select("value", "row.*")
        )
        good = sql.expr(f"_corrupt_record IS NULL AND {RULE}").eqNullSafe(True)
        rows = rows.withColumn("value", sql.when(~good, sql.col("value"))).persist()
        rows.where("value IS NOT NULL").select("value").write.text(str(scratch / "rejects"))
        passed = rows.where("value IS NULL").drop("value", "_corrupt_record")
        passed.createOrReplaceTempView("messages")
        self.spark.sql(TRANSFORM).write.parquet(str(scratch / "out"))
        rows.unpersist()
        seconds = time.perf_counter() - began
        assert self.spark.read.text(str(scratch / "rejects")).count() == ROWS // 1000
        assert self.spark.read.parquet(str(scratch / "out")).count() == ROWS - ROWS // 1000
        return ROWS / seconds


def run(rounds):
    with (
        tempfile.TemporaryDirectory() as folder,
        Broker() as broker,
        broker.connect() as client,
        spark_session("bench") as spark,
    ):
        them = Contestants(spark, client, Path(folder))
        rows = [
            ("source and a Parquet stream, into Parquet", "parquet", 0.8),
            ("source and a Parquet stream, into nothing", "noop", 0.8),
        ]
        pairs = [
            (work, partial(them.our_source, sink), partial(them.parquet_source, sink), floor)
            for work, sink, floor in rows
        ]
        pairs.append(("pipeline and a hand-written job", them.pipeline, them.by_hand, 0.6))
        for _, ours, theirs, _ in pairs:  # Warm up Java and the Python workers.
            ours(), theirs()

        heading(f"{ROWS:,} rows on Spark", "Spark")
        held = [compare(*pair, rounds) for pair in pairs]
        growth = median(10 * them.pipeline(ROWS // 10) / them.pipeline() for _ in range(rounds))
        print(
            f"ten times the rows take {growth:.1f} times as long; at most 11: {verdict(growth <= 11)}"
        )
    return all(held) and growth <= 11
