"""miniqueue: one message at a time, over a full-duplex HTTP stream or the Redis protocol."""
