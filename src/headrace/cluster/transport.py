"""A connection between two brokers, which carries many channels. Silence ends it."""

import asyncio
import secrets
import struct
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any, cast

import msgspec

from headrace import errors
from headrace.broker.api import to_client_error
from headrace.broker.futures import try_set_exception, try_set_result
from headrace.broker.grants import Grants
from headrace.cluster import frames, peer_tls
from headrace.cluster.channels import (
    ChannelListener,
    InDoubt,
    LocalChannel,
    ShardChannel,
    ShardMoved,
)
from headrace.cluster.frames import Frame
from headrace.cluster.membership import MemberInfo
from headrace.cluster.operation import PeerMethod, encode, peer_method_named
from headrace.cluster.shard_manager import HEARTBEATS_PER_LEASE, ShardManager
from headrace.errors import HeadraceError, Unavailable
from headrace.wire.address import Address
from headrace.wire.batch import Batch

_LENGTH = struct.Struct("<I")
_MAX_HELLO_BYTES = 256


class PeerConnection(asyncio.Protocol):
    """It never stops reading. Members bound the calls in flight, and credit bounds the pushes."""

    def __init__(self, lease_seconds: float) -> None:
        self.is_greeted = False
        self.is_over = False
        self._loop = asyncio.get_running_loop()
        self._heartbeat_seconds = lease_seconds / HEARTBEATS_PER_LEASE
        self._silent_heartbeats = 0
        self._transport: asyncio.Transport | None = None
        self._unread = bytearray()
        self._unsent: list[bytes] = []

    def greeted(self, hello: frames.Hello) -> bool:
        raise NotImplementedError

    def received(self, frame: Frame) -> None:
        raise NotImplementedError

    def lost(self) -> None:
        raise NotImplementedError

    def send(self, frame: Frame) -> None:
        if not self.is_over:
            if not self._unsent:
                self._loop.call_soon(self._flush)
            data = frames.encode(frame)
            self._unsent += _LENGTH.pack(len(data)), data

    def close(self) -> None:
        """After what has been sent, unless the peer has stopped reading."""
        if not self.is_over:
            self._flush()
            self.is_over = True
            if self._transport:
                self._transport.close()
                self._loop.call_later(self._heartbeat_seconds, self._transport.abort)
            self.lost()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.is_over:
            self._transport.abort()
        self._loop.call_later(self._heartbeat_seconds, self._heartbeat)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.close()

    def data_received(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        while len(unread) >= start + _LENGTH.size and not self.is_over:
            (length,) = _LENGTH.unpack_from(unread, start)
            if length > _MAX_HELLO_BYTES and not self.is_greeted:
                self.close()
            if len(unread) < (stop := start + _LENGTH.size + length):
                break
            self._take(unread[stop - length : stop])
            start = stop
        del unread[:start]
        if self.is_greeted:
            self._silent_heartbeats = 0

    def _take(self, data: bytearray) -> None:
        try:
            frame = frames.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return self.close()
        if self.is_greeted:
            return self.received(frame)
        self.is_greeted = isinstance(frame, frames.Hello) and self.greeted(frame)
        return None if self.is_greeted else self.close()

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if unsent and self._transport and not self._transport.is_closing():
            self._transport.writelines(unsent)

    def _heartbeat(self) -> None:
        """Heartbeats are counted, so that a pause of this process is not taken for the peer's."""
        self._silent_heartbeats += 1
        if self._silent_heartbeats > HEARTBEATS_PER_LEASE:
            self.close()
        elif not self.is_over:
            if self.is_greeted:
                self.send(frames.Ping())
            self._loop.call_later(self._heartbeat_seconds, self._heartbeat)


# The owner's end of a connection: it runs another broker's calls on the shards that are here.


class InboundPeer(PeerConnection):
    def __init__(self, shard_manager: ShardManager, all_inbound: set[PeerConnection]) -> None:
        super().__init__(shard_manager.lease_seconds)
        self._shard_manager = shard_manager
        self._all_inbound = all_inbound
        self._channels: dict[int, ShardChannel] = {}
        self._numbers: dict[ShardChannel, int] = {}
        self._latest_channel = 0
        self._calls: dict[int, asyncio.Future[Any]] = {}

    def greeted(self, hello: frames.Hello) -> bool:
        if not secrets.compare_digest(
            hello.token.encode(), self._shard_manager.info.token.encode()
        ):
            return False
        self.send(frames.Hello(frames.PROTOCOL))
        self._all_inbound.add(self)
        return hello.protocol == frames.PROTOCOL

    def received(self, frame: Frame) -> None:
        match frame:
            case frames.Call():
                self._call(frame)
            case frames.Open():
                self._open(frame)
            case frames.Sent() if channel := self._channels.get(frame.channel):
                channel.sent(frame.cost_bytes)
            case frames.Close() if channel := self._channels.get(frame.channel):
                self._forget(channel)
                channel.close(frame.blameless)
            case frames.Cancel() if call := self._calls.get(frame.number):
                call.cancel()

    def lost(self) -> None:
        """The other broker has gone, which is not the fault of its clients' messages."""
        self._all_inbound.discard(self)
        for channel in self._numbers:
            channel.close(blameless=True)

    def pushed(self, channel: ShardChannel, batch: Batch, cost_bytes: int) -> None:
        self.send(frames.Push(self._numbers[channel], batch.encode(), cost_bytes))

    def ended(self, channel: ShardChannel, cause: HeadraceError) -> None:
        self.send(frames.Ended(self._forget(channel), cause.code, str(cause)))

    def _open(self, frame: frames.Open) -> None:
        if frame.channel > self._latest_channel:  # Or it is open already, or has ended.
            self._latest_channel = frame.channel
            if shard := self._shard_manager.serving(frame.shard):
                self._channels[frame.channel] = opened = LocalChannel(shard, self)
                self._numbers[opened] = frame.channel
            else:
                # The caller may have heard first that it is ours.
                self._shard_manager.refresh_soon()
                self.send(frames.Ended(frame.channel, Unavailable.code, "the shard is not here"))
        if channel := self._channels.get(frame.channel):
            channel.act_for(frames.unpack_grants(frame.grants), frame.label)

    def _call(self, frame: frames.Call) -> None:
        try:
            if (channel := self._channels.get(frame.channel)) is None:
                raise ShardMoved
            operation = peer_method_named(frame.operation)
            answer = channel.call(operation, operation.decode_arguments(frame.arguments))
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

    def _forget(self, channel: ShardChannel) -> int:
        del self._channels[number := self._numbers.pop(channel)]
        return number


# The caller's end of a connection, and the channels that it carries to another broker's shards.


class OutboundPeer(PeerConnection):
    def __init__(self, peer: MemberInfo, lease_seconds: float) -> None:
        super().__init__(lease_seconds)
        self.channels: dict[int, RemoteChannel] = {}
        self.numbers = count(1)
        self.problem = "it does not answer"
        self._calls: dict[int, tuple[PeerMethod, asyncio.Future[Any]]] = {}
        self._dialling = asyncio.create_task(self._dial(peer, lease_seconds))

    def call(
        self, channel: int, operation: PeerMethod, arguments: Sequence[Any]
    ) -> asyncio.Future[Any]:
        number, answer = next(self.numbers), self._loop.create_future()
        self.send(frames.Call(channel, number, operation.name, encode(arguments)))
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
            case frames.Push() if channel := self.channels.get(frame.channel):
                channel.listener.pushed(channel, Batch.decode(frame.batch), frame.cost_bytes)
            case frames.Ended() if channel := self.channels.get(frame.channel):
                channel.end(errors.from_code(frame.code, frame.text))

    def lost(self) -> None:
        self._dialling.cancel()
        for _, answer in self._calls.values():
            try_set_exception(answer, InDoubt())
        for channel in list(self.channels.values()):
            channel.end(Unavailable("the broker that has the queue is gone; subscribe again"))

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
    def __init__(self, connection: OutboundPeer, shard: int, listener: ChannelListener) -> None:
        self.is_over = False
        self.listener = listener
        self._connection = connection
        self._shard = shard
        self._number = next(connection.numbers)
        self._caller: tuple[Grants, str] | None = None
        connection.channels[self._number] = self

    def act_for(self, grants: Grants, label: str) -> None:
        if self._caller != (grants, label):
            self._caller = grants, label
            packed = frames.pack_grants(grants)
            self._connection.send(frames.Open(self._number, self._shard, packed, label))

    def call(self, operation: PeerMethod, arguments: Sequence[Any]) -> asyncio.Future[Any]:
        if self.is_over:
            raise ShardMoved
        return self._connection.call(self._number, operation, arguments)

    def sent(self, cost_bytes: int) -> None:
        self._connection.send(frames.Sent(self._number, cost_bytes))

    def close(self, blameless: bool) -> None:
        if not self.is_over:
            self.is_over = True
            del self._connection.channels[self._number]
            self._connection.send(frames.Close(self._number, blameless))

    def end(self, cause: HeadraceError) -> None:
        if not self.is_over:
            self.close(blameless=True)
            self.listener.ended(self, cause)
