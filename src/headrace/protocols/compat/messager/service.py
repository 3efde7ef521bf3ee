"""Messager's gRPC service."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import NoReturn

from headrace.broker.api import Session
from headrace.broker.futures import start
from headrace.broker.grants import Right
from headrace.core.rules.delivery import MAX_PREFETCH
from headrace.errors import InvalidArgument
from headrace.protocols.compat.messager import messager_pb2 as pb
from headrace.protocols.grpc import deliveries
from headrace.protocols.grpc.call import Call
from headrace.protocols.grpc.deliveries import Sent
from headrace.protocols.grpc.service import Service, streaming, unary
from headrace.protocols.http.request import ClientGone
from headrace.protocols.http.routing import AuthMode, Deferred
from headrace.protocols.single_messages import Message, MessageStream
from headrace.wire.ids import Receipt
from headrace.wire.names import is_dead_letter_queue
from headrace.wire.options import PublishOptions
from headrace.wire.units import parse_count

_ACK_DELAY_SECONDS = 0.005


def _publish(session: Session, request: pb.PublishRequest) -> Deferred[pb.PublishResponse]:
    headers = request.headers
    options = PublishOptions({each.key: each.value for each in headers}) if headers else None
    published = session.publish_one(request.queue, request.payload, options)
    return Deferred(published, lambda id: pb.PublishResponse(message_id=id))


async def _subscribe(call: Call) -> None:
    first = await call.request(pb.ConsumerMessage, Right.CONSUME)
    if not first.HasField("subscribe"):
        raise InvalidArgument("the first message of a stream must be a subscribe")
    stream = _Stream(call, first.subscribe)
    await stream.inbox.subscribed
    call.accept()
    tasks = [asyncio.create_task(stream.deliver()), asyncio.create_task(stream.settle())]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        stream.send_acks()
        stream.blame_oversize()
    call.session.close()
    await call.session.synced()
    stream.inbox.check()  # Or the last acks may have been in vain.


class _Stream:
    """One subscriber's stream: messages go out on it, and acks and nacks come back by id."""

    def __init__(self, call: Call, request: pb.SubscribeRequest) -> None:
        self._call = call
        self._session = call.session
        self._queue = request.queue
        self._prefetch = min(max(request.prefetch_limit, 1), MAX_PREFETCH)
        self._unsettled: dict[str, Sent] = {}
        self._acks: list[Receipt] = []
        self._ack_timer: asyncio.TimerHandle | None = None
        self._session.connection.label = ":".join(call.http.client)
        self.inbox = MessageStream(self._session, self._queue, self._prefetch)

    async def deliver(self) -> NoReturn:
        while True:
            await self._send(*await self.inbox.get_unsent())

    async def _send(self, messages: list[Message], cost_bytes: int) -> None:
        if len(self._unsettled) > 2 * self._prefetch:  # So most of these have expired.
            await self._forget_lost()
        sent, encoded = deliveries.encode(self._queue, messages, partial(_event, self._queue))
        self._call.send(b"".join(encoded))
        self._unsettled |= {each.id: each for each in sent}
        _ = start(self._make_room(cost_bytes))

    async def _make_room(self, cost_bytes: int) -> None:
        """Later batches do not wait for this, so that all that is unsent is in the budget."""
        with suppress(ClientGone):
            await self._call.drain()
            self._session.sent(cost_bytes)

    def blame_oversize(self) -> None:
        unsettled = list(self._unsettled.values())
        if self._call.http.was_cancelled and any(each.is_oversize for each in unsettled):
            self._session.unsubscribe(self._queue).ignore()
            deliveries.take_back(self._call, unsettled)
            self._session.release_all().ignore()

    async def settle(self) -> None:
        """Until the client has no more to say."""
        unsubscribed = False
        while (said := await self._call.next_request(pb.ConsumerMessage)) is not None:
            if said.HasField("unsubscribe"):
                self._session.unsubscribe(self._queue).ignore()
                unsubscribed = True
            else:
                self._answer(said.ack)
        self.send_acks()
        if unsubscribed:
            self._session.release_all().ignore()

    def _answer(self, ack: pb.AckRequest) -> None:
        if ack.outcome not in (pb.ACK, pb.NACK):
            raise InvalidArgument(f"an outcome is ACK or NACK, not {ack.outcome}")
        if sent := self._unsettled.pop(ack.message_id, None):
            receipt = sent.receipt
            if ack.outcome == pb.ACK:
                self._hold_ack(receipt)
            elif ack.error:
                self._session.nack([receipt], ack.error, delay_ms=None, to_back=False).ignore()
            else:
                self._session.nack([receipt], "", delay_ms=0, to_back=True).ignore()

    def _hold_ack(self, receipt: Receipt) -> None:
        """Acks come one by one and get no reply, so a few can wait to share a commit."""
        self._acks.append(receipt)
        if len(self._acks) >= len(self._unsettled):
            self.send_acks()
        elif self._ack_timer is None:
            loop = asyncio.get_running_loop()
            self._ack_timer = loop.call_later(_ACK_DELAY_SECONDS, self.send_acks)

    def send_acks(self) -> None:
        if self._ack_timer:
            self._ack_timer.cancel()
        acks, self._acks, self._ack_timer = self._acks, [], None
        if acks:
            self._session.ack(acks).ignore()  # A lost grant also ends the stream.

    async def _forget_lost(self) -> None:
        receipts = [each.receipt for each in self._unsettled.values()]
        held = set(await self._session.still_held(receipts))
        self._unsettled = {id: each for id, each in self._unsettled.items() if each.receipt in held}


def _event(queue: str, message: Message) -> pb.SubscribeEvent:
    return pb.SubscribeEvent(
        message=pb.Message(
            id=message.id,
            queue=queue,
            payload=message.body,
            headers=[pb.Header(key=key, value=value) for key, value in message.headers.items()],
            retry_count=_retries_before_death(queue, message) + message.attempt - 1,
            enqueue_time_unix=message.published_at_ms * 1_000_000,
            attempt=message.attempt,
        )
    )


def _retries_before_death(queue: str, message: Message) -> int:
    """A dead letter starts its attempts afresh here, and keeps its count in Messager."""
    if is_dead_letter_queue(queue):
        with suppress(InvalidArgument):  # It was published straight to this queue.
            return parse_count(message.headers.get("headrace-attempts", ""), "it", 1, 2**30) - 1
    return 0


SERVICE = Service(
    pb.DESCRIPTOR.services_by_name["Broker"],
    {
        "Publish": unary(pb.PublishRequest, Right.PUBLISH, _publish, AuthMode.PUBLISHER),
        "Subscribe": streaming(_subscribe),
    },
)
