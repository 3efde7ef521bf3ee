"""Small pieces of Spark SQL that several commands need."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

# By default Spark's JSON drops nulls, and everything after the milliseconds.
JSON_OPTIONS = {
    "ignoreNullFields": "false",
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def column(name: str) -> Column:
    """The column of exactly this name, dots and all."""
    return sql.col(quoted(name))


def row_as_json(rows: DataFrame) -> Column:
    return sql.to_json(sql.struct(*map(column, rows.columns)), JSON_OPTIONS)
