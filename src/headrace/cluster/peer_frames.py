"""The frames that a connection between brokers carries.

Each is a length and then a tagged MessagePack array. A connection opens with a `Hello` each way,
which settles the version: the highest feature level that both brokers have. The caller then opens
a channel for each session and shard, and invokes the calls of `peer_api` on it. The owner answers
each call once it is durable, and pushes the messages of the channel's subscriptions.

Brokers of different releases meet in a rolling upgrade, so a released tag or list of fields never
changes. tests/upgrades/test_peer_protocol.py pins the bytes.
"""

from functools import lru_cache

import msgspec

from headrace.broker.grants import UNRESTRICTED, Grants, Right
from headrace.wire import feature_levels

OLDEST_VERSION = 1


# Frames that go either way


class _Frame(msgspec.Struct, array_like=True, gc=False):
    pass


class Hello(_Frame, tag=1):
    """The first frame each way.

    The caller offers the versions from `version` to `newest`, and shows the token that the owner
    has registered. The owner answers with the version that they will use. The first release reads
    only two fields, and hangs up unless `version` is 1.
    """

    version: int
    token: str = ""
    newest: int = 0

    @classmethod
    def offer(cls, token: str) -> "Hello":
        return cls(OLDEST_VERSION, token, feature_levels.LEVEL)

    def agreed_version(self) -> int | None:
        """The newest version that both its sender and this broker speak, if there is one."""
        version = min(max(self.version, self.newest), feature_levels.LEVEL)
        return version if version >= max(self.version, OLDEST_VERSION) else None


class Ping(_Frame, tag=2):
    """Keeps an idle connection alive."""


# Frames to the owner of a shard


class Open(_Frame, tag=10):
    """Begins a channel, or says that its caller's grants or label have changed."""

    channel: int
    shard: int
    grants: bytes
    label: str


class Invoke(_Frame, tag=11):
    """Makes a call. Its answer has the same number."""

    channel: int
    number: int
    name: str
    fields: msgspec.Raw


class Cancel(_Frame, tag=12):
    """Nobody waits for this call any more."""

    number: int


class Sent(_Frame, tag=13):
    """A push has left for the client, so the owner may push this much more."""

    channel: int
    cost_bytes: int


class Close(_Frame, tag=14):
    """Ends a channel. If it is `blameless`, what it holds goes back with no attempt spent."""

    channel: int
    blameless: bool


# Frames from the owner


class Result(_Frame, tag=20):
    number: int
    value: msgspec.Raw


class Refusal(_Frame, tag=21):
    number: int
    code: str
    text: str


class Push(_Frame, tag=22):
    """Messages for one of the channel's subscriptions."""

    channel: int
    batch: bytes
    cost_bytes: int


class Ended(_Frame, tag=23):
    """The owner has ended a channel, with this error."""

    channel: int
    code: str
    text: str


Frame = Hello | Ping | Open | Invoke | Cancel | Sent | Close | Result | Refusal | Push | Ended

encode_frame = msgspec.msgpack.Encoder().encode
_frame_decoder: "msgspec.msgpack.Decoder[Frame]" = msgspec.msgpack.Decoder(Frame)
decode_frame = _frame_decoder.decode


@lru_cache(1024)
def pack_grants(grants: Grants) -> bytes:
    """The rights travel without the key, which the broker that was asked has checked."""
    if grants is UNRESTRICTED:
        return b""
    return msgspec.msgpack.encode((grants.name, list(map(dict, grants.sources))))


@lru_cache(1024)
def unpack_grants(data: bytes) -> Grants:
    if not data:
        return UNRESTRICTED
    shape = tuple[str | None, list[dict[Right, list[str]]]]
    name, sources = msgspec.msgpack.decode(data, type=shape)
    return Grants(name, *sources)
