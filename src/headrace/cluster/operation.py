"""A method of `ShardService`, as something that can be sent to another broker."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from headrace.broker.durable import Durable
from headrace.cluster.shard_service import ShardService
from headrace.errors import InvalidArgument
from headrace.wire.batch import Batch

_encode = msgspec.msgpack.Encoder(enc_hook=Batch.encode).encode


class PeerMethod:
    def __init__(self, method: Callable[..., Any]) -> None:
        hints = get_type_hints(method)
        result = hints.pop("return")
        for kind in (result, *get_args(result)):  # `Soon` is a union with a future.
            if get_origin(kind) in (Durable, asyncio.Future):
                [result] = get_args(kind)
        self.method = method
        self.name = method.__name__
        self._parameters = list(inspect.signature(method).parameters.values())[1:]
        self.takes_request = "request" in hints  # Always last.
        self.decode_arguments = _decoder(tuple[*hints.values()])  # type: ignore[misc]
        self.decode_result = _decoder(result)

    def complete(self, given: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """All its arguments, in order."""
        rest = self._parameters[len(given) :]
        return [*given, *(named.get(each.name, each.default) for each in rest)]


@cache
def peer_method_named(name: str) -> PeerMethod:
    return PeerMethod(getattr(ShardService, name))


def encode(value: object) -> msgspec.Raw:
    try:
        return msgspec.Raw(_encode(value))
    except (OverflowError, UnicodeError):
        raise InvalidArgument(
            "the request has too large a number, or text that is not UTF-8"
        ) from None


def _decoder(shape: Any) -> Callable[[msgspec.Raw], Any]:
    return msgspec.msgpack.Decoder(shape, dec_hook=lambda _, data: Batch.decode(data)).decode
