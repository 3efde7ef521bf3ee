"""A gRPC call that streams, as its handler sees it."""

from typing import TypeVar

from google.protobuf.message import Message

from headrace.broker.grants import Right
from headrace.errors import InvalidArgument
from headrace.protocols.grpc import framing
from headrace.protocols.http.request import ClientGone, HttpRequest, Response

M = TypeVar("M", bound=Message)

_ACCEPTED = Response(200, b"", framing.CONTENT_TYPE, [(b"headrace-accepted", b"true")])


class Call:
    """Its reads and waits raise `ClientGone` once the client has cancelled it."""

    def __init__(self, request: HttpRequest) -> None:
        self.http = request
        self.session = request.session
        self._max_bytes = framing.max_message_bytes(self.session.limits)

    async def request(self, kind: type[M], right: Right) -> M:
        """The first request, which must come promptly. It will take this right on some queue."""
        self.session.identity.require_if_anonymous(right)
        if (request := await self._read(kind, may_pause_first=False)) is None:
            raise InvalidArgument(f"the call ended without a {kind.DESCRIPTOR.name}")
        return request

    async def next_request(self, kind: type[M], max_bytes: int | None = None) -> M | None:
        """However long it takes to begin. None after the last."""
        self._max_bytes = max_bytes or self._max_bytes
        return await self._read(kind, may_pause_first=True)

    def accept(self) -> None:
        """Tell the client that it is in, which may be long before any reply."""
        self.http.begin_response(_ACCEPTED)

    def send(self, encoded: bytes) -> None:
        """`drain` waits until it has left."""
        self.accept()
        self.http.write(encoded)

    async def drain(self) -> None:
        await self.http.drain()

    async def _read(self, kind: type[M], may_pause_first: bool) -> M | None:
        if not (prefix := await self.http.read_exactly(framing.PREFIX.size, may_pause_first)):
            return None
        if len(prefix) < framing.PREFIX.size:
            raise ClientGone
        flag, size_bytes = framing.PREFIX.unpack(prefix)
        framing.check_size(size_bytes, self._max_bytes)
        if len(data := await self.http.read_exactly(size_bytes)) < size_bytes:
            raise ClientGone
        await self.session.scheduler.admit()
        return framing.decode(self.http, flag, data, kind, self._max_bytes)
