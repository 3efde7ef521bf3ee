"""The one way that every HTTP request and gRPC call takes, from its head to its answer.

The gateway finds the route, opens a session and checks the caller's key, waits for the body if the
route wants it whole, waits for the scheduler, and runs the handler. Each step calls the next, and
the usual request waits at none of them. So it costs no task, unless its handler is a coroutine.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import aclosing
from functools import partial
from time import perf_counter
from typing import Any

from msgspec.structs import replace

from headrace.broker.api import to_client_error
from headrace.broker.futures import start
from headrace.broker.node import Node
from headrace.errors import HeadraceError, InvalidArgument, NotFound
from headrace.protocols.bearer_token import secret_of
from headrace.protocols.http import origin_checks
from headrace.protocols.http.request import HttpRequest, Response
from headrace.protocols.http.routing import AuthMode, Deferred, Route, RouteMatch, Router

_HEADERS_BY_STATUS = {
    401: [(b"www-authenticate", b"Bearer")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}
_OPEN, _KEY = AuthMode.OPEN, AuthMode.KEY


class Gateway:
    """Runs each request's handler, in a session of its own."""

    def __init__(
        self,
        broker: Node,
        routes: Sequence[Route],
        refuse: Callable[[HeadraceError], Response],
        hosts: Collection[str] | None,
    ) -> None:
        """`refuse` is for requests with no route. `hosts` is None where any name will do."""
        self._broker = broker
        self._timing = broker.timings.http
        self._router = Router(routes)
        self._word_refusal = refuse
        self._hosts = hosts

    def serve(self, request: HttpRequest) -> None:
        found = self._router.find(request.method, request.path)
        if found is None:
            request.respond(self._no_route(request))
            return
        route, request.began = found.route, perf_counter()
        try:
            if route.auth is not _OPEN:
                self._admit(request, route)
            if route.body and not request.is_complete:
                if route.body.right:
                    request.session.identity.require_if_anonymous(route.body.right)
                limit = route.body.max_bytes(self._broker.limits)
                request.when_read(limit, partial(self._schedule, request, found))
                return
        except Exception as error:
            self._refuse(request, route, error)
        else:
            self._schedule(request, found)

    def _admit(self, request: HttpRequest, route: Route) -> None:
        self._broker.check_open()
        session = request.session = self._broker.open_session()
        request.has_session, headers = True, request.headers
        if b"origin" in headers:
            self._check_origin(request)
        if route.auth is _KEY:
            if b"authorization" in headers and (secret := secret_of(headers[b"authorization"])):
                session.sign_in(secret)
            if session.identity.grants().name is not None:
                request.connection.is_stranger = False
            elif self._hosts is not None:
                origin_checks.check_host(headers, self._hosts)

    def _check_origin(self, request: HttpRequest) -> None:
        origin_checks.check_origin(request.headers)

    def _schedule(self, request: HttpRequest, found: RouteMatch) -> None:
        if not request.has_session or (
            self._broker.scheduler.has_time() and not request.session.congested
        ):
            self._run(request, found)
        else:
            request.recount()
            _ = start(self._run_later(request, found))

    async def _run_later(self, request: HttpRequest, found: RouteMatch) -> None:
        await self._broker.scheduler.admit()
        while request.session.congested:
            await request.session.synced()
            await self._broker.scheduler.admit()
        self._run(request, found)

    def _run(self, request: HttpRequest, found: RouteMatch) -> None:
        route = found.route
        try:
            if route.body:
                request.take_body(route.body.max_bytes(self._broker.limits), route.body.limit_name)
            result = route.handler(request, **found.names)
        except Exception as error:
            self._refuse(request, route, error)
            return
        if route.auth is _KEY:
            request.connection.is_stranger = False
        if isinstance(result, Deferred):
            result.outcome.call_back(partial(self._conclude, request, route, result.to_reply))
        elif isinstance(result, Response):
            self._answer(request, result)
        else:
            request.recount()  # It may last long.
            _ = start(self._await(request, route, result))

    def _conclude(
        self,
        request: HttpRequest,
        route: Route,
        to_reply: Callable[[Any], Response],
        outcome: object,
    ) -> None:
        if isinstance(outcome, Exception):
            self._refuse(request, route, outcome)
        else:
            self._answer(request, to_reply(outcome))

    async def _await(self, request: HttpRequest, route: Route, result: Awaitable[Response]) -> None:
        try:
            if request.has_session:
                await self._broker.scheduler.admit()
            response = await result
        except Exception as error:
            self._refuse(request, route, error)
            return
        if route.auth is AuthMode.TOKEN and response.status < 400:
            request.connection.is_stranger = False
        if not isinstance(chunks := response.body, bytes):
            try:
                async with aclosing(chunks):
                    request.begin_response(response)
                    async for chunk in chunks:
                        request.write(chunk)
                        await request.drain()
            except Exception as error:  # It is too late for a status.
                to_client_error(error)
                request.abort()
            response = replace(response, body=b"")
        self._answer(request, response)

    def _refuse(self, request: HttpRequest, route: Route, error: Exception) -> None:
        refusal = route.refuse(to_client_error(error))
        if advice := _HEADERS_BY_STATUS.get(refusal.status):
            refusal = replace(refusal, headers=[*refusal.headers, *advice])
        if request.has_session:  # A refusal, too, may rest on what is not yet durable.
            request.session.after_sync(partial(self._answer, request, refusal))
        else:
            request.respond(refusal)

    def _answer(self, request: HttpRequest, response: Response) -> None:
        if request.has_session:
            request.has_session = False
            request.session.close()
            if not request.session.has_waited:
                self._timing.observe_since(request.began)
        request.respond(response)

    def _no_route(self, request: HttpRequest) -> Response:
        shown = request.path.decode(errors="replace")
        methods = self._router.methods_for(request.path)
        # miniqueue's DELETE fits any single segment, which does not make that a known path.
        if methods and not (methods == ["DELETE"] and shown.count("/") == 1):
            allowed = ", ".join(methods)
            refusal = self._word_refusal(InvalidArgument(f"{shown!r:.100} takes {allowed}"))
            return replace(refusal, status=405, headers=[(b"allow", allowed.encode())])
        return self._word_refusal(NotFound(f"there is no route {shown!r:.100}; see /openapi.json"))
