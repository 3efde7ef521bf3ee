"""Reading queues as a table: every message in them at one instant, whatever its state."""

import os
from collections.abc import Sequence

from pyspark.sql.datasource import DataSourceReader, InputPartition

from headrace.client.blocking_client import connect
from headrace.spark.frozen_views import FrozenView
from headrace.spark.options import Options
from headrace.spark.shipping import Shipped
from headrace.spark.slices import Batches, split


class BatchReader(Shipped, DataSourceReader):
    OPTIONS = ("queue", "queues", "minPartitions")

    def __init__(self, options: Options) -> None:
        self.url = options.url
        self.queues = options.queues()
        self.min_partitions = options.count("minPartitions")

    def partitions(self) -> Sequence[InputPartition]:
        with connect(self.url) as client:
            looks = [FrozenView.open(client, queue) for queue in self.queues]
        return [
            InputPartition((tuple(look), *bounds))
            for look in looks
            for bounds in split(look.size, self.min_partitions, os.cpu_count() or 1)
        ]

    def read(self, partition: InputPartition) -> Batches:
        if partition and partition.value:  # Spark gives an empty read a blank partition.
            look, start, stop = partition.value
            yield from FrozenView(*look).fetch(self.url, start, stop)
