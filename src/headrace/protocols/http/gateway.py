"""The ASGI application: it finds the route, checks the caller's key, and reports any error."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from time import perf_counter

from headrace.broker.api import to_client_error
from headrace.broker.node import Node
from headrace.errors import HeadraceError, InvalidArgument, NotFound, Unavailable
from headrace.protocols.bearer_token import secret_of
from headrace.protocols.http import origin_checks, publish_fast_path
from headrace.protocols.http.request import ClientGone, Event, HttpRequest, Receive, Response, Send
from headrace.protocols.http.routing import AuthMode, Route, RouteMatch, Router
from headrace.protocols.read_timeout import ReadTimeout
from headrace.protocols.unauthenticated_limit import UnauthenticatedLimit

_HEADERS_BY_STATUS = {
    401: [(b"www-authenticate", b"Bearer")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}


class Gateway:
    """Runs each request's handler, in a session of its own."""

    def __init__(
        self,
        broker: Node,
        routes: Sequence[Route],
        refuse: Callable[[HeadraceError], Response],
        read_timeout_ms: int,
        hosts: Collection[str] | None,
    ) -> None:
        """`refuse` is for requests with no route. `hosts` is None where any name will do."""
        self._broker = broker
        self._router = Router(routes)
        self._refuse = refuse
        self._read_timeout = ReadTimeout(read_timeout_ms)
        self._hosts = hosts
        self._refused = UnauthenticatedLimit()  # Anyone can be refused, and then go on sending.
        self._fast_path = publish_fast_path.PublishFastPath(broker, self._read_timeout)
        self._fast_path_route = next(
            (each for each in routes if each[:2] == publish_fast_path.ROUTE), None
        )

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        found = self._router.find(scope["method"], scope["raw_path"])
        if found and found.route is self._fast_path_route and not scope["query_string"]:
            try:
                if not (unread := await self._fast_path.serve(found, scope, receive, send)):
                    return None
            except Exception as error:
                request = HttpRequest(scope, receive, send, self._read_timeout)
                return await request.respond(
                    _with_advice(found.route.refuse(to_client_error(error)))
                )
            receive = unread
        return await self._serve(HttpRequest(scope, receive, send, self._read_timeout), found)

    async def _serve(self, request: HttpRequest, found: RouteMatch | None) -> None:
        if found is None:
            return await self._turn_away(request, self._no_route(request))
        route = found.route
        if route.auth is AuthMode.OPEN:
            return await request.respond(await route.handler(request))
        try:
            self._broker.check_open()
            request.session = self._broker.open_session()
        except HeadraceError as error:
            return await self._turn_away(request, route.refuse(error))
        began = perf_counter()
        try:
            origin_checks.check_origin(request.headers)
            if route.auth is AuthMode.KEY:
                self._admit(request)
            if route is self._fast_path_route:
                self._fast_path.remember(request.headers, request.session)
            await self._broker.scheduler.admit()
            response = await route.handler(request, **found.names)
        except Exception as error:
            await request.session.synced()  # A refusal, too, may rest on what is not yet durable.
            await self._turn_away(request, route.refuse(to_client_error(error)))
        else:
            try:
                await request.respond(response)
            except Exception as error:  # In mid-stream, too late for a status.
                to_client_error(error)
        finally:
            request.session.close()
            if not request.session.has_waited:
                self._broker.timings.http.observe_since(began)

    def _admit(self, request: HttpRequest) -> None:
        if secret := secret_of(request.headers.get(b"authorization")):
            request.session.sign_in(secret)
        if request.session.identity.grants().name is None and self._hosts is not None:
            origin_checks.check_host(request.headers, self._hosts)

    def _no_route(self, request: HttpRequest) -> Response:
        shown = request.path.decode(errors="replace")
        methods = self._router.methods_for(request.path)
        # miniqueue's DELETE fits any single segment, which does not make that a known path.
        if methods and not (methods == ["DELETE"] and shown.count("/") == 1):
            allowed = ", ".join(methods)
            refusal = self._refuse(InvalidArgument(f"{shown!r:.100} takes {allowed}"))
            return refusal._replace(status=405, headers=[(b"allow", allowed.encode())])
        return self._refuse(NotFound(f"there is no route {shown!r:.100}; see /openapi.json"))

    async def _turn_away(self, request: HttpRequest, refusal: Response) -> None:
        with suppress(ClientGone, Unavailable):
            await request.respond(_with_advice(refusal))
            await self._refused.read(request.linger())


def _with_advice(refusal: Response) -> Response:
    return refusal._replace(headers=[*refusal.headers, *_HEADERS_BY_STATUS.get(refusal.status, ())])
