"""A gRPC service as routes, and the gateway that serves them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message

from headrace.broker.api import Session
from headrace.broker.grants import Right
from headrace.broker.node import Node
from headrace.errors import PermissionDenied, Stalled
from headrace.protocols.grpc import framing
from headrace.protocols.grpc.call import Call
from headrace.protocols.http.gateway import Gateway
from headrace.protocols.http.request import HttpRequest, Response
from headrace.protocols.http.routing import AuthMode, Deferred, Handler, Route, WholeBody

M = TypeVar("M", bound=Message)


class Method(NamedTuple):
    """The parts of a route that a service chooses."""

    handler: Handler
    body: WholeBody | None = None
    auth: AuthMode = AuthMode.KEY


class Service(NamedTuple):
    """A service's definition, and each of its methods by name."""

    descriptor: ServiceDescriptor
    methods: Mapping[str, Method]

    def routes(self) -> Iterable[Route]:
        for name, (handler, body, auth) in self.methods.items():
            path = f"/{self.descriptor.full_name}/{name}"
            yield Route("POST", path, handler, framing.refuse, auth, body, framing.reply)


def unary(
    kind: type[M],
    right: Right,
    serve: Callable[[Session, M], Deferred[Any]],
    auth: AuthMode = AuthMode.KEY,
) -> Method:
    """One request, which will take this right on some queue, and one reply."""

    def handle(request: HttpRequest) -> Deferred[Any]:
        return serve(request.session, framing.decode_sole(request, kind))

    return Method(handle, WholeBody(framing.max_message_bytes, framing.LIMIT_NAME, right), auth)


def streaming(serve: Callable[[Call], Awaitable[None]]) -> Method:
    return Method(lambda request: within_deadline(request, lambda: serve(Call(request))))


async def within_deadline(request: HttpRequest, serve: Callable[[], Awaitable[None]]) -> None:
    try:
        async with asyncio.timeout(framing.timeout_seconds(request)):
            await serve()
    except TimeoutError:
        raise Stalled("the call's deadline has passed") from None


class GrpcGateway(Gateway):
    """Takes only gRPC calls, and none from a browser."""

    def __init__(self, broker: Node, services: Iterable[Service]) -> None:
        routes = [route for service in services for route in service.routes()]
        super().__init__(broker, routes, framing.refuse, hosts=None)
        self._timing = broker.timings.grpc

    def serve(self, request: HttpRequest) -> None:
        if request.headers.get(b"content-type", b"").startswith(framing.CONTENT_TYPE):
            Gateway.serve(self, request)
        else:
            request.respond(Response(415, b"this port speaks gRPC; HTTP has a port of its own\n"))

    def _check_origin(self, request: HttpRequest) -> None:
        raise PermissionDenied("this call comes from a page in a browser (see its origin)")

    def _no_route(self, request: HttpRequest) -> Response:
        shown = request.path.decode(errors="replace")
        return framing.refuse(framing.Unimplemented(f"there is no method {shown!r:.100}"))
