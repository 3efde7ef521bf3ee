"""What a cluster says of itself. A broker on its own has neither brokers nor shards."""

from hashlib import blake2b
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

DEFAULT_SHARDS = 12  # Divides evenly among 2, 3, 4 or 6 brokers.
MAX_SHARDS = 256  # The lowest byte of a lease's or a look's token is its shard.


# Which shard of a cluster has what. Brokers, clients and stored data all rely on these
# rules.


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


class ClusterBroker(Struct):
    """`address` is its RESP port. The figures are those of its own shards."""

    id: str
    address: str
    version: str
    state: Literal["up", "leaving", "lapsed"]
    shards: list[int]
    messages: int
    stored_bytes: int


class ClusterShard(Struct):
    number: int
    owner: Annotated[str, Meta(description="A broker's id.")] | None
    epoch: Annotated[int, Meta(description="Rises each time that the shard is opened.")]
    state: Literal["serving", "moving", "unowned"]


class Cluster(Struct):
    """`age` is the seconds since the broker that answers read this from the database."""

    brokers: list[ClusterBroker] = []
    shards: list[ClusterShard] = []
    age: float = 0
