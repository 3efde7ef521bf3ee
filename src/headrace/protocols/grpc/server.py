"""The gRPC listener, with the standard health and reflection services."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection, reflection_pb2

from headrace.broker.node import Node
from headrace.errors import HeadraceError, InvalidArgument
from headrace.protocols.grpc.gateway import Call, Context, Gateway, Service, abort
from headrace.protocols.read_timeout import ReadTimeout
from headrace.protocols.tls import TlsFiles
from headrace.protocols.unauthenticated_limit import UnauthenticatedLimit
from headrace.wire.address import Address

_GRACE_SECONDS = 0.5
_PING_MS = 30_000
_FRAMING_BYTES = 2**16  # Of a request, beyond its body and headers.

_MAX_REQUEST_BYTES = 1024

_Method = Callable[[HealthCheckRequest, Context], Awaitable[Any]]


class Server:
    """grpcio's server, set to the broker's limits."""

    def __init__(self, broker: Node, services: Sequence[Service], read_timeout_ms: int) -> None:
        limits = broker.limits
        options = {
            "grpc.so_reuseport": 0,  # Or two brokers would share a port, and split its clients.
            "grpc.max_receive_message_length": min(
                limits.max_body + limits.max_headers + _FRAMING_BYTES, limits.max_request
            ),
            "grpc.max_allowed_incoming_connections": limits.max_connections,
            "grpc.server_handshake_timeout_ms": min(read_timeout_ms, 2**31 - 1),
            "grpc.keepalive_time_ms": _PING_MS,
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.max_ping_strikes": 0,  # Clients may ping as often as they like.
        }
        self._names = [each.descriptor.full_name for each in services]
        self._health = health.aio.HealthServicer()
        gateway = Gateway(broker, read_timeout_ms)
        # gRPC gathers a request of up to `max_body` before it shows any, so few are read at once.
        unauthenticated = UnauthenticatedLimit(max_reads=3, grace_seconds=0.1)
        names = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        handlers = [
            gateway.expose(each) for each in (*services, _reflection(names, unauthenticated))
        ]
        handlers.append(expose_health(self._health, unauthenticated, ReadTimeout(read_timeout_ms)))
        self._server = grpc.aio.server(handlers=handlers, options=list(options.items()))

    async def start(self, address: Address, tls: TlsFiles | None) -> None:
        try:
            if tls:
                self._server.add_secure_port(str(address), _credentials(tls))
            else:
                self._server.add_insecure_port(str(address))
        except RuntimeError:
            raise InvalidArgument(f"gRPC cannot listen on {address}") from None
        for name in self._names:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def announce_shutdown(self) -> None:
        await self._health.enter_graceful_shutdown()

    async def stop(self) -> None:
        await self._server.stop(_GRACE_SECONDS)


def _reflection(names: list[str], unauthenticated: UnauthenticatedLimit) -> Service:
    """As one of our own services, so that it takes a key like them."""
    servicer = reflection.aio.ReflectionServicer(names)

    def next_request(call: Call) -> Awaitable[reflection_pb2.ServerReflectionRequest | None]:
        request = call.next_request(reflection_pb2.ServerReflectionRequest)
        return unauthenticated.read(request) if call.session.identity.is_anonymous else request

    async def requests(call: Call) -> AsyncIterator[reflection_pb2.ServerReflectionRequest]:
        while (each := await next_request(call)) is not None:
            yield each

    async def reflect(call: Call) -> None:
        async for reply in servicer.ServerReflectionInfo(requests(call), None):
            await call.send(reply)

    descriptor = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
    return Service(descriptor, {"ServerReflectionInfo": reflect})


def _credentials(tls: TlsFiles) -> grpc.ServerCredentials:
    return grpc.ssl_server_credentials(
        [(tls.key.read_bytes(), tls.cert.read_bytes())],
        tls.client_ca.read_bytes() if tls.client_ca else None,
        require_client_auth=tls.client_ca is not None,
    )


# The standard health service. It needs no key, so its requests are read as a stranger's.


def expose_health(
    servicer: Any, unauthenticated: UnauthenticatedLimit, read_timeout: ReadTimeout
) -> grpc.GenericRpcHandler:
    async def serve(method: _Method, _: object, context: Context) -> Any:
        try:
            with read_timeout:
                request = await unauthenticated.read(_sole_request(context))
        except HeadraceError as refusal:
            await abort(context, refusal)
        return await method(request, context)

    encode = HealthCheckResponse.SerializeToString
    methods: dict[str, grpc.RpcMethodHandler[bytes, HealthCheckResponse]] = {
        "Check": grpc.stream_unary_rpc_method_handler(partial(serve, servicer.Check), None, encode),
        "Watch": grpc.stream_stream_rpc_method_handler(
            partial(serve, servicer.Watch), None, encode
        ),
    }
    return grpc.method_handlers_generic_handler(health.SERVICE_NAME, methods)


async def _sole_request(context: Context) -> HealthCheckRequest:
    """Whatever followed it would be kept, unread, for as long as a watch lasts."""
    data = await context.read()
    is_small = isinstance(data, bytes) and len(data) <= _MAX_REQUEST_BYTES
    if not is_small or isinstance(await context.read(), bytes):
        raise InvalidArgument(
            f"a health check is one request of at most {_MAX_REQUEST_BYTES} bytes"
        )
    try:
        return HealthCheckRequest.FromString(data)
    except DecodeError:
        raise InvalidArgument("the request is not a valid HealthCheckRequest") from None
