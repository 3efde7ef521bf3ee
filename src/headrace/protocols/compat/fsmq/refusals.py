"""Refusing in FSMQ's words, which are contract: its Go client reads the body, and no status."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from headrace.errors import HeadraceError
from headrace.protocols.http.request import Response
from headrace.protocols.http.routing import refuse_in_text

_STATUSES = {401: 403, 404: 503}  # FSMQ's, where they are not ours.


class Refusal(HeadraceError):
    """FSMQ's text for a failure, and the error behind it."""

    def __init__(self, text: str, cause: HeadraceError) -> None:
        super().__init__(text)
        self.cause = cause


@contextmanager
def worded(text: str, *kinds: type[HeadraceError]) -> Iterator[None]:
    try:
        yield
    except kinds as cause:
        raise Refusal(text, cause) from None


def refuse(error: HeadraceError) -> Response:
    if isinstance(error, Refusal):
        cause = (b"headrace-error", str(error.cause).encode("unicode_escape"))
        reply = Response(error.cause.http_status, str(error).encode(), headers=[cause])
    else:
        reply = refuse_in_text(error)
    return replace(reply, status=_STATUSES.get(reply.status, reply.status))
