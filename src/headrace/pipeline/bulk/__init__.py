"""One-off work on Spark: loading files, querying and exporting queues, and triage of dead letters.

A load finds its files and their `formats` before Spark starts. `file_inputs` then reads them as
messages and publishes all or none. Spark reads Parquet itself, and `delta_input` reads a Delta
table. Each text file is one task (`file_tasks`), which opens it with `text_files` and parses it
with `json_files` or `csv_files`. The other `csv_` modules work out what a CSV file does not state.

`queue_tables` shows queues to SQL without consuming them. `export` writes such rows to a file, and
`dead_letters` reports on them and redrives them.
"""
