"""Where a broker is."""

import socket
from typing import NamedTuple
from urllib.parse import urlsplit

from headrace.errors import InvalidArgument

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 7379


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, host: str = DEFAULT_HOST, port: int = DEFAULT_PORT) -> "Address":
        """From `host:port`, where either may be left out, or a port alone."""
        try:
            parts = urlsplit("//" + (f":{text}" if text.isdigit() else text))
            port = port if parts.port is None else parts.port
            if parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc:
                raise ValueError
            (parts.hostname or "").encode("idna")  # As the resolver will, less politely.
        except ValueError:
            shown = text.rpartition("@")[2]  # Never repeat a password.
            raise InvalidArgument(
                f"{shown!r} is not an address; write it like {DEFAULT_HOST}:{DEFAULT_PORT}"
            ) from None
        return cls(parts.hostname or host, port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def keep_alive(connection: socket.socket) -> None:
    """Have the kernel notice a vanished peer in about a minute. Accepted sockets inherit this."""
    if connection.family == socket.AF_UNIX:
        return
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
