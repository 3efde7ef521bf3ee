"""Which shard of a cluster has each queue and each lease.

Brokers, clients and stored data all rely on these rules, so they never change.
"""

from hashlib import blake2b
from typing import NamedTuple

from headrace.wire.names import is_dead_letter_queue, source_name

DEFAULT_SHARDS = 12  # Divides evenly among 2, 3, 4 or 6 brokers.
MAX_SHARDS = 256  # The lowest byte of the token of a lease or a frozen view is its shard.


class Placement(NamedTuple):
    """One shard, and how many the cluster has."""

    shard: int
    shard_count: int

    def holds(self, queue: str) -> bool:
        return shard_of(queue, self.shard_count) == self.shard


def shard_of(queue: str, shard_count: int) -> int:
    """A queue and its dead-letter queue are on the same shard."""
    while is_dead_letter_queue(queue):
        queue = source_name(queue)
    digest = blake2b(queue.encode(errors="replace"), digest_size=4).digest()
    return int.from_bytes(digest, "little") % shard_count


def shard_of_token(token: int, shard_count: int) -> int:
    return token % MAX_SHARDS % shard_count
