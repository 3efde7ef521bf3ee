"""The ceiling for any Spark source written in Python: one whose rows are Arrow already."""

import pyarrow as pa
from pyspark.sql.datasource import DataSource, DataSourceStreamReader, InputPartition
from pyspark.sql.streaming.datasource import ReadAllAvailable, SupportsTriggerAvailableNow

_ROWS_PER_BATCH = 4000


class IdealSource(DataSource):
    """Streams the Arrow file at `path`, mapped into memory, as one batch of `tasks` tasks."""

    def streamReader(self, schema):
        return _Reader(self.options["path"], int(self.options["tasks"]))


class _Reader(DataSourceStreamReader, SupportsTriggerAvailableNow):
    def __init__(self, path, tasks):
        self.path, self.tasks = path, tasks

    def initialOffset(self):
        return {"read": False}

    def getDefaultReadLimit(self):
        return ReadAllAvailable()

    def prepareForTriggerAvailableNow(self):
        pass

    def latestOffset(self, start, limit):
        return {"read": True}

    def partitions(self, start, end):
        return [InputPartition(task) for task in range(self.tasks)]

    def read(self, partition):
        rows = pa.ipc.open_file(pa.memory_map(self.path)).read_all()
        share = -(-len(rows) // self.tasks)
        yield from rows.slice(partition.value * share, share).to_batches(_ROWS_PER_BATCH)
