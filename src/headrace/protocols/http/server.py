"""HTTP/1.1 and HTTP/2 by Granian, on the broker's event loop.

Granian calls embedding experimental, so its version is pinned and only this module knows it.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from granian.constants import Interfaces, SSLProtocols
from granian.http import HTTP1Settings, HTTP2Settings
from granian.net import SocketHolder  # type: ignore[attr-defined]
from granian.server.embed import Server

from headrace.protocols.http.gateway import Gateway
from headrace.protocols.tls import TlsFiles

_BACKLOG = 4096
_MAX_HEAD_BYTES = 2**18  # Room for a query string with a message's headers.
_PING_MS = 30_000
_GRACE_SECONDS = 0.5  # Granian would wait for ever for a client that has stalled.


class _Server(Server):
    """Granian's embedded server, on a socket that the broker has already bound."""

    listening: socket.socket

    def _init_shared_socket(self) -> None:
        """Granian's own would share a port that is taken, and not tell which free one it got."""
        self._shd = SocketHolder(self.listening.detach(), False, _BACKLOG)  # type: ignore


@asynccontextmanager
async def serving(
    gateway: Gateway,
    listening: socket.socket,
    tls: TlsFiles | None,
    max_connections: int,
    read_timeout_ms: int,
) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Yields a way to stop before the block ends."""
    server = _Server(
        gateway,
        interface=Interfaces.ASGINL,
        runtime_blocking_threads=1,
        websockets=False,
        backpressure=max_connections,
        http1_settings=HTTP1Settings(read_timeout_ms, max_buffer_size=_MAX_HEAD_BYTES),
        http2_settings=HTTP2Settings(
            keep_alive_interval=_PING_MS, max_headers_size=_MAX_HEAD_BYTES
        ),
        log_enabled=False,
        ssl_cert=tls.cert if tls else None,
        ssl_key=tls.key if tls else None,
        ssl_ca=tls.client_ca if tls else None,
        ssl_client_verify=bool(tls and tls.client_ca),
        ssl_protocol_min=SSLProtocols.tls12,
    )
    listening.listen(_BACKLOG)
    listening.setblocking(False)
    server.listening = listening
    running = asyncio.create_task(server.serve())

    async def stop() -> None:
        server.stop()  # type: ignore[no-untyped-call]
        await asyncio.wait([running], timeout=_GRACE_SECONDS)
        running.cancel()

    try:
        yield stop
    finally:
        await stop()
