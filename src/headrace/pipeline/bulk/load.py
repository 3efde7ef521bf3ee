"""Files into a queue, all or nothing."""

from pyspark.sql import SparkSession

from headrace.client.blocking_client import Client
from headrace.pipeline.bulk import inputs
from headrace.pipeline.bulk.text_files import ReadOptions
from headrace.spark import staged_writes


def load(
    spark: SparkSession, client: Client, queue: str, locations: list[str], reading: ReadOptions
) -> staged_writes.Staged:
    messages = inputs.as_messages(spark, locations, reading)
    staged = staged_writes.stage_all(messages, client, staged_writes.new_job(), queue)
    staged_writes.commit(client, staged.job, staged.tokens)
    return staged
