"""`spark.readStream.format("headrace")`."""

from pyspark.sql.datasource import DataSource, DataSourceStreamReader
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType

from headrace.errors import InvalidArgument
from headrace.spark import arrow
from headrace.spark.options import Options
from headrace.spark.shipping import Shipped
from headrace.spark.stream_reader import StreamReader


class HeadraceSource(Shipped, DataSource):
    @classmethod
    def name(cls) -> str:
        return "headrace"

    def schema(self) -> StructType:
        return from_arrow_schema(arrow.SCHEMA)

    def streamReader(self, schema: StructType) -> DataSourceStreamReader:
        self._check(schema)
        return StreamReader(Options(self.options, *StreamReader.OPTIONS))

    def _check(self, schema: StructType) -> None:
        if schema.simpleString() != self.schema().simpleString():
            raise InvalidArgument("the source has a fixed schema; leave out .schema(...)")
