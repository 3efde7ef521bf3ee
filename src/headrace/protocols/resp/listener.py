"""The sockets of RESP: accepting them, and carrying their bytes to and from a `Connection`."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from typing import NoReturn, cast

import structlog

from headrace.broker.grants import Grants
from headrace.broker.node import Node
from headrace.errors import HeadraceError
from headrace.protocols.resp import replies
from headrace.protocols.resp.busy_poll import BusyPoller
from headrace.protocols.resp.call import ClientInfo, ListenerOptions
from headrace.protocols.resp.connection import Connection

log = structlog.get_logger()

_LINGER_SECONDS = 2.0

_ids = count(1)


class SocketTransport(asyncio.Protocol):
    """Stands between one of asyncio's transports and a `Connection`."""

    connection: Connection  # Unless the broker refused it.

    def __init__(
        self,
        broker: Node,
        open_transports: set["SocketTransport"],
        listener_options: ListenerOptions,
        grants: Grants | None = None,
        busy_poller: BusyPoller | None = None,
    ) -> None:
        self._broker = broker
        self._open_transports = open_transports
        self._listener_options = listener_options
        self._grants = grants
        self._busy_poller = busy_poller
        self._is_open = False  # It has a connection, and has not yet told that it is lost.
        self._input_ended = False
        self.silent_ms = 0
        self._heard = True
        self._watchdog: asyncio.TimerHandle | None = None

    # What asyncio tells it

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        ends = (transport.get_extra_info(end) or "??" for end in ("peername", "sockname"))
        address, local_address = ("{}:{}".format(*end) for end in ends)
        client = ClientInfo(next(_ids), address, local_address, self._broker.scheduler.now_ms())
        try:
            self.connection = Connection(
                self._broker, self, client, self._listener_options, self._grants
            )
        except HeadraceError as refusal:
            self._socket.write(replies.error(refusal))
            self.end()
        else:
            self._is_open = True
            self._open_transports.add(self)

    def data_received(self, data: bytes) -> None:
        self._heard, self.silent_ms = True, 0
        if self._busy_poller:
            self._busy_poller.heard()
        if self._is_open:
            self.connection.receive(data)

    def eof_received(self) -> bool:
        """Returns whether the socket stays open for the replies, which with TLS it cannot."""
        if not (self._is_open and self._socket.can_write_eof()):
            return False
        self._input_ended = True
        self.connection.end_input()
        return True

    def pause_writing(self) -> None:
        if self._is_open:
            self.connection.pause_writing()

    def resume_writing(self) -> None:
        if self._is_open:
            self.connection.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._is_open:
            self._is_open = False
            self._open_transports.remove(self)
            self.connection.lose()

    # What the connection asks of it

    def write(self, data: bytes) -> None:
        if data and not self._socket.is_closing():
            self._socket.write(data)
            if self._busy_poller:
                self._busy_poller.replied()

    def unwritten_bytes(self) -> int:
        return self._socket.get_write_buffer_size()

    def set_reading(self, reading: bool) -> None:
        if not self._socket.is_closing():
            (self._socket.resume_reading if reading else self._socket.pause_reading)()

    def expect_heartbeats(self, timeout_ms: int) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        if timeout_ms:
            loop = asyncio.get_running_loop()
            self._watchdog = loop.call_later(timeout_ms / 1000, self._check_heard, timeout_ms)

    def end(self) -> None:
        """Closing at once, with input unread, would reset the connection and lose the reply."""
        if self._socket.is_closing():
            return
        self.connection_lost(None)
        if self._input_ended or not self._socket.can_write_eof():
            self._socket.close()
        else:
            self._socket.write_eof()
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._socket.close)

    def close(self) -> None:
        self._socket.close()

    def _check_heard(self, timeout_ms: int) -> None:
        if self._heard:
            self._heard = False
            self.expect_heartbeats(timeout_ms)
        else:
            label = self.connection.session.connection.label
            log.warning("dropped a silent connection", label=label)
            self._socket.abort()


@asynccontextmanager
async def serving(
    broker: Node,
    listening: socket.socket,
    listener_options: ListenerOptions,
    tls: ssl.SSLContext | None,
) -> AsyncIterator[None]:
    transports: set[SocketTransport] = set()
    timeout_seconds = listener_options.read_timeout_ms / 1000
    busy_poller = (
        BusyPoller(listener_options.busy_poll_ms) if listener_options.busy_poll_ms else None
    )
    server = await asyncio.get_running_loop().create_server(
        lambda: SocketTransport(broker, transports, listener_options, busy_poller=busy_poller),
        sock=listening,
        backlog=4096,
        ssl=tls,
        ssl_handshake_timeout=timeout_seconds if tls else None,
    )
    watching = asyncio.create_task(_watch(transports, timeout_seconds))
    try:
        yield
    finally:
        broker.closing = True
        watching.cancel()
        server.close()
        for each in list(transports):
            each.close()


async def _watch(transports: set[SocketTransport], timeout_seconds: float) -> NoReturn:
    """One round for all is cheaper than a timer for each read."""
    while True:
        await asyncio.sleep(timeout_seconds)
        for each in list(transports):
            each.connection.check_silence(each.silent_ms)
            each.silent_ms += round(1000 * timeout_seconds)
