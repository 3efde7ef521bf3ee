"""What a cluster says of itself. A broker on its own has neither brokers nor shards."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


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
