"""The standard health service. It needs no key, so its requests are small and its watches few."""

import asyncio
from collections.abc import Awaitable, Collection

from headrace.broker.futures import try_set_exception, try_set_result
from headrace.errors import NotFound, Unavailable
from headrace.protocols.grpc import framing
from headrace.protocols.grpc import health_pb2 as pb
from headrace.protocols.grpc.service import Method, Service, within_deadline
from headrace.protocols.http.request import HttpRequest, Response
from headrace.protocols.http.routing import AuthMode, WholeBody

_MAX_REQUEST_BYTES = 1024
_BODY = WholeBody(lambda _: _MAX_REQUEST_BYTES)
_Reply = pb.HealthCheckResponse


class _UnknownService(NotFound):
    """A health check names a service that the broker does not have."""

    grpc_status = "NOT_FOUND"


class Health:
    """Every service is serving, until the broker begins to stop."""

    def __init__(self, names: Collection[str], max_watches: int) -> None:
        self._names = {"", *names}
        self._max_watches = max_watches
        self._is_serving = True
        self._watches: dict[asyncio.Future[None], None] = {}  # Ending one wakes it. Oldest first.

    def service(self) -> Service:
        methods = {
            "Check": Method(self._check, _BODY, AuthMode.OPEN),
            "Watch": Method(self._watch, _BODY, AuthMode.OPEN),
        }
        return Service(pb.DESCRIPTOR.services_by_name["Health"], methods)

    def announce_shutdown(self) -> None:
        self._is_serving = False
        for watch in self._watches:
            try_set_result(watch, None)

    def _check(self, request: HttpRequest) -> Response:
        if (reply := self._status(request)).status == _Reply.SERVICE_UNKNOWN:
            raise _UnknownService("the broker has no such service")
        return framing.reply(reply)

    def _watch(self, request: HttpRequest) -> Awaitable[None]:
        return within_deadline(request, lambda: self._report_changes(request))

    async def _report_changes(self, request: HttpRequest) -> None:
        reply = self._status(request)
        request.begin_response(framing.OK)
        request.write(framing.encode(reply))
        while True:
            await self._wait_for_change(request)
            if (latest := self._status(request)) != reply:
                request.write(framing.encode(reply := latest))

    async def _wait_for_change(self, request: HttpRequest) -> None:
        if len(self._watches) >= self._max_watches:
            del self._watches[oldest := next(iter(self._watches))]
            try_set_exception(oldest, Unavailable("too many health watches (max_connections)"))
        self._watches[watch := asyncio.get_running_loop().create_future()] = None
        try:
            await request.while_present(watch)
        finally:
            self._watches.pop(watch, None)

    def _status(self, request: HttpRequest) -> pb.HealthCheckResponse:
        asked = framing.decode_sole(request, pb.HealthCheckRequest)
        if asked.service not in self._names:
            return _Reply(status=_Reply.SERVICE_UNKNOWN)
        return _Reply(status=_Reply.SERVING if self._is_serving else _Reply.NOT_SERVING)
