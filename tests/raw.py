"""RESP over a bare socket, for tests in which a library would hide what happens."""

import socket
from contextlib import suppress

import hiredis

from tests.support import port_of


def pack(*words):
    return hiredis.pack_command(words)


class Raw:
    """Replies have text in place of bytes, and an error is a string that begins with `-`."""

    def __init__(self, broker):
        self.socket = socket.create_connection(("127.0.0.1", port_of(broker)), timeout=30)
        self._reader = hiredis.Reader(encoding="latin-1", replyError=lambda text: "-" + text)

    def __call__(self, line, *more):
        self.socket.sendall(pack(*line.split(), *more))
        return self.read()

    def send(self, *lines):
        self.socket.sendall(b"".join(pack(*line.split()) for line in lines))

    def read(self):
        while (reply := self._reader.gets()) is False:
            if not (data := self.socket.recv(2**16)):
                raise EOFError
            self._reader.feed(data)
        return reply

    def read_to_end(self):
        replies = []
        with suppress(EOFError, ConnectionResetError):
            while True:
                replies.append(self.read())
        return replies
