"""Accepting RESP connections."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from headrace.broker.broker import Broker
from headrace.protocols.resp.connection import Connection


@asynccontextmanager
async def serving(broker: Broker, listening: socket.socket) -> AsyncIterator[None]:
    connections: set[Connection] = set()
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(broker, connections), sock=listening, backlog=4096
    )
    try:
        yield
        await broker.engine.committer.synced()  # So that the last replies go out.
    finally:
        broker.closing = True
        server.close()
        for connection in list(connections):
            connection.close()
