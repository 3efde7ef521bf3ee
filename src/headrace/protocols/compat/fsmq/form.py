"""Reading FSMQ's forms in bounded memory, and signing a caller in by the token among the fields."""

import asyncio
import re
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from enum import IntEnum

from headrace.errors import InvalidArgument, Unauthenticated, Unavailable
from headrace.protocols.compat.fsmq.refusals import Refusal
from headrace.protocols.http import percent_encoding
from headrace.protocols.http.request import HttpRequest
from headrace.protocols.unauthenticated_limit import UnauthenticatedLimit

CAPACITY_BYTES = 64 * 2**20  # A form that is larger is held alone.
MAX_WAITING = 128  # The HTTP server has read a little of each.
_MAX_REMEMBERED = 4096  # Hosts and connections.
_PROGRESS_BYTES = 2**16  # A form has stalled unless this much comes in each `_STALL_SECONDS`.
_STALL_SECONDS = 1.0
_TURN_SECONDS = 10.0
_REVIEW_SECONDS = 0.25

Client = tuple[str, str]  # A host and a port.

_FORM_TYPE = b"application/x-www-form-urlencoded"
_SMALL_BYTES = 2**16  # So much is read of anyone's form.
_TOKEN = re.compile(rb"&token=([^&]{0,200})&")
_OVERLAP_BYTES = 256  # So a token that is split between two pieces is found.
_MISSING = {
    "queue": "This endpoint needs a queue ID specified\n",
    "job": "This endpoint needs a job ID specified\n",
    "payload": "Payload cannot be empty\n",
}


class _Trust(IntEnum):
    """What has lately shown a key."""

    NOTHING = 0
    HOST = 1
    CONNECTION = 2


@dataclass(eq=False)
class Reservation:
    """The room of one form. Its reader tells it what arrives."""

    size_bytes: int
    trust: _Trust
    timeout: asyncio.Timeout
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    granted_at: float = 0
    progressed_at: float = 0
    recent_bytes: int = 0

    def received(self, size_bytes: int) -> None:
        self.recent_bytes += size_bytes
        if self.recent_bytes >= _PROGRESS_BYTES:
            self.recent_bytes, self.progressed_at = 0, time.monotonic()

    def grant(self) -> None:
        self.granted_at = self.progressed_at = time.monotonic()
        self.granted.set()

    def yields_to(self, other: "Reservation") -> bool:
        if bool(self.trust) != bool(other.trust):
            return not self.trust
        now = time.monotonic()
        return now - self.progressed_at > _STALL_SECONDS or now - self.granted_at > _TURN_SECONDS

    def revoke(self) -> None:
        if self.timeout.when() is None:
            self.timeout.reschedule(0)


class FormMemory:
    """Shares `CAPACITY_BYTES` among the large forms whose token has not come yet.

    Go sorts a form's fields, so a job's payload comes before the token that says who sent it. Until
    then a client cannot be told from a stranger. So a form reserves its length before it is read,
    and waits, unread, while there is no room.

    Strangers must not keep that room from clients. A client has just fetched its token with a key,
    so forms from a connection or a host that did so go first, and displace those of any other host.
    Among equals the newest goes first, so that a line of strangers is no delay. It displaces an
    equal that has stalled, or has had a long turn.
    """

    def __init__(self) -> None:
        self._trusted: OrderedDict[str | Client, None] = OrderedDict()
        self._granted: list[Reservation] = []
        self._waiting: list[Reservation] = []  # The next is the last.
        self._review: asyncio.TimerHandle | None = None

    def trust(self, client: Client) -> None:
        """It has shown a key."""
        for each in (client, client[0]):
            self._trusted[each] = None
            self._trusted.move_to_end(each)
        while len(self._trusted) > _MAX_REMEMBERED:
            self._trusted.popitem(last=False)

    @asynccontextmanager
    async def reserve(self, client: Client, size_bytes: int) -> AsyncIterator[Reservation]:
        """Waits for room. Raises `Unavailable`, also from inside the block, if it is displaced."""
        trust = _Trust((client in self._trusted) + (client[0] in self._trusted))
        try:
            async with asyncio.timeout(None) as timeout:
                self._join(reservation := Reservation(size_bytes, trust, timeout))
                try:
                    await reservation.granted.wait()
                    yield reservation
                finally:
                    self._leave(reservation)
        except TimeoutError:
            raise Unavailable(
                "too many large forms have yet to show a token; try again, or send the token first"
            ) from None

    def _join(self, reservation: Reservation) -> None:
        self._waiting.append(reservation)
        self._waiting.sort(key=lambda each: each.trust)
        self._share()
        if len(self._waiting) > MAX_WAITING:
            self._waiting.pop(0).revoke()

    def _leave(self, reservation: Reservation) -> None:
        for each in (self._granted, self._waiting):
            if reservation in each:
                each.remove(reservation)
        self._share()

    def _share(self) -> None:
        if review := self._review:
            review.cancel()
            self._review = None
            # No form could be read while the event loop was held up.
            held_up_seconds = max(0, asyncio.get_running_loop().time() - review.when())
            for each in self._granted:
                each.progressed_at += held_up_seconds
        while self._waiting and self._fits(self._waiting[-1]):
            self._granted.append(self._waiting.pop())
            self._granted[-1].grant()
        if self._waiting:
            # One at a time: as it leaves, this runs again.
            if displaced := [each for each in self._granted if each.yields_to(self._waiting[-1])]:
                displaced[0].revoke()
            self._review = asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self._share)

    def _fits(self, reservation: Reservation) -> bool:
        held_bytes = sum(each.size_bytes for each in self._granted)
        return not self._granted or held_bytes + reservation.size_bytes <= CAPACITY_BYTES


class Form(dict[str, bytes]):
    """The first value of each field, and the body's before the query's."""

    def __init__(self, request: HttpRequest, body: bytes) -> None:
        super().__init__(
            reversed(percent_encoding.fields(body) + percent_encoding.fields(request.query))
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
        self.budget = FormMemory()
        self._unauthenticated = UnauthenticatedLimit()

    async def read_small(self, request: HttpRequest) -> Form:
        if _has_form(request):
            body = _Body(request, _limit(request, 0))
            await self._unauthenticated.read(body.read_rest())
            return await body.decode()
        if not request.query:
            raise InvalidArgument(f"send the fields as {_FORM_TYPE.decode()}")
        return Form(request, b"")

    async def read_and_sign_in(self, request: HttpRequest) -> Form:
        form = await self.read_small(request)
        await _sign_in(request, form.get("token", b""))
        return form

    async def read_job_and_sign_in(self, request: HttpRequest) -> Form:
        """A large form is not decoded until its token proves good."""
        if not _has_form(request) or 0 <= request.length <= _SMALL_BYTES:
            return await self.read_and_sign_in(request)
        body = _Body(request, _limit(request, 3 * request.session.limits.max_body))
        try:
            if not await _sign_in_by_query(request):
                await self._sign_in_by_body(request, body)
            await body.read_rest()
            return await body.decode()
        finally:
            body.pieces.clear()  # An error's traceback would keep them while its refusal lingers.

    async def _sign_in_by_body(self, request: HttpRequest, body: "_Body") -> None:
        await self._unauthenticated.read(body.read_start())
        if body.token is not None:
            await _sign_in(request, body.token)
            return
        length = body.limit if request.length < 0 else request.length
        async with self.budget.reserve(request.client, length) as reservation:
            while body.token is None:
                reservation.received(await body.read_piece())
            await _sign_in(request, body.token)


class _Body:
    """What has come of a form, and its token once that is whole: empty if it has none."""

    def __init__(self, request: HttpRequest, limit: int) -> None:
        self.limit = limit
        self.pieces: list[bytes] = []
        self.token: bytes | None = None
        self._request = request
        self._tail = b"&"

    async def read_start(self) -> None:
        size_bytes = 0
        while self.token is None and size_bytes <= _SMALL_BYTES:
            size_bytes += await self.read_piece()

    async def read_rest(self) -> None:
        while await self.read_piece():
            pass

    async def decode(self) -> Form:
        await self._request.session.scheduler.admit()
        return Form(self._request, b"".join(self.pieces))

    async def read_piece(self) -> int:
        """Returns its size, which is 0 at the end."""
        self.pieces.append(piece := await self._request.read_piece(self.limit))
        if self.token is None:
            searched = self._tail + (piece or b"&")
            self._tail = searched[-_OVERLAP_BYTES:]
            if found := _TOKEN.search(searched):
                self.token = percent_encoding.unescape(found[1])
            elif not piece:
                self.token = b""
        return len(piece)


async def _sign_in_by_query(request: HttpRequest) -> bool:
    if token := Form(request, b"").get("token"):
        with suppress(Unauthenticated):  # The body may have a better one.
            await _sign_in(request, token)
            return True
    return False


async def _sign_in(request: HttpRequest, token: bytes) -> None:
    await request.session.sign_in_by_token(token)
    request.connection.is_stranger = False


def _has_form(request: HttpRequest) -> bool:
    return request.headers.get(b"content-type", _FORM_TYPE).lower().startswith(_FORM_TYPE)


def _limit(request: HttpRequest, payload_bytes: int) -> int:
    return min(payload_bytes + _SMALL_BYTES, request.session.limits.max_request)
