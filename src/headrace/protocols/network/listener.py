"""Accepting connections on one port.

The broker accepts them itself, rather than through asyncio's server, so that a socket counts from
its first moment, and can be dropped in the middle of its TLS handshake.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from headrace.broker.futures import try_set_result
from headrace.logs import OccasionalWarning
from headrace.protocols.network.client_socket import ClientSocket
from headrace.protocols.network.open_sockets import SPARE_SOCKETS, OpenSockets

_BACKLOG = 4096
_ACCEPTS_PER_TURN = SPARE_SOCKETS // 2  # So that each can be heard before it must make way.
_RETRY_SECONDS = 0.1
_POLL_SECONDS = 0.01


class Listener:
    """Gives each client of one port a `ClientSocket`."""

    def __init__(
        self,
        listening: socket.socket,
        make_socket: Callable[[Callable[[ClientSocket], None]], ClientSocket],
        open_sockets: OpenSockets,
        tls: Callable[[], ssl.SSLContext] | None,
    ) -> None:
        """`tls` is asked at each handshake, so a renewed certificate is used at once."""
        self._listening = listening
        self._make_socket = make_socket
        self._open_sockets = open_sockets
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._sockets: set[ClientSocket] = set()
        self._cannot_accept = OccasionalWarning("cannot accept connections")
        self._handshake_failed = OccasionalWarning("a client's TLS handshake failed")
        listening.listen(_BACKLOG)
        listening.setblocking(False)
        self._start_accepting()

    async def close(self, grace_seconds: float) -> None:
        """Requests that are under way get a moment to be answered."""
        if self._listening.fileno() >= 0:
            self._loop.remove_reader(self._listening)
            self._listening.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_seconds):
                while self._sockets:
                    for each in list(self._sockets):
                        each.shut_down()
                    await asyncio.sleep(_POLL_SECONDS)
        for each in list(self._sockets):
            each.abort()

    def _start_accepting(self) -> None:
        if self._listening.fileno() >= 0:
            self._loop.add_reader(self._listening, self._accept)

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                accepted, (host, *_) = self._listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # For lack of descriptors or memory, which may pass.
                self._cannot_accept.log(cause=error.strerror)
                self._loop.remove_reader(self._listening)
                self._loop.call_later(_RETRY_SECONDS, self._start_accepting)
                return
            self._sockets.add(client := self._make_socket(self._forget))
            client.handshake = self._loop.create_task(self._open(accepted, client))
            client.handshake.add_done_callback(partial(self._opened, accepted, host, client))
            self._open_sockets.add(client)

    async def _open(self, accepted: socket.socket, client: ClientSocket) -> None:
        accepted.setblocking(False)
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not self._tls:
            await self._loop.connect_accepted_socket(lambda: client, accepted)
            return
        async with asyncio.timeout(self._open_sockets.timeouts.read_ms / 1000):
            await self._first_byte(accepted)  # TLS takes large buffers, so the silent get none.
            await self._loop.connect_accepted_socket(lambda: client, accepted, ssl=self._tls())

    async def _first_byte(self, accepted: socket.socket) -> None:
        readable: asyncio.Future[None] = self._loop.create_future()
        self._loop.add_reader(accepted, try_set_result, readable, None)
        try:
            await readable
        finally:
            self._loop.remove_reader(accepted)

    def _opened(
        self, accepted: socket.socket, host: str, client: ClientSocket, done: asyncio.Task[object]
    ) -> None:
        client.handshake = None
        if done.cancelled() or done.exception():
            if not done.cancelled() and isinstance(error := done.exception(), ssl.SSLError):
                self._handshake_failed.log(client=host, cause=_explain(error))
            client.abort()
            accepted.close()

    def _forget(self, client: ClientSocket) -> None:
        self._sockets.discard(client)
        self._open_sockets.discard(client)


def _explain(error: ssl.SSLError) -> str:
    reason = error.reason or str(error)
    if reason in ("NO_SHARED_SIGNATURE_ALGORITHMS", "NO_SUITABLE_SIGNATURE_ALGORITHM"):
        return "the client does not support the type of this certificate's key; try RSA or P-256"
    return reason.lower().replace("_", " ")
