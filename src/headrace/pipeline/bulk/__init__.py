"""One-off work on Spark: loading files, querying and exporting queues, triage of dead letters."""
