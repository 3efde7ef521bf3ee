"""Reading a request's fields, and signing its caller in by the token among them."""

import re
from contextlib import suppress

from headrace.broker.futures import outcome
from headrace.errors import InvalidArgument, Unauthenticated
from headrace.protocols.compat.fsmq.budget import Budget
from headrace.protocols.compat.fsmq.refusals import Refusal
from headrace.protocols.http import percent_encoding
from headrace.protocols.http.request import HttpRequest
from headrace.protocols.unauthenticated_limit import UnauthenticatedLimit

_FORM_TYPE = b"application/x-www-form-urlencoded"
_SMALL_BYTES = 2**16  # So much is read of anyone's form.
_TOKEN = re.compile(rb"&token=([^&]{0,200})&")
_OVERLAP_BYTES = 256  # So a token that is split between two pieces is found.
_MISSING = {
    "queue": "This endpoint needs a queue ID specified\n",
    "job": "This endpoint needs a job ID specified\n",
    "payload": "Payload cannot be empty\n",
}


class Form(dict[str, bytes]):
    """The first value of each field, and the body's before the query's."""

    def __init__(self, exchange: HttpRequest, body: bytes) -> None:
        super().__init__(
            reversed(percent_encoding.fields(body) + percent_encoding.fields(exchange.query))
        )

    def required(self, name: str) -> bytes:
        if not self.get(name):
            raise Refusal(_MISSING[name], InvalidArgument(f"the field {name} is missing or empty"))
        return self[name]

    def text(self, name: str) -> str:
        return percent_encoding.text(self.required(name), f"the field {name}")


class FormReader:
    """Holds little for callers until they have shown a key or a token."""

    def __init__(self) -> None:
        self.budget = Budget()
        self._strangers = UnauthenticatedLimit()

    async def read_small(self, exchange: HttpRequest) -> Form:
        if _has_form(exchange):
            await exchange.wait_out_congestion()
            body = _Body(exchange, _limit(exchange, 0))
            await self._strangers.read(body.read_rest())
            return await body.decode()
        if not exchange.query:
            raise InvalidArgument(f"send the fields as {_FORM_TYPE.decode()}")
        return Form(exchange, b"")

    async def read_and_sign_in(self, exchange: HttpRequest) -> Form:
        form = await self.read_small(exchange)
        await _sign_in(exchange, form.get("token", b""))
        return form

    async def read_job_and_sign_in(self, exchange: HttpRequest) -> Form:
        """A large form is not decoded until its token proves good."""
        if not _has_form(exchange) or 0 <= exchange.length <= _SMALL_BYTES:
            return await self.read_and_sign_in(exchange)
        body = _Body(exchange, _limit(exchange, 3 * exchange.session.limits.max_body))
        try:
            if not await _sign_in_by_query(exchange):
                await self._sign_in_by_body(exchange, body)
            await body.read_rest()
            return await body.decode()
        finally:
            body.pieces.clear()  # An error's traceback would keep them while its refusal lingers.

    async def _sign_in_by_body(self, exchange: HttpRequest, body: "_Body") -> None:
        await exchange.wait_out_congestion()
        await self._strangers.read(body.read_start())
        if body.token is not None:
            await _sign_in(exchange, body.token)
            return
        length = body.limit if exchange.length < 0 else exchange.length
        async with self.budget.reserve(exchange.client, length) as reservation:
            while body.token is None:
                reservation.received(await body.read_piece())
            await _sign_in(exchange, body.token)


class _Body:
    """What has come of a form, and its token once that is whole: empty if it has none."""

    def __init__(self, exchange: HttpRequest, limit: int) -> None:
        self.limit = limit
        self.pieces: list[bytes] = []
        self.token: bytes | None = None
        self._exchange = exchange
        self._tail = b"&"

    async def read_start(self) -> None:
        size_bytes = 0
        while self.token is None and size_bytes <= _SMALL_BYTES:
            size_bytes += await self.read_piece()

    async def read_rest(self) -> None:
        while await self.read_piece():
            pass

    async def decode(self) -> Form:
        await self._exchange.session.scheduler.admit()
        return Form(self._exchange, b"".join(self.pieces))

    async def read_piece(self) -> int:
        """Returns its size, which is 0 at the end."""
        self.pieces.append(piece := await self._exchange.read_piece(self.limit))
        if self.token is None:
            searched = self._tail + (piece or b"&")
            self._tail = searched[-_OVERLAP_BYTES:]
            if found := _TOKEN.search(searched):
                self.token = percent_encoding.unescape(found[1])
            elif not piece:
                self.token = b""
        return len(piece)


async def _sign_in_by_query(exchange: HttpRequest) -> bool:
    if token := Form(exchange, b"").get("token"):
        with suppress(Unauthenticated):  # The body may have a better one.
            await _sign_in(exchange, token)
            return True
    return False


async def _sign_in(exchange: HttpRequest, token: bytes) -> None:
    await outcome(exchange.session.sign_in_by_token(token))


def _has_form(exchange: HttpRequest) -> bool:
    return exchange.headers.get(b"content-type", _FORM_TYPE).lower().startswith(_FORM_TYPE)


def _limit(exchange: HttpRequest, payload_bytes: int) -> int:
    return min(payload_bytes + _SMALL_BYTES, exchange.session.limits.max_request)
