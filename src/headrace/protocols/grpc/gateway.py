"""Running gRPC handlers: checking the caller's key, reading requests, and reporting errors."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from time import perf_counter
from typing import NamedTuple, NoReturn, TypeVar
from urllib.parse import unquote

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from grpc.aio import ServicerContext

from headrace.broker.api import Session, to_client_error
from headrace.broker.grants import Right
from headrace.broker.node import Node
from headrace.errors import HeadraceError, InvalidArgument, PermissionDenied
from headrace.protocols.bearer_token import secret_of
from headrace.protocols.read_timeout import ReadTimeout

M = TypeVar("M", bound=Message)
Context = ServicerContext[bytes, bytes]


class Call:
    """One gRPC call, as a handler sees it."""

    def __init__(self, session: Session, context: Context, read_timeout: ReadTimeout) -> None:
        self.session = session
        self._context = context
        self._read_timeout = read_timeout

    @property
    def peer(self) -> str:
        return unquote(self._context.peer().partition(":")[2])

    async def request(self, kind: type[M], right: Right) -> M:
        """The first request, which must come promptly. It will take this right on some queue."""
        self.session.identity.require_if_anonymous(right)
        while self.session.congested:
            await self.session.synced()
        with self._read_timeout:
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
        await self._context.send_initial_metadata((("headrace-accepted", "true"),))

    async def send(self, reply: Message) -> None:
        await self._context.write(reply.SerializeToString())


Handler = Callable[[Call], Awaitable[Message | None]]
"""Returns its reply, or sends a stream of them."""


class Service(NamedTuple):
    """A service's definition, and a handler for each of its methods."""

    descriptor: ServiceDescriptor
    handlers: Mapping[str, Handler]


class Gateway:
    """Turns services into grpcio's handlers, and runs each call in a session of its own."""

    def __init__(self, broker: Node, read_timeout_ms: int) -> None:
        self._broker = broker
        self._unary_calls = 0
        self._read_timeout = ReadTimeout(read_timeout_ms)

    def expose(self, service: Service) -> grpc.GenericRpcHandler:
        """Every request is taken as a stream, so that it is read only once its caller is in."""
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {}
        for method in service.descriptor.methods:
            handler = service.handlers[method.name]
            serve = partial(self._serve if method.server_streaming else self._serve_unary, handler)
            methods[method.name] = (
                grpc.stream_stream_rpc_method_handler(serve)
                if method.server_streaming
                else grpc.stream_unary_rpc_method_handler(serve)
            )
        return grpc.method_handlers_generic_handler(service.descriptor.full_name, methods)

    async def _serve_unary(self, handler: Handler, _: object, context: Context) -> bytes | None:
        # grpcio hands calls over one by one, and none while the loop is syncing. So with syncs on
        # the loop, each call would pay for one of its own.
        if self._unary_calls:
            self._broker.keep_loop_free()
        self._unary_calls += 1
        try:
            return await self._serve(handler, _, context)
        finally:
            self._unary_calls -= 1

    async def _serve(self, handler: Handler, _: object, context: Context) -> bytes | None:
        try:
            self._broker.check_open()
            session, began = self._broker.open_session(), perf_counter()
            try:
                _admit(session, context)
                reply = await handler(Call(session, context, self._read_timeout))
            finally:
                session.close()
                if not session.has_waited:
                    self._broker.timings.grpc.observe_since(began)
        except grpc.aio.BaseError:  # The client has gone.
            return None
        except Exception as error:
            refusal = to_client_error(error)
            await self._broker.synced()
            await abort(context, refusal)
        return None if reply is None else reply.SerializeToString()


async def abort(context: Context, refusal: HeadraceError) -> NoReturn:
    status = getattr(grpc.StatusCode, refusal.grpc_status)
    try:
        await context.abort(status, str(refusal), (("headrace-code", refusal.code),))
    except grpc.aio.InternalError:
        # gRPC has ended the call itself, as for an oversize request. Older versions would log this.
        raise asyncio.CancelledError from None


def _admit(session: Session, context: Context) -> None:
    metadata = dict(context.invocation_metadata() or ())
    if "origin" in metadata:
        raise PermissionDenied("this call comes from a page in a browser (see its origin)")
    if secret := secret_of(str(metadata.get("authorization", "")).encode()):
        session.sign_in(secret)
    session.identity.grants()
