"""Messages as users see them: views into the batch that they came in."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Self

from headrace.client.values import Duration, instant
from headrace.wire.batch import Batch, Extra, Stretch
from headrace.wire.tokens import format_id, format_receipt

if TYPE_CHECKING:
    from headrace.client.async_client import AsyncClient
    from headrace.client.blocking_client import Client


@dataclass(slots=True, eq=False, weakref_slot=True)
class Delivery:
    """What the messages of one batch share. It lives as long as any of them is referred to."""

    batch: Batch
    bodies: list[bytes]
    client: Any


class StoredMessage:
    """A message that is only being looked at."""

    __slots__ = ("_delivery", "_index", "_offset", "_settled", "_stretch")

    def __init__(self, delivery: Delivery, stretch: Stretch, offset: int, index: int) -> None:
        self._delivery = delivery
        self._stretch = stretch
        self._offset = offset
        self._index = index
        self._settled = False

    @classmethod
    def _unpack(cls, packed: bytes | None, client: Any = None) -> list[Self]:
        if packed is None:
            return []
        batch = Batch.decode(packed)
        delivery = Delivery(batch, batch.content.bodies(), client)
        messages: list[Self] = []
        for stretch in batch.iter_stretches():
            first = len(messages)
            messages += [cls(delivery, stretch, n, first + n) for n in range(stretch.length)]
        return messages

    @property
    def id(self) -> str:
        return format_id(self._stretch.serial + self._offset, self._stretch.writer)

    @property
    def queue(self) -> str:
        return self._delivery.batch.queue

    @property
    def body(self) -> bytes:
        return self._delivery.bodies[self._index]

    @property
    def headers(self) -> dict[str, str]:
        return self._delivery.batch.content.headers(self._index)

    @property
    def key(self) -> str | None:
        return self._delivery.batch.content.key(self._index)

    @property
    def priority(self) -> int:
        return self._delivery.batch.priorities[self._index]

    @property
    def attempt(self) -> int:
        """1 at first, and one more after each nack, expired lease or lost consumer."""
        return self._delivery.batch.extra(Extra.ATTEMPTS_SPENT, self._index) + 1

    @property
    def deliveries(self) -> int:
        """How often it has been leased, this time included."""
        return self._delivery.batch.extra(Extra.DELIVERIES, self._index)

    @property
    def deferrals(self) -> int:
        """How often it has been released with a delay."""
        return self._delivery.batch.extra(Extra.DEFERRALS, self._index)

    @property
    def redrives(self) -> int:
        return self._stretch.redrives

    @property
    def published_at(self) -> datetime:
        return instant(self._stretch.published_at_ms)

    @property
    def due_at(self) -> datetime | None:
        """When a delayed message becomes ready."""
        return self._instant(Extra.DUE_AT)

    @property
    def expires_at(self) -> datetime | None:
        return self._instant(Extra.EXPIRES_AT)

    def json(self) -> Any:
        return json.loads(self.body)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} of {self.queue!r}, attempt {self.attempt}>"

    def _instant(self, which: Extra) -> datetime | None:
        wall_ms = self._delivery.batch.extra(which, self._index)
        return instant(wall_ms) if wall_ms else None


class LeasedMessage(StoredMessage):
    __slots__ = ()

    @property
    def receipt(self) -> str:
        """Settles this delivery, from any client, in place of the message."""
        return format_receipt(*self._receipt())

    def _receipt(self) -> tuple[int, int, int]:
        position = self._stretch.position + self._offset
        return self._delivery.batch.lease, position, position + 1


class Message(LeasedMessage):
    """A message leased to this client. Each method raises `LeaseLost` if it no longer is."""

    __slots__ = ()

    @property
    def _client(self) -> "Client":
        client: Client = self._delivery.client
        return client

    def ack(self) -> None:
        self._client.ack(self)

    def nack(self, error: str = "", delay: Duration | None = None, *, back: bool = False) -> None:
        self._client.nack(self, error, delay, back=back)

    def release(self, delay: Duration | None = None, *, back: bool = False) -> None:
        self._client.release(self, delay, back=back)

    def reject(self, reason: str = "") -> None:
        self._client.reject(self, reason)

    def extend(self, lease: Duration) -> None:
        self._client.extend(self, lease)


class AsyncMessage(LeasedMessage):
    """A `Message` whose methods are awaited."""

    __slots__ = ()

    @property
    def _client(self) -> "AsyncClient":
        client: AsyncClient = self._delivery.client
        return client

    async def ack(self) -> None:
        await self._client.ack(self)

    async def nack(
        self, error: str = "", delay: Duration | None = None, *, back: bool = False
    ) -> None:
        await self._client.nack(self, error, delay, back=back)

    async def release(self, delay: Duration | None = None, *, back: bool = False) -> None:
        await self._client.release(self, delay, back=back)

    async def reject(self, reason: str = "") -> None:
        await self._client.reject(self, reason)

    async def extend(self, lease: Duration) -> None:
        await self._client.extend(self, lease)
