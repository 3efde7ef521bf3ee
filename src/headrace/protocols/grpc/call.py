"""One gRPC call, as a handler sees it."""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from grpc.aio import ServicerContext

from headrace.broker.grants import Right
from headrace.errors import InvalidArgument
from headrace.protocols.hosts import AnySession
from headrace.protocols.read_timeout import ReadTimeout

M = TypeVar("M", bound=Message)
Context = ServicerContext[bytes, bytes]


class Call:
    def __init__(self, session: AnySession, context: Context, patience: ReadTimeout) -> None:
        self.session = session
        self._context = context
        self._patience = patience

    @property
    def peer(self) -> str:
        return unquote(self._context.peer().partition(":")[2])

    async def request(self, kind: type[M], right: Right) -> M:
        """The first request, which must come promptly. It will take this right on some queue."""
        self.session.require_if_anonymous(right)
        while self.session.congested:
            await self.session.synced()
        with self._patience:
            request = await self.next_request(kind)
        if request is None:
            raise InvalidArgument(f"the call ended without a {kind.DESCRIPTOR.name}")
        return request

    async def next_request(self, kind: type[M]) -> M | None:
        """However long it takes. None after the last."""
        data = await self._context.read()
        await self.session.scheduler.admit()
        try:
            return kind.FromString(data) if isinstance(data, bytes) else None
        except DecodeError:
            raise InvalidArgument(f"the request is not a valid {kind.DESCRIPTOR.name}") from None

    async def accept(self) -> None:
        """Tell the client of a stream that it is in, which may be long before any reply."""
        await self.session.synced()
        await self._context.send_initial_metadata((("headrace-accepted", "true"),))

    async def send(self, reply: Message) -> None:
        await self._context.write(reply.SerializeToString())


Handler = Callable[[Call], Awaitable[Message | None]]
"""Returns its reply, or sends a stream of them."""


class Service(NamedTuple):
    descriptor: ServiceDescriptor
    handlers: Mapping[str, Handler]
