"""Accepting RESP connections."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from headrace.broker.node import Node
from headrace.protocols.resp.busy_poll import BusyPoller
from headrace.protocols.resp.call import ListenerOptions
from headrace.protocols.resp.connection import Connection


@asynccontextmanager
async def serving(
    broker: Node,
    listening: socket.socket,
    listener_options: ListenerOptions,
    tls: ssl.SSLContext | None,
) -> AsyncIterator[None]:
    connections: set[Connection] = set()
    timeout_seconds = listener_options.read_timeout_ms / 1000
    busy_poller = (
        BusyPoller(listener_options.busy_poll_ms) if listener_options.busy_poll_ms else None
    )
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(broker, connections, listener_options, busy_poller=busy_poller),
        sock=listening,
        backlog=4096,
        ssl=tls,
        ssl_handshake_timeout=timeout_seconds if tls else None,
    )
    watching = asyncio.create_task(_watch(connections, timeout_seconds))
    try:
        yield
    finally:
        broker.closing = True
        watching.cancel()
        server.close()
        for connection in list(connections):
            connection.close()


async def _watch(connections: set[Connection], timeout_seconds: float) -> NoReturn:
    """One round for all is cheaper than a timer for each read."""
    while True:
        await asyncio.sleep(timeout_seconds)
        for connection in list(connections):
            connection.check_progress()
