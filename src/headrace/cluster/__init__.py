"""Several brokers on one PostgreSQL.

Each shard is an ordinary `Broker` over a store in the database, run by whichever member owns it.
A `Member` gives the protocols sessions that pass every request on to the right shard.
"""
