"""The `headrace` data source for Spark, and what the pipeline shares with it."""
