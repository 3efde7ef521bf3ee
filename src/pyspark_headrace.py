"""Spark registers the `DefaultSource` of every installed module named `pyspark_*`."""

from pyspark.sql import datasource

# Spark imports this in every job of the environment, so it must not fail on one that is too old.
if "limit" in datasource.DataSourceStreamReader.latestOffset.__code__.co_varnames:
    from headrace.spark.source import HeadraceSource as DefaultSource

    __all__ = ["DefaultSource"]
