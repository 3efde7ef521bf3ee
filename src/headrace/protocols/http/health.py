"""Liveness and readiness. They need no key, and answer while the journal is still being read."""

import msgspec

from headrace.protocols.hosts import AnyBroker
from headrace.protocols.http.exchange import JSON, Exchange, Response
from headrace.protocols.http.routing import Entry, Route


def routes(broker: AnyBroker) -> list[Route]:
    async def alive(_: Exchange) -> Response:
        return _report(200, status="alive")

    async def ready(_: Exchange) -> Response:
        if broker.draining:
            return _report(503, status="shutting_down")
        if readiness_problem := broker.readiness_problem():
            return _report(503, **readiness_problem)
        return _report(200, status="ready")

    return [
        Route(method, path, handler, entry=Entry.OPEN)
        for path, handler in (("/healthz", alive), ("/readyz", ready))
        for method in ("GET", "HEAD")
    ]


def _report(code: int, **fields: object) -> Response:
    return Response(code, msgspec.json.encode(fields), JSON)
