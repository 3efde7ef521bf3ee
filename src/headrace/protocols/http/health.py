"""Liveness and readiness. They need no key, and answer while the journal is still being read."""

import msgspec

from headrace.broker.node import Node
from headrace.protocols.http.request import JSON, HttpRequest, Response
from headrace.protocols.http.routing import AuthMode, Route


def routes(broker: Node) -> list[Route]:
    def alive(_: HttpRequest) -> Response:
        return _report(200, status="alive")

    def ready(_: HttpRequest) -> Response:
        if broker.draining:
            return _report(503, status="shutting_down")
        if readiness_problem := broker.readiness_problem():
            return _report(503, **readiness_problem)
        return _report(200, status="ready")

    return [
        Route(method, path, handler, auth=AuthMode.OPEN)
        for path, handler in (("/healthz", alive), ("/readyz", ready))
        for method in ("GET", "HEAD")
    ]


def _report(code: int, **fields: object) -> Response:
    return Response(code, msgspec.json.encode(fields), JSON)
