"""The owner's end of a link: it runs another broker's calls on the shards that are here."""

import asyncio
import secrets
from functools import partial
from typing import Any

from headrace.broker.client_errors import to_client_error
from headrace.cluster import frames
from headrace.cluster.frames import Frame
from headrace.cluster.line import InDoubt, ShardChannel, ShardMoved
from headrace.cluster.link import PeerConnection
from headrace.cluster.local_line import LocalChannel
from headrace.cluster.operation import encode, peer_method_named
from headrace.cluster.shard_manager import ShardManager
from headrace.errors import HeadraceError, Unavailable
from headrace.wire.batch import Batch


class InboundPeer(PeerConnection):
    def __init__(self, shard_manager: ShardManager, everyone: set[PeerConnection]) -> None:
        super().__init__(shard_manager.lease_seconds)
        self._shard_manager = shard_manager
        self._everyone = everyone
        self._lines: dict[int, ShardChannel] = {}
        self._numbers: dict[ShardChannel, int] = {}
        self._latest_line = 0
        self._calls: dict[int, asyncio.Future[Any]] = {}

    def greeted(self, hello: frames.Hello) -> bool:
        if not secrets.compare_digest(
            hello.token.encode(), self._shard_manager.card.token.encode()
        ):
            return False
        self.send(frames.Hello(frames.PROTOCOL))
        self._everyone.add(self)
        return hello.protocol == frames.PROTOCOL

    def received(self, frame: Frame) -> None:
        match frame:
            case frames.Call():
                self._call(frame)
            case frames.Open():
                self._open(frame)
            case frames.Sent() if line := self._lines.get(frame.line):
                line.sent(frame.cost_bytes)
            case frames.Close() if line := self._lines.get(frame.line):
                self._forget(line)
                line.close(frame.blameless)
            case frames.Cancel() if call := self._calls.get(frame.number):
                call.cancel()

    def lost(self) -> None:
        """The other broker has gone, which is not the fault of its clients' messages."""
        self._everyone.discard(self)
        for line in self._numbers:
            line.close(blameless=True)

    def pushed(self, line: ShardChannel, batch: Batch, cost_bytes: int) -> None:
        self.send(frames.Push(self._numbers[line], batch.encode(), cost_bytes))

    def ended(self, line: ShardChannel, cause: HeadraceError) -> None:
        self.send(frames.Ended(self._forget(line), cause.code, str(cause)))

    def _open(self, frame: frames.Open) -> None:
        if frame.line > self._latest_line:  # Or it is open already, or has ended.
            self._latest_line = frame.line
            if shard := self._shard_manager.serving(frame.shard):
                self._lines[frame.line] = opened = LocalChannel(shard, self)
                self._numbers[opened] = frame.line
            else:
                self._shard_manager.refresh_soon()  # The caller may have heard first that it is ours.
                self.send(frames.Ended(frame.line, Unavailable.code, "the shard is not here"))
        if line := self._lines.get(frame.line):
            line.act_for(frames.unpack_grants(frame.grants), frame.label)

    def _call(self, frame: frames.Call) -> None:
        try:
            if (line := self._lines.get(frame.line)) is None:
                raise ShardMoved
            operation = peer_method_named(frame.operation)
            answer = line.call(operation, operation.decode_arguments(frame.arguments))
        except Exception as error:
            self._refuse(frame.number, error)
        else:
            self._calls[frame.number] = answer
            answer.add_done_callback(partial(self._answer, frame.number))

    def _answer(self, number: int, answer: asyncio.Future[Any]) -> None:
        del self._calls[number]
        try:
            if answer.cancelled():
                raise InDoubt
            self.send(frames.Result(number, encode(answer.result())))
        except Exception as error:
            self._refuse(number, error)

    def _refuse(self, number: int, error: Exception) -> None:
        refusal = to_client_error(error)
        self.send(frames.Refusal(number, refusal.code, str(refusal)))

    def _forget(self, line: ShardChannel) -> int:
        del self._lines[number := self._numbers.pop(line)]
        return number
