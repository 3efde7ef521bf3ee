"""What the broker and its clients must agree on.

Both sides import this package, and it is shipped to Spark's executors, so it uses only the standard
library. Much of it is stored or sent to other versions, so its formats can grow but not change.

Start with what users name and choose. `names` has the rules for the names of queues, and `units`
reads durations and sizes. `options` declares each queue setting and publish option, and `views`
declares what a broker reports. The protocols, the command line and the dashboard follow those two.

Messages travel in columns. `sections` packs byte strings into one, `block` lays out the content of
messages as sections, and `batch` adds what a queue knows of each message when it is delivered.
`ids` spells ids and receipts, and `tracebacks` joins a nack's error to its traceback.

The rest is for finding a broker and working with it. `address` parses where it is, `sharding` says
which shard of a cluster has a queue, and `feature_levels` says what each release understands.
"""
