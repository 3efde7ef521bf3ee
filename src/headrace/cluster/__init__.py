"""Several brokers on one PostgreSQL.

Queues are divided among a fixed number of shards. Each shard is an ordinary `Broker` with a journal
in the database, and one member owns it at a time. Start with `member`, which assembles the rest.

Ownership: `membership` keeps each broker's lease and each shard's owner in the database.
`shard_assignment` works out who should own what. `shard_manager` renews the lease, and starts or
stops a `shard` to match. Safety rests on none of this timing, since the store fences old owners.
`cluster_status` puts it all in words for operators.

Requests: any member takes any request. Its `session` keeps a client's requests in order
(`request_order`) and turns each into the calls that `peer_api` declares. `shard_client` repeats a
call through a failover, under an id from `request_ids` so that it takes effect once. The `router`
opens one of the `channels` to the shard: a local one, or a remote one over the `transport`, which
carries `peer_frames` and which `peer_tls` can secure. On the owner, `shard_service` runs the call.
Pushed messages come back the same way, to the session's `subscriptions`.

Work that shares a call: `publish_batcher` joins single publishes, and `ack_batcher` pipelined acks.

Work that takes several calls: `cross_shard_publish` does fan-outs and topics with the help of
`copy_tracing`, and `staged_commit` does Spark's writes.

Work that one shard decides and the brokers then finish: each shard's `outbox_relay` sends what its
outboxes hold. `relayed_publish` puts an ack's publishes there, and `dead_letter_queues` a redrive.

Brokers of different releases can share a cluster. `wire.feature_levels` says what they may use
meanwhile.
"""
