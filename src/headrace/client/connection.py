"""One blocking connection to a broker."""

import math
import select
import socket
from typing import Any, Self

from headrace.client import resp_codec
from headrace.client.protocol import Endpoint, Word, new_reader, not_a_broker
from headrace.client.routing import Search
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
