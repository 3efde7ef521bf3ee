"""Revenue per country and minute, in plain PySpark. With a broker running:

    headrace publish order-events --orders --count 10000
    python examples/revenue_by_country.py

It stops when it has caught up. Run it again, and it goes on from its checkpoint.
"""

import os
import sys
from pathlib import Path

from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

os.environ.setdefault("PYSPARK_PYTHON", sys.executable)  # The Python that has Headrace installed.
spark = SparkSession.builder.config("spark.sql.shuffle.partitions", 2).getOrCreate()

ORDER = "country string, quantity int, price decimal(10,2), placed_at timestamp"

messages = (
    spark.readStream.format("headrace")
    .option("url", os.environ.get("HEADRACE_URL", "headrace://127.0.0.1:7379"))
    .option("queue", "order-events")
    .option("reader", "revenue")
    .load()
)
revenue = (
    messages.select(sql.from_json(sql.col("value").cast("string"), ORDER).alias("order"))
    .select("order.*")
    .withWatermark("placed_at", "10 minutes")
    .groupBy(sql.window("placed_at", "1 minute"), "country")
    .agg(sql.sum(sql.expr("quantity * price")).alias("revenue"))
)
(
    revenue.writeStream.outputMode("update")
    .option("checkpointLocation", str(Path(__file__).parent / "checkpoints" / "revenue"))
    .foreachBatch(lambda rows, _: rows.orderBy("window", "country").show(50, truncate=False))
    .trigger(availableNow=True)
    .start()
    .awaitTermination()
)
