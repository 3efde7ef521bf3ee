"""FSMQ: jobs that are read, locked and acked by id, through forms with one-time tokens."""
