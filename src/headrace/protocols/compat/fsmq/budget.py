"""The memory for large forms whose token has not come yet.

Go sorts a form's fields, so a job's payload comes before the token that says who sent it. Until
then a client cannot be told from a stranger. So a form reserves its length before it is read, and
waits, unread, while there is no room.

Strangers must not keep that room from clients. A client has just fetched its token with a key, so
forms from a connection or a host that did so go first, and displace those of any other host. Among
equals the newest goes first, since a line of strangers is then no delay. It displaces an equal
that has stalled, or has had a long turn.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from enum import IntEnum

from headrace.errors import Unavailable

CAPACITY_BYTES = 64 * 2**20  # A form that is larger is held alone.
MAX_WAITING = 128  # The HTTP server has read a little of each.
_MAX_REMEMBERED = 4096  # Hosts and connections.
_PROGRESS_BYTES = 2**16  # A form has stalled unless this much comes in each `_STALL_SECONDS`.
_STALL_SECONDS = 1.0
_TURN_SECONDS = 10.0
_REVIEW_SECONDS = 0.25

Client = tuple[str, str]  # A host and a port.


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


class Budget:
    """Shares `CAPACITY_BYTES` among forms."""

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
        if self._review:
            self._review.cancel()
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
