"""VFMP's gRPC service."""

import time
from collections import deque

from google.protobuf.timestamp_pb2 import Timestamp

from headrace.broker.grants import Right
from headrace.protocols.compat.vfmp import naming
from headrace.protocols.compat.vfmp import vfmp_pb2 as pb
from headrace.protocols.grpc.gateway import Call, Service
from headrace.protocols.single_messages import Message, unpack
from headrace.wire.ids import Receipt, format_receipt, parse_receipt

_LEASED_AHEAD = 256  # A lease runs while its message waits to be sent.


async def _consume(call: Call) -> None:
    request = await call.request(pb.ConsumeRequest, Right.CONSUME)
    queue, wanted = naming.queue_of(request.topic), request.max_messages
    call.session.identity.check_can_consume(queue)
    while wanted > 0:
        asked_at_ms = time.time_ns() // 1_000_000
        batch = await call.session.receive(queue, min(wanted, _LEASED_AHEAD), 0, None)
        if batch is None:
            return
        unsent = deque(unpack(batch))
        wanted -= len(unsent)
        try:
            while unsent:
                message = unsent.popleft()
                await call.send(_message(request.topic, message, asked_at_ms + batch.lease_ms))
        finally:
            if unsent:
                call.session.release(
                    [each.receipt for each in unsent], None, to_back=False
                ).ignore()


async def _ack(call: Call) -> pb.AckResponse:
    request = await call.request(pb.AckRequest, Right.CONSUME)
    await call.session.ack(_receipts(request.lease_token))
    return pb.AckResponse()


async def _nck(call: Call) -> pb.NckResponse:
    request = await call.request(pb.NckRequest, Right.CONSUME)
    await call.session.nack(_receipts(request.lease_token), "", delay_ms=0, to_back=False)
    return pb.NckResponse()


async def _dlq(call: Call) -> pb.DlqResponse:
    request = await call.request(pb.DlqRequest, Right.CONSUME)
    await call.session.reject(_receipts(request.lease_token), "")
    return pb.DlqResponse()


def _receipts(token: str) -> list[Receipt]:
    return [receipt] if (receipt := parse_receipt(token)) else []


def _message(topic: str, message: Message, lease_ends_at_ms: int) -> pb.Message:
    return pb.Message(
        topic=topic,
        correlation_id=naming.correlation_id(message.id, message.headers),
        body=message.body,
        lease_token=format_receipt(*message.receipt),
        created_at=_timestamp(message.published_at_ms),
        lease_expires_at=_timestamp(lease_ends_at_ms),
        delivery_count=message.deliveries,
    )


def _timestamp(wall_ms: int) -> Timestamp:
    return Timestamp(seconds=wall_ms // 1000, nanos=wall_ms % 1000 * 1_000_000)


SERVICE = Service(
    pb.DESCRIPTOR.services_by_name["MessageService"],
    {"Consume": _consume, "Ack": _ack, "Nck": _nck, "Dlq": _dlq},
)
