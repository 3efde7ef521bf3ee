"""Sending a queue's messages on a stream, and those that may be too large for its client.

A gRPC client takes at most 4 MiB by default. It does not tell its limit, and meets a larger message
by cancelling the call. So the broker sends the message, and explains what then happened.
"""

import asyncio
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from google.protobuf import message as protobuf

from headrace.logs import OccasionalWarning
from headrace.protocols.grpc import framing
from headrace.protocols.grpc.call import Call
from headrace.protocols.http.request import ClientGone
from headrace.protocols.single_messages import Message
from headrace.wire.ids import Receipt

_CLIENT_LIMIT_BYTES = framing.PREFIX.size + 4 * 2**20
_REFUSAL_SECONDS = 0.2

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
        size_bytes = self.size_bytes - framing.PREFIX.size
        return (
            f"the message takes {size_bytes:,} bytes, and a gRPC consumer takes at most 4 MiB "
            "by default; raise its max_receive_message_length, or MaxCallRecvMsgSize in Go"
        )


def encode(
    queue: str, messages: Sequence[Message], to_reply: Callable[[Message], protobuf.Message]
) -> tuple[list[Sent], list[bytes]]:
    encoded = [framing.encode(to_reply(each)) for each in messages]
    sent = [
        Sent(each.id, each.receipt, len(data)) for each, data in zip(messages, encoded, strict=True)
    ]
    for each in sent:
        if each.is_oversize:
            _warning.log(queue=queue, id=each.id, cause=each.explain())
    return sent, encoded


async def send_all(call: Call, sent: list[Sent], encoded: list[bytes]) -> None:
    """For a client that settles by other calls. If it cancels, what it cannot have is taken back.

    A client refuses a message by its prefix. So the last byte of one that may be too large is kept
    back for a moment, and if the client cancels meanwhile, it has certainly not got the message.
    """
    data, start = b"".join(encoded), 0
    ends = list(accumulate(map(len, encoded)))
    encoded.clear()
    try:
        for end in [end - 1 for each, end in zip(sent, ends, strict=True) if each.is_oversize]:
            call.send(data[start : (start := end)])
            await call.drain()
            await asyncio.wait([call.http.departure()], timeout=_REFUSAL_SECONDS)
            await call.drain()
        call.send(data[start : (start := len(data))])
        del data
        await call.drain()
    except (ClientGone, asyncio.CancelledError):
        take_back(call, sent[bisect_right(ends, start - call.http.unsent_bytes) :])
        raise


def take_back(call: Call, unhandled: list[Sent]) -> None:
    """If the client cancelled at a message that is too large, that one alone spends an attempt."""
    culprit = next((each for each in unhandled if each.is_oversize), None)
    if culprit and call.http.was_cancelled:
        unhandled = [each for each in unhandled if each is not culprit]
        call.session.nack([culprit.receipt], culprit.explain(), None, to_back=False).ignore()
    if unhandled:
        call.session.release([each.receipt for each in unhandled], None, to_back=False).ignore()
