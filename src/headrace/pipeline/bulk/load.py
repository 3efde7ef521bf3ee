"""Files into a queue, all or nothing."""

from pyspark.sql import SparkSession

from headrace.client.blocking_client import Client
from headrace.pipeline.bulk import inputs
from headrace.pipeline.bulk.text_files import Reading
from headrace.spark import stages


def load(
    spark: SparkSession, client: Client, queue: str, locations: list[str], reading: Reading
) -> stages.Staged:
    messages = inputs.as_messages(spark, locations, reading)
    staged = stages.stage_all(messages, client, stages.new_job(), queue)
    stages.commit(client, staged.job, staged.tokens)
    return staged
