"""Percent-encoding: names in paths, query strings, and forms whose values may be any bytes."""

import binascii
import re

from headrace.errors import InvalidArgument, TooLarge

_MAX_FIELDS = 1000
_BAD_ESCAPE = re.compile(rb"%(?![0-9a-fA-F]{2})")


def unescape(data: bytes) -> bytes:
    if b"%" not in data:
        return data
    if bad := _BAD_ESCAPE.search(data):
        shown = data[bad.start() : bad.start() + 3].decode(errors="replace")
        raise InvalidArgument(f"{shown!r} is not a percent escape; write a % sign as %25")
    # Quoted-printable is the same but for its sign, and unlike urllib it is decoded in C.
    return binascii.a2b_qp(data.replace(b"=", b"=3D").replace(b"%", b"="))


def text(data: bytes, what: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise InvalidArgument(f"{what} is not UTF-8") from None


def fields(data: bytes) -> list[tuple[str, bytes]]:
    if data.count(b"&") >= _MAX_FIELDS:
        raise TooLarge(f"a form or query may have at most {_MAX_FIELDS:,} fields")
    pairs = [each.partition(b"=") for each in data.replace(b"+", b" ").split(b"&") if each]
    return [(unescape(name).decode(errors="replace"), unescape(value)) for name, _, value in pairs]
