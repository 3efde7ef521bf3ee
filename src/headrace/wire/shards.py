"""Which shard of a cluster has what. Brokers, clients and stored data all rely on these rules."""

from hashlib import blake2b
from typing import NamedTuple

DEFAULT_SHARDS = 12  # Divides evenly among 2, 3, 4 or 6 brokers.
MAX_SHARDS = 256  # The lowest byte of a lease's or a look's token is its shard.


class Placement(NamedTuple):
    """One shard, among so many."""

    shard: int
    shard_count: int

    def holds(self, queue: str) -> bool:
        return shard_of(queue, self.shard_count) == self.shard


def shard_of(queue: str, shard_count: int) -> int:
    """A queue and its dead-letter queue share one."""
    while queue.endswith(".dlq"):
        queue = queue[:-4]
    digest = blake2b(queue.encode(errors="replace"), digest_size=4).digest()
    return int.from_bytes(digest, "little") % shard_count


def shard_of_token(token: int, shard_count: int) -> int:
    return token % MAX_SHARDS % shard_count
