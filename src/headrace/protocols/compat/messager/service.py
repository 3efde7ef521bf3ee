"""Messager's gRPC service."""

import asyncio
from contextlib import suppress
from typing import NoReturn

from headrace.broker.grants import Right
from headrace.core.rules.delivery import MAX_PREFETCH
from headrace.errors import InvalidArgument
from headrace.protocols.compat.messager import messager_pb2 as pb
from headrace.protocols.grpc.gateway import Call, Service
from headrace.protocols.single_messages import Message, MessageStream
from headrace.wire.ids import Receipt
from headrace.wire.names import is_dead_letter_queue
from headrace.wire.options import PublishOptions
from headrace.wire.units import parse_count

_ACK_DELAY_SECONDS = 0.005


async def _publish(call: Call) -> pb.PublishResponse:
    request = await call.request(pb.PublishRequest, Right.PUBLISH)
    headers = {each.key: each.value for each in request.headers}
    options = PublishOptions(headers) if headers else None
    id = await call.session.publish_one(request.queue, request.payload, options)
    return pb.PublishResponse(message_id=id)


async def _subscribe(call: Call) -> None:
    first = await call.request(pb.ConsumerMessage, Right.CONSUME)
    if not first.HasField("subscribe"):
        raise InvalidArgument("the first message of a stream must be a subscribe")
    stream = _Stream(call, first.subscribe)
    await stream.inbox.subscribed
    await call.accept()
    tasks = [asyncio.create_task(stream.deliver()), asyncio.create_task(stream.settle())]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        stream.send_acks()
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
        self._receipts: dict[str, Receipt] = {}
        self._acks: list[Receipt] = []
        self._ack_timer: asyncio.TimerHandle | None = None
        self._session.connection.label = call.peer
        self.inbox = MessageStream(self._session, self._queue, self._prefetch)

    async def deliver(self) -> NoReturn:
        while True:
            for message in await self.inbox.get():
                if len(self._receipts) > 2 * self._prefetch:  # So most of these have expired.
                    await self._forget_lost()
                self._receipts[message.id] = message.receipt
                await self._call.send(_event(self._queue, message))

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
        if receipt := self._receipts.pop(ack.message_id, None):
            if ack.outcome == pb.ACK:
                self._hold_ack(receipt)
            elif ack.error:
                self._session.nack([receipt], ack.error, delay_ms=None, to_back=False).ignore()
            else:
                self._session.nack([receipt], "", delay_ms=0, to_back=True).ignore()

    def _hold_ack(self, receipt: Receipt) -> None:
        """Acks come one by one and get no reply, so a few can wait to share a commit."""
        self._acks.append(receipt)
        if len(self._acks) >= len(self._receipts):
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
        held = set(await self._session.still_held(list(self._receipts.values())))
        self._receipts = {id: each for id, each in self._receipts.items() if each in held}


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
    pb.DESCRIPTOR.services_by_name["Broker"], {"Publish": _publish, "Subscribe": _subscribe}
)
