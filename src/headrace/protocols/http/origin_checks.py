"""Keeping out pages of other sites, which a browser on the broker's machine would let in."""

import ipaddress
from collections.abc import Collection, Mapping
from functools import lru_cache

from headrace.errors import PermissionDenied


def check_origin(headers: Mapping[bytes, bytes]) -> None:
    """A browser names the page behind any request that could change something or be read."""
    origin = headers.get(b"origin")
    if origin is not None and origin.partition(b"://")[2] != headers.get(b"host"):
        raise PermissionDenied("this request comes from a page on another site (see its Origin)")


def check_host(headers: Mapping[bytes, bytes], allowed: Collection[str]) -> None:
    """A site can point its own name at this machine, and so become the same origin."""
    name = _rebindable_name(headers.get(b"host", b"localhost")[:300])
    if name is not None and name not in allowed:
        raise PermissionDenied(
            f"a request without a key may not call this broker {name!r:.80}; "
            "use localhost, or add that name to allowed_hosts"
        )


@lru_cache(maxsize=16)
def _rebindable_name(host: bytes) -> str | None:
    if host.startswith(b":") and host[1:].isdigit():  # Go sends this. A page's URL has a name.
        return None
    text = host.decode("latin-1").lower()
    name = text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return None if name == "localhost" else name
    return None
