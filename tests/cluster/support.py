import itertools

from headrace.wire.sharding import DEFAULT_SHARDS, shard_of


def queue_on(shard, prefix, shard_count=DEFAULT_SHARDS):
    names = (f"{prefix}-{number}" for number in itertools.count())
    return next(name for name in names if shard_of(name, shard_count) == shard)


def queue_of(cluster, broker, prefix):
    """One that this broker owns now."""
    status = cluster.status(broker)
    [shards] = [
        each["shards"] for each in status["brokers"] if broker.url.endswith(each["address"])
    ]
    return queue_on(shards[-1], prefix, len(status["shards"]))
