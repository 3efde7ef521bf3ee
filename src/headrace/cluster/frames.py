"""What brokers say to each other. Each frame is its length, then a tagged MessagePack array."""

from functools import lru_cache

import msgspec

from headrace.broker.grants import UNRESTRICTED, Grants, Right

PROTOCOL = 1


class _Frame(msgspec.Struct, array_like=True, gc=False):
    pass


class Hello(_Frame, tag=1):
    """The first frame each way. The caller shows the token that the other has registered."""

    protocol: int
    token: str = ""


class Ping(_Frame, tag=2):
    pass


# To the shard's owner


class Open(_Frame, tag=10):
    """Begins a channel, or says that its caller has changed."""

    channel: int
    shard: int
    grants: bytes
    label: str


class Call(_Frame, tag=11):
    channel: int
    number: int
    operation: str
    arguments: msgspec.Raw


class Cancel(_Frame, tag=12):
    number: int


class Sent(_Frame, tag=13):
    channel: int
    cost_bytes: int


class Close(_Frame, tag=14):
    channel: int
    blameless: bool


# From the owner


class Result(_Frame, tag=20):
    number: int
    value: msgspec.Raw


class Refusal(_Frame, tag=21):
    number: int
    code: str
    text: str


class Push(_Frame, tag=22):
    channel: int
    batch: bytes
    cost_bytes: int


class Ended(_Frame, tag=23):
    channel: int
    code: str
    text: str


Frame = Hello | Ping | Open | Call | Cancel | Sent | Close | Result | Refusal | Push | Ended

encode = msgspec.msgpack.Encoder().encode
_decoder: "msgspec.msgpack.Decoder[Frame]" = msgspec.msgpack.Decoder(Frame)
decode = _decoder.decode


@lru_cache(1024)
def pack_grants(grants: Grants) -> bytes:
    """The rights themselves, and not the key: the broker that was asked has checked that."""
    return b"" if grants is UNRESTRICTED else encode((grants.name, list(map(dict, grants.sources))))


@lru_cache(1024)
def unpack_grants(data: bytes) -> Grants:
    if not data:
        return UNRESTRICTED
    shape = tuple[str | None, list[dict[Right, list[str]]]]
    name, sources = msgspec.msgpack.decode(data, type=shape)
    return Grants(name, *sources)
