"""The caller's end of a link, and the lines that it carries to another broker's shards."""

import asyncio
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

from headrace import errors
from headrace.broker.futures import try_set_exception, try_set_result
from headrace.broker.grants import Grants
from headrace.cluster import frames, peer_tls
from headrace.cluster.frames import Frame
from headrace.cluster.line import ChannelListener, InDoubt, ShardMoved
from headrace.cluster.link import PeerConnection
from headrace.cluster.membership import MemberInfo
from headrace.cluster.operation import PeerMethod, encode
from headrace.errors import HeadraceError, Unavailable
from headrace.wire.address import Address
from headrace.wire.batch import Batch


class OutboundPeer(PeerConnection):
    def __init__(self, peer: MemberInfo, lease_seconds: float) -> None:
        super().__init__(lease_seconds)
        self.lines: dict[int, RemoteChannel] = {}
        self.numbers = count(1)
        self.problem = "it does not answer"
        self._calls: dict[int, tuple[PeerMethod, asyncio.Future[Any]]] = {}
        self._dialling = asyncio.create_task(self._dial(peer, lease_seconds))

    def call(
        self, line: int, operation: PeerMethod, arguments: Sequence[Any]
    ) -> asyncio.Future[Any]:
        number, answer = next(self.numbers), self._loop.create_future()
        self.send(frames.Call(line, number, operation.name, encode(arguments)))
        self._calls[number] = operation, answer
        answer.add_done_callback(partial(self._cancel_if_unanswered, number))
        return answer

    def greeted(self, hello: frames.Hello) -> bool:
        if hello.protocol != frames.PROTOCOL:
            self.problem = f"it speaks protocol {hello.protocol}, and not {frames.PROTOCOL}"
        return hello.protocol == frames.PROTOCOL

    def received(self, frame: Frame) -> None:
        match frame:
            case frames.Result() if call := self._calls.pop(frame.number, None):
                try_set_result(call[1], call[0].decode_result(frame.value))
            case frames.Refusal() if call := self._calls.pop(frame.number, None):
                try_set_exception(call[1], errors.from_code(frame.code, frame.text))
            case frames.Push() if line := self.lines.get(frame.line):
                line.listener.pushed(line, Batch.decode(frame.batch), frame.cost_bytes)
            case frames.Ended() if line := self.lines.get(frame.line):
                line.end(errors.from_code(frame.code, frame.text))

    def lost(self) -> None:
        self._dialling.cancel()
        for _, answer in self._calls.values():
            try_set_exception(answer, InDoubt())
        for line in list(self.lines.values()):
            line.end(Unavailable("the broker that has the queue is gone; subscribe again"))

    async def _dial(self, peer: MemberInfo, timeout_seconds: float) -> None:
        tls = peer_tls.client_context() if peer.fingerprint else None
        try:
            async with asyncio.timeout(timeout_seconds):
                address = Address.parse(peer.peer_address)
                transport, _ = await self._loop.create_connection(lambda: self, *address, ssl=tls)
            if tls:
                peer_tls.check(transport.get_extra_info("ssl_object"), peer.fingerprint)
            self.send(frames.Hello(frames.PROTOCOL, peer.token))
        except OSError as error:
            self.problem = str(error) or self.problem
            self.close()

    def _cancel_if_unanswered(self, number: int, _: object) -> None:
        if self._calls.pop(number, None):
            self.send(frames.Cancel(number))


class RemoteChannel:
    def __init__(self, link: OutboundPeer, shard: int, listener: ChannelListener) -> None:
        self.is_over = False
        self.listener = listener
        self._link = link
        self._shard = shard
        self._number = next(link.numbers)
        self._caller: tuple[Grants, str] | None = None
        link.lines[self._number] = self

    def act_for(self, grants: Grants, label: str) -> None:
        if self._caller != (grants, label):
            self._caller = grants, label
            packed = frames.pack_grants(grants)
            self._link.send(frames.Open(self._number, self._shard, packed, label))

    def call(self, operation: PeerMethod, arguments: Sequence[Any]) -> asyncio.Future[Any]:
        if self.is_over:
            raise ShardMoved
        return self._link.call(self._number, operation, arguments)

    def sent(self, cost_bytes: int) -> None:
        self._link.send(frames.Sent(self._number, cost_bytes))

    def close(self, blameless: bool) -> None:
        if not self.is_over:
            self.is_over = True
            del self._link.lines[self._number]
            self._link.send(frames.Close(self._number, blameless))

    def end(self, cause: HeadraceError) -> None:
        if not self.is_over:
            self.close(blameless=True)
            self.listener.ended(self, cause)
