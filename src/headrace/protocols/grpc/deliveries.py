"""Sending a queue's messages on a stream, and those that may be too large for its client.

A gRPC client takes at most 4 MiB by default. It does not tell its limit, and meets a larger message
by cancelling the call. So the broker sends the message, and explains what then happened.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from google.protobuf import message as protobuf

from headrace.logs import OccasionalWarning
from headrace.protocols.grpc import framing
from headrace.protocols.grpc.call import Call
from headrace.protocols.single_messages import Message
from headrace.wire.ids import Receipt

_CLIENT_LIMIT_BYTES = framing.PREFIX.size + 4 * 2**20

_warning = OccasionalWarning("a message may be too large for its gRPC consumer")


class Sent(NamedTuple):
    """A message that was written to a stream."""

    id: str
    receipt: Receipt
    size_bytes: int  # On the wire.

    @property
    def is_oversize(self) -> bool:
        return self.size_bytes > _CLIENT_LIMIT_BYTES

    def explain(self) -> str:
        return (
            f"the message takes {self.size_bytes:,} bytes, and a gRPC consumer takes at most 4 MiB "
            "by default; raise its max_receive_message_length, or MaxCallRecvMsgSize in Go"
        )


def send(
    call: Call,
    queue: str,
    messages: Sequence[Message],
    to_reply: Callable[[Message], protobuf.Message],
) -> list[Sent]:
    sizes = call.send(map(to_reply, messages))
    sent = [Sent(each.id, each.receipt, size) for each, size in zip(messages, sizes, strict=True)]
    for each in sent:
        if each.is_oversize:
            _warning.log(queue=queue, id=each.id, cause=each.explain())
    return sent


def take_back(call: Call, unhandled: list[Sent]) -> None:
    """If the client cancelled at a message that is too large, that one alone spends an attempt."""
    culprit = next((each for each in unhandled if each.is_oversize), None)
    if culprit and call.http.was_cancelled:
        unhandled = [each for each in unhandled if each is not culprit]
        call.session.nack([culprit.receipt], culprit.explain(), None, to_back=False).ignore()
    if unhandled:
        call.session.release([each.receipt for each in unhandled], None, to_back=False).ignore()
