"""One blocking connection to a broker."""

import math
import select
import socket
from typing import Any

from headrace.client import codec
from headrace.client.protocol import Endpoint, new_reader
from headrace.wire.address import keep_alive


class Connection:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        address, tls = endpoint.location.address, endpoint.location.tls
        self._socket = socket.create_connection(address, endpoint.timeout)
        self._reader = new_reader()
        self._buffer = bytearray(2**18)
        self._wait = 0.0
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            keep_alive(self._socket)
            if tls:
                self._socket = tls.wrap_socket(self._socket, server_hostname=address.host)
            self._poller = select.poll()
            self._poller.register(self._socket, select.POLLIN)
            self.max_request = endpoint.max_request(self.call(endpoint.greeting(), 0))
        except BaseException:
            self.close()
            raise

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
            if isinstance(error, codec.ProtocolError):
                raise self._endpoint.not_a_broker() from None
            raise
        return reply

    def close(self) -> None:
        self._socket.close()
