"""The standard health service. It needs no key, so its requests are read as a stranger's."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from headrace.errors import HeadraceError, InvalidArgument
from headrace.protocols.grpc.call import Context
from headrace.protocols.grpc.gateway import abort
from headrace.protocols.read_timeout import ReadTimeout
from headrace.protocols.unauthenticated_limit import UnauthenticatedLimit

_MAX_REQUEST_BYTES = 1024

_Method = Callable[[HealthCheckRequest, Context], Awaitable[Any]]


def expose_health(
    servicer: Any, strangers: UnauthenticatedLimit, patience: ReadTimeout
) -> grpc.GenericRpcHandler:
    async def serve(method: _Method, _: object, context: Context) -> Any:
        try:
            with patience:
                request = await strangers.read(_sole_request(context))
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
