"""VFMP's gRPC service."""

import time

from google.protobuf.timestamp_pb2 import Timestamp

from headrace.broker.api import Session
from headrace.broker.grants import Right
from headrace.protocols.compat.vfmp import naming
from headrace.protocols.compat.vfmp import vfmp_pb2 as pb
from headrace.protocols.grpc import deliveries
from headrace.protocols.grpc.call import Call
from headrace.protocols.grpc.deliveries import Sent
from headrace.protocols.grpc.service import Service, streaming, unary
from headrace.protocols.http.routing import Deferred
from headrace.protocols.single_messages import Message, unpack
from headrace.wire.ids import Receipt, format_receipt, parse_receipt

_LEASED_AHEAD = 256  # A lease runs while its message waits to be sent.


async def _consume(call: Call) -> None:
    request = await call.request(pb.ConsumeRequest, Right.CONSUME)
    queue, wanted = naming.queue_of(request.topic), request.max_messages
    call.session.identity.check_can_consume(queue)
    while wanted > 0:
        sent, encoded = await _lease(call.session, request.topic, wanted)
        if not sent:
            return
        wanted -= len(sent)
        await deliveries.send_all(call, sent, encoded)


async def _lease(session: Session, topic: str, wanted: int) -> tuple[list[Sent], list[bytes]]:
    queue, asked_at_ms = naming.queue_of(topic), time.time_ns() // 1_000_000
    batch = await session.receive(queue, min(wanted, _LEASED_AHEAD), 0, None)
    ends_at_ms = asked_at_ms + (batch.lease_ms if batch else 0)
    return deliveries.encode(queue, unpack(batch), lambda each: _message(topic, each, ends_at_ms))


def _ack(session: Session, request: pb.AckRequest) -> Deferred[pb.AckResponse]:
    return Deferred(session.ack(_receipts(request.lease_token)), lambda _: pb.AckResponse())


def _nck(session: Session, request: pb.NckRequest) -> Deferred[pb.NckResponse]:
    nacked = session.nack(_receipts(request.lease_token), "", delay_ms=0, to_back=False)
    return Deferred(nacked, lambda _: pb.NckResponse())


def _dlq(session: Session, request: pb.DlqRequest) -> Deferred[pb.DlqResponse]:
    return Deferred(session.reject(_receipts(request.lease_token), ""), lambda _: pb.DlqResponse())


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
    {
        "Consume": streaming(_consume),
        "Ack": unary(pb.AckRequest, Right.CONSUME, _ack),
        "Nck": unary(pb.NckRequest, Right.CONSUME, _nck),
        "Dlq": unary(pb.DlqRequest, Right.CONSUME, _dlq),
    },
)
