"""One blocking connection to a broker."""

import asyncio
import math
import select
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, Self, cast

from headrace.client import resp_codec
from headrace.client.protocol import Endpoint, Operation, Word, new_reader, not_a_broker, pack
from headrace.client.routing import Search
from headrace.errors import LeaseLost
from headrace.wire.address import Address, keep_alive


class Connection:
    def __init__(self, endpoint: Endpoint, address: Address) -> None:
        self.address = address
        self._endpoint = endpoint
        tls = endpoint.location.tls
        self._socket = socket.create_connection(address, endpoint.connect_timeout)
        self._reader = new_reader()
        self._buffer = bytearray(2**18)
        self._wait = 0.0
        try:
            self._socket.settimeout(endpoint.timeout)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            keep_alive(self._socket)
            if tls:
                self._socket = tls.wrap_socket(self._socket, server_hostname=address.host)
            self._poller = select.poll()
            self._poller.register(self._socket, select.POLLIN)
            self.greet()
        except BaseException:
            self.close()
            raise

    @classmethod
    def reach(cls, endpoint: Endpoint, words: list[Word], known: dict[Address, Self]) -> Self:
        """The best connection for a command: one of those known, or else a new one among them."""
        for address in [address for address, each in known.items() if not each.usable]:
            known.pop(address).close()
        for address in (search := Search(endpoint.directory, words)):
            with search.trying(address):
                if address not in known:
                    known[address] = cls(endpoint, address)
                elif endpoint.directory.is_stale:
                    known[address].greet()
        return known[search.found]

    def greet(self) -> None:
        greeting = self.call(self._endpoint.greeting(), 0)
        self.max_request = self._endpoint.greeted(self.address, greeting)

    @property
    def usable(self) -> bool:
        """Between calls, the only thing to read is the broker's goodbye."""
        return self._socket.fileno() >= 0 and not self._poller.poll(0)

    def call(self, request: bytes, wait: float) -> Any:
        """The reply, which may be an error. If anything interrupts, the connection is closed."""
        try:
            if wait != self._wait:
                self._wait = wait
                self._socket.settimeout(None if wait == math.inf else self._endpoint.timeout + wait)
            unsent = memoryview(request)
            while unsent:  # Not sendall: its timeout would cover the whole of a large request.
                unsent = unsent[self._socket.send(unsent) :]
            while (reply := self._reader.gets()) is False:
                count = self._socket.recv_into(self._buffer)
                if not count:
                    raise ConnectionError("the broker closed the connection")
                self._reader.feed(self._buffer, 0, count)
        except BaseException as error:
            self.close()
            if isinstance(error, resp_codec.ProtocolError):
                raise not_a_broker(self.address) from None
            raise
        return reply

    def close(self) -> None:
        self._socket.close()


# One asyncio connection to a broker.


class AsyncConnection(asyncio.Protocol):
    max_request: int

    def __init__(self, endpoint: Endpoint, address: Address) -> None:
        self.address = address
        self.on_push: Callable[[list[Any]], None] = lambda items: None
        self.on_lost: Callable[[], None] = lambda: None
        self._endpoint = endpoint
        self._reader = new_reader()
        self._loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[Any] | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._received_bytes = 0

    @classmethod
    async def reach(cls, endpoint: Endpoint, words: list[Word], known: dict[Address, Self]) -> Self:
        """As `Connection.reach`."""
        for address in [address for address, each in known.items() if not each.usable]:
            del known[address]
        for address in (search := Search(endpoint.directory, words)):
            with search.trying(address):
                if address not in known:
                    known[address] = await cls._open(endpoint, address)
                elif endpoint.directory.is_stale:
                    await known[address].greet()
        return known[search.found]

    @classmethod
    async def _open(cls, endpoint: Endpoint, address: Address) -> Self:
        loop, connect = asyncio.get_running_loop(), partial(cls, endpoint, address)
        async with asyncio.timeout(endpoint.connect_timeout):
            _, connection = await loop.create_connection(
                connect, *address, ssl=endpoint.location.tls
            )
        try:
            await connection.greet()
        except BaseException:
            connection.close()
            raise
        return connection

    async def greet(self) -> None:
        greeting = await self.call(self._endpoint.greeting(), 0)
        self.max_request = self._endpoint.greeted(self.address, greeting)

    @property
    def usable(self) -> bool:
        return not self._transport.is_closing()

    async def call(self, request: bytes, wait: float) -> Any:
        """The reply, which may be an error. If anything interrupts, the connection is closed."""
        if not self.usable:
            raise ConnectionError("the broker closed the connection")
        self._reply = self._loop.create_future()
        self._transport.write(request)
        if wait != math.inf:
            self._watch(self._endpoint.timeout + wait, None)
        try:
            return await self._reply
        except BaseException:
            self.close()
            raise
        finally:
            if self._watchdog:
                self._watchdog.cancel()

    async def ask(self, words: list[Word]) -> None:
        """One try at a command whose only news is an error."""
        if isinstance(reply := await self.call(pack(words), 0), Exception):
            raise reply

    async def settle(self, operation: Operation[None]) -> list[str]:
        """Run it here, since this connection's loss ends the leases. Returns the stale receipts."""
        try:
            for command in operation:
                if isinstance(reply := await self.call(pack(command.words), 0), Exception):
                    operation.throw(reply)
        except LeaseLost as lost:
            return lost.receipts
        return []

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        keep_alive(transport.get_extra_info("socket"))
        self.descriptor: int = transport.get_extra_info("socket").fileno()

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        self._reader.feed(data)
        try:
            while (reply := self._reader.gets()) is not False:
                if isinstance(reply, resp_codec.Push):
                    self.on_push(reply)
                elif self._reply and not self._reply.done():
                    self._reply.set_result(reply)
        except resp_codec.ProtocolError:
            self._fail(not_a_broker(self.address))

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail(ConnectionError("the broker closed the connection"))
        self.on_lost()

    def _watch(self, seconds: float, progress_before: tuple[int, int] | None) -> None:
        """Only silence is a timeout: a large transfer may take as long as it needs."""
        progress = self._received_bytes, self._transport.get_write_buffer_size()
        if progress == progress_before:
            self._fail(TimeoutError("timed out"))
        else:
            self._watchdog = self._loop.call_later(seconds, self._watch, seconds, progress)

    def _fail(self, error: Exception) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(error)
