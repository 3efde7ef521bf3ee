"""All routes of the REST API, and the one that describes them."""

from functools import cache

import msgspec

from headrace.protocols.http.exchange import JSON, Exchange, Response
from headrace.protocols.http.routing import Route
from headrace.protocols.rest import message_routes, openapi, queue_routes
from headrace.protocols.rest.operation import refuse

_OPERATIONS = [*message_routes.operation, *queue_routes.operation]


@cache
def _document() -> bytes:
    return msgspec.json.encode(openapi.document(_OPERATIONS))


async def _describe(_: Exchange) -> Response:
    return Response(200, _document(), JSON)


ROUTES = [*(each.route for each in _OPERATIONS), Route("GET", "/openapi.json", _describe, refuse)]
