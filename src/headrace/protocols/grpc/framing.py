"""How gRPC is spelled in HTTP/2: a message's prefix, compression, deadlines and statuses."""

import re
import struct
import zlib
from typing import TypeVar
from urllib.parse import quote

from google.protobuf.message import DecodeError, Message

from headrace.core.settings import Limits
from headrace.errors import HeadraceError, InvalidArgument, TooLarge
from headrace.protocols.http.request import HttpRequest, Response

M = TypeVar("M", bound=Message)

CONTENT_TYPE = b"application/grpc"
PREFIX = struct.Struct(">BI")  # Whether the message is compressed, and its length.
LIMIT_NAME = "max_body, with room for headers"
OK = Response(200, b"", CONTENT_TYPE, trailers=[(b"grpc-status", b"0")])

_OVERHEAD_BYTES = 2**16  # Of a request, beyond its body and headers.
_MAX_ERROR_CHARACTERS = 600  # Escaped, they fit the 8 KiB of trailers that clients take.
_UNESCAPED = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_ENCODINGS = b"grpc-accept-encoding", b"identity,gzip,deflate"
_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_STATUSES = {
    "INVALID_ARGUMENT": 3,
    "DEADLINE_EXCEEDED": 4,
    "NOT_FOUND": 5,
    "PERMISSION_DENIED": 7,
    "RESOURCE_EXHAUSTED": 8,
    "UNIMPLEMENTED": 12,
    "INTERNAL": 13,
    "UNAVAILABLE": 14,
    "UNAUTHENTICATED": 16,
}


class Unimplemented(InvalidArgument):
    """The broker has no such method, or no such compression."""

    grpc_status = "UNIMPLEMENTED"


def max_message_bytes(limits: Limits) -> int:
    return min(limits.max_body + limits.max_headers + _OVERHEAD_BYTES, limits.max_request)


def check_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise TooLarge(f"the request is over the limit of {max_bytes:,} bytes ({LIMIT_NAME})")


def encode(message: Message) -> bytes:
    data = message.SerializeToString()
    return PREFIX.pack(0, len(data)) + data


def decode(request: HttpRequest, flag: int, data: bytes, kind: type[M], max_bytes: int) -> M:
    try:
        return kind.FromString(_inflate(request, flag, data, max_bytes) if flag else data)
    except DecodeError:
        raise InvalidArgument(f"the request is not a valid {kind.DESCRIPTOR.name}") from None


def decode_sole(request: HttpRequest, kind: type[M]) -> M:
    """The one message that is the request's whole body."""
    body = request.body
    if len(body) < PREFIX.size:
        raise InvalidArgument(f"the call ended without a {kind.DESCRIPTOR.name}")
    flag, size_bytes = PREFIX.unpack_from(body)
    if size_bytes != len(body) - PREFIX.size:
        raise InvalidArgument(f"this method takes exactly one whole {kind.DESCRIPTOR.name}")
    return decode(request, flag, body[PREFIX.size :], kind, request.max_bytes)


def reply(message: Message | None) -> Response:
    """A stream has sent its messages by now, and gives None."""
    return OK if message is None else Response(200, encode(message), CONTENT_TYPE, (), OK.trailers)


def refuse(error: HeadraceError) -> Response:
    text = str(error)[:_MAX_ERROR_CHARACTERS].strip()
    trailers = [
        (b"grpc-status", b"%d" % _STATUSES[error.grpc_status]),
        (b"grpc-message", quote(text, _UNESCAPED, errors="replace").encode()),
        (b"headrace-code", error.code.encode()),
    ]
    return Response(200, b"", CONTENT_TYPE, [_ENCODINGS], trailers)


def timeout_seconds(request: HttpRequest) -> float | None:
    if (given := request.headers.get(b"grpc-timeout")) is None:
        return None
    if not (timeout := _TIMEOUT.fullmatch(given)):
        raise InvalidArgument(f"a grpc-timeout is like 100m, not {given!r:.40}")
    return int(timeout[1]) * _SECONDS[timeout[2]]


def _inflate(request: HttpRequest, flag: int, data: bytes, max_bytes: int) -> bytes:
    encoding = request.headers.get(b"grpc-encoding", b"identity")
    if flag != 1 or encoding == b"identity":
        raise InvalidArgument("a message is marked as compressed, but its call names no encoding")
    if encoding not in _WINDOW_BITS:
        raise Unimplemented(f"use gzip or deflate, not {encoding.decode('latin-1')!r:.40}")
    inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        inflated = inflater.decompress(data, max_bytes + 1)
    except zlib.error as error:
        raise InvalidArgument(f"the request cannot be decompressed: {error}") from None
    check_size(len(inflated), max_bytes)
    if not inflater.eof or inflater.unused_data:
        raise InvalidArgument("the request is not one whole compressed stream")
    return inflated
