"""Routes, and finding the one for a request.

Paths are matched before they are decoded, so a name may contain `/` if it is written as `%2F`.
"""

import re
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, Generic, TypeVar

import msgspec

from headrace.broker.durable import Durable
from headrace.broker.grants import Right
from headrace.core.settings import Limits
from headrace.errors import HeadraceError
from headrace.protocols.http import percent_encoding
from headrace.protocols.http.request import Response

T = TypeVar("T")

ANY_METHOD = "*"

_REMEMBERED_PATHS = 1024
_PLACEHOLDER = re.compile(r"\{(\w+)(\.\.\.)?\}")


def refuse_in_text(error: HeadraceError) -> Response:
    return Response(error.http_status, f"{error}\n".encode(errors="replace"))


class AuthMode(Enum):
    """How a caller gets in."""

    KEY = auto()
    PUBLISHER = auto()  # By key too. It only calls `publish_one`, so callers alike share a session.
    TOKEN = auto()  # The route signs its caller in itself.
    OPEN = auto()  # For health checks and static files, which get no session.


class WholeBody(msgspec.Struct, frozen=True):
    """Says that a handler is to run only once the request's `body` has come."""

    max_bytes: Callable[[Limits], int]
    limit_name: str = ""  # The setting that an error should name.
    right: Right | None = None  # A caller with no key must have it somewhere before it is read.


MESSAGE_BODY = WholeBody(attrgetter("max_body"), "max_body", Right.PUBLISH)


class Deferred(msgspec.Struct, Generic[T]):
    """A reply to be made from an operation's outcome. It costs less than a coroutine."""

    outcome: Durable[Any]
    to_reply: Callable[[Any], T]


Handler = Callable[..., Any]
"""Is given the request, and the names in its path by keyword. It returns a `Response`, a
`Deferred` reply, or a coroutine that gives a reply."""


class Route(msgspec.Struct, frozen=True):
    """A method and path, its handler, and how its protocol reports an error."""

    method: str
    path: str  # `{name}` is one segment, and `{name...}` all that follow.
    handler: Handler
    refuse: Callable[[HeadraceError], Response] = refuse_in_text
    auth: AuthMode = AuthMode.KEY
    body: WholeBody | None = None  # Without it, the handler reads what it wants.
    encode: Callable[[Any], Response] = lambda response: response  # Of the handler's reply.


class RouteMatch:
    """A route, and the names that the request's path gives it."""

    def __init__(self, route: Route, escaped: dict[str, bytes]) -> None:
        self.route = route
        self._escaped = escaped

    @cached_property
    def names(self) -> dict[str, str]:
        """Raises if one is malformed."""
        escaped = self._escaped.items()
        return {
            name: percent_encoding.text(percent_encoding.unescape(value), "the path")
            for name, value in escaped
        }


class Router:
    """The first route that matches wins."""

    def __init__(self, routes: Iterable[Route]) -> None:
        compiled = [(_compile(route.path), route) for route in routes]
        self._by_method = {
            method: [pair for pair in compiled if pair[1].method in (method, ANY_METHOD)]
            for method in {ANY_METHOD, *(route.method for _, route in compiled)}
        }
        self._recall = lru_cache(_REMEMBERED_PATHS)(self._search)

    def find(self, method: str, path: bytes) -> RouteMatch | None:
        return (self._recall if len(method) + len(path) < 1024 else self._search)(method, path)

    def _search(self, method: str, path: bytes) -> RouteMatch | None:
        for pattern, route in self._by_method.get(method) or self._by_method[ANY_METHOD]:
            if match := pattern.fullmatch(path):
                return RouteMatch(route, match.groupdict())
        return None

    def methods_for(self, path: bytes) -> list[str]:
        return sorted(method for method in self._by_method if self.find(method, path))


def _compile(template: str) -> re.Pattern[bytes]:
    pattern, done = "", 0
    for each in _PLACEHOLDER.finditer(template):
        pattern += re.escape(template[done : each.start()])
        pattern += f"(?P<{each[1]}>{'.*' if each[2] else '[^/]+'})"
        done = each.end()
    return re.compile((pattern + re.escape(template[done:])).encode())
