"""A short cut for the commonest request: a small REST publish, with no options.

It makes no session or `HttpRequest`, which measured as a quarter of such a request's time. Whatever
is out of the ordinary takes the usual way, so the short cut has no rules of its own.
"""

from collections.abc import Mapping
from time import perf_counter

from headrace.broker.api import Session
from headrace.broker.node import Node
from headrace.protocols.http.request import JSON, NO_SNIFFING, Event, Receive, Send
from headrace.protocols.http.routing import RouteMatch
from headrace.protocols.read_timeout import ReadTimeout

ROUTE = "POST", "/v1/queues/{queue}/messages"

_MAX_BODY_BYTES = 2**14
_MAX_CALLERS = 256
_CREATED = {
    "type": "http.response.start",
    "status": 201,
    "headers": [(b"content-type", JSON), NO_SNIFFING],
}

_Caller = tuple[bytes | None, bytes | None, bytes | None]


class PublishFastPath:
    """Serves a publish without routing, once the usual path has accepted one like it."""

    def __init__(self, broker: Node, read_timeout: ReadTimeout) -> None:
        self._broker = broker
        self._read_timeout = read_timeout
        self._max_bytes = min(_MAX_BODY_BYTES, broker.limits.max_body)
        self._keyring = broker.keyring
        self._sessions: dict[_Caller, Session] = {}

    def remember(self, headers: Mapping[bytes, bytes], session: Session) -> None:
        """The caller has been let in the usual way. Its grants are still checked at each use."""
        if self._keyring is not self._broker.keyring or len(self._sessions) == _MAX_CALLERS:
            self._keyring, self._sessions = self._broker.keyring, {}
        self._sessions[_caller(headers)] = session

    async def serve(
        self, found: RouteMatch, scope: Event, receive: Receive, send: Send
    ) -> Receive | None:
        """Returns None if it has answered, and otherwise where the usual way finds the body."""
        broker, headers, began = self._broker, dict(scope["headers"]), perf_counter()
        session = self._sessions.get(_caller(headers))
        length = int(headers.get(b"content-length") or 0)
        if not (session and 0 < length <= self._max_bytes) or session.congested:
            return receive
        if self._keyring is not broker.keyring or broker.closing:
            return receive
        with self._read_timeout:
            event = await receive()
        if len(body := event.get("body", b"")) != length:
            return _beginning_with(event, receive)
        id = await session.publish_one(found.names["queue"], body)
        await send(_CREATED)
        await send({"type": "http.response.body", "body": b'{"id":"%b"}' % id.encode()})
        broker.timings.http.observe_since(began)
        return None


def _caller(headers: Mapping[bytes, bytes]) -> _Caller:
    return headers.get(b"authorization"), headers.get(b"host"), headers.get(b"origin")


def _beginning_with(first: Event, receive: Receive) -> Receive:
    events = [first]

    async def receive_again() -> Event:
        return events.pop() if events else await receive()

    return receive_again
