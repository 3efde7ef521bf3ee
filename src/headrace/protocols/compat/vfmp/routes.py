"""VFMP's HTTP routes."""

from importlib.metadata import version

import msgspec

from headrace.errors import InvalidArgument, NotFound
from headrace.protocols.compat.vfmp import naming
from headrace.protocols.http import percent_encoding
from headrace.protocols.http.request import JSON, HttpRequest, Response
from headrace.protocols.http.routing import MESSAGE_BODY, AuthMode, Deferred, Route
from headrace.protocols.single_messages import unpack
from headrace.wire.options import PublishOptions

_VERSION = version("headrace").encode()
_PROBES = "GET", "HEAD", "POST"  # The methods that monitors use.


def _publish(request: HttpRequest, topic: str) -> Deferred[Response]:
    def confirm(id: str) -> Response:
        correlation_id = naming.correlation_id(id, headers)
        return Response(200, headers=[(b"x-correlation-id", correlation_id.encode())])

    headers: dict[str, str] = {}
    if given := request.headers.get(b"x-correlation-id", b"").decode(errors="replace"):
        if not (correlation_id := naming.parse_uuid(given)):
            raise InvalidArgument(f"X-Correlation-ID must be a UUID, not {given!r:.60}")
        headers[naming.CORRELATION_HEADER] = correlation_id
    queue, options = naming.queue_of(topic), PublishOptions(headers) if headers else None
    return Deferred(request.session.publish_one(queue, request.body, options), confirm)


async def _look(request: HttpRequest, topic: str) -> Response:
    session, queue = request.session, naming.queue_of(topic)
    match dict(percent_encoding.fields(request.query)).get("data"):
        case b"count":
            reply: dict[str, object] = {"count": (await session.stats(queue)).ready}
        case b"peek":
            page, _ = await session.browse(queue, "ready", 0, 1)
            if not (found := unpack(page)):
                raise NotFound(f"no message is ready in {topic!r}")
            reply = {
                "topic": topic,
                "correlationID": naming.correlation_id(found[0].id, found[0].headers),
                "data": found[0].body,
                "leaseId": "",
                "sendCount": found[0].deliveries,
            }
        case _:
            raise InvalidArgument("ask for ?data=count or ?data=peek")
    return Response(200, msgspec.json.encode(reply), JSON)


async def _healthcheck(_: HttpRequest) -> Response:
    return Response(200)


async def _version(_: HttpRequest) -> Response:
    return Response(200, _VERSION)


ROUTES = [
    Route("POST", "/messages/{topic...}", _publish, auth=AuthMode.PUBLISHER, body=MESSAGE_BODY),
    Route("GET", "/messages/{topic...}", _look),
    Route("HEAD", "/messages/{topic...}", _look),
    *(Route(each, "/control/healthcheck", _healthcheck, auth=AuthMode.OPEN) for each in _PROBES),
    *(Route(each, "/control/version", _version) for each in _PROBES),
]
