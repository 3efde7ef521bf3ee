"""The connections between brokers. Each carries many channels, and ends if it falls silent.

A broker dials every other one. So a pair has two connections, and calls go one way on each.
"""

import asyncio
import secrets
import struct
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, TypeVar, cast

import msgspec

from headrace import errors
from headrace.broker.api import to_client_error
from headrace.broker.futures import try_set_exception, try_set_result
from headrace.cluster import peer_api, peer_frames, peer_tls
from headrace.cluster.channels import (
    InDoubt,
    LocalChannel,
    OwnerTooOld,
    RemoteChannel,
    ShardChannel,
    ShardMoved,
)
from headrace.cluster.membership import MemberInfo
from headrace.cluster.peer_api import Call
from headrace.cluster.peer_frames import Frame
from headrace.cluster.shard_manager import HEARTBEATS_PER_LEASE, ShardManager
from headrace.errors import HeadraceError, Unavailable
from headrace.wire.address import Address
from headrace.wire.batch import Batch

T = TypeVar("T")

_LENGTH = struct.Struct("<I")
_MAX_HELLO_BYTES = 256


class PeerConnection(asyncio.Protocol):
    """What both ends do: framing, the greeting, and heartbeats.

    It never stops reading. Members bound the calls in flight, and credit bounds the pushes.
    """

    def __init__(self, lease_seconds: float) -> None:
        self.is_greeted = False
        self.is_over = False
        self._loop = asyncio.get_running_loop()
        self._heartbeat_seconds = lease_seconds / HEARTBEATS_PER_LEASE
        self._silent_heartbeats = 0
        self._transport: asyncio.Transport | None = None
        self._unread = bytearray()
        self._unsent: list[bytes] = []

    def greeted(self, hello: peer_frames.Hello) -> bool:
        raise NotImplementedError

    def received(self, frame: Frame) -> None:
        raise NotImplementedError

    def lost(self) -> None:
        raise NotImplementedError

    def send(self, frame: Frame) -> None:
        if not self.is_over:
            if not self._unsent:
                self._loop.call_soon(self._flush)
            data = peer_frames.encode_frame(frame)
            self._unsent += _LENGTH.pack(len(data)), data

    def close(self) -> None:
        """What has been sent leaves first, unless the peer has stopped reading."""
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
            frame = peer_frames.decode_frame(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return self.close()
        if self.is_greeted:
            return self.received(frame)
        self.is_greeted = isinstance(frame, peer_frames.Hello) and self.greeted(frame)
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
                self.send(peer_frames.Ping())
            self._loop.call_later(self._heartbeat_seconds, self._heartbeat)


class InboundPeer(PeerConnection):
    """The owner's end, which runs another broker's calls on the shards that are here."""

    def __init__(self, shard_manager: ShardManager, all_inbound: set[PeerConnection]) -> None:
        super().__init__(shard_manager.lease_seconds)
        self._shard_manager = shard_manager
        self._all_inbound = all_inbound
        self._channels: dict[int, ShardChannel] = {}
        self._numbers: dict[ShardChannel, int] = {}
        self._latest_channel = 0
        self._calls: dict[int, asyncio.Future[Any]] = {}

    def greeted(self, hello: peer_frames.Hello) -> bool:
        token = self._shard_manager.info.token
        if not secrets.compare_digest(hello.token.encode(), token.encode()):
            return False
        version = hello.agreed_version()
        self.send(peer_frames.Hello(version or peer_frames.OLDEST_VERSION))
        self._all_inbound.add(self)
        return version is not None

    def received(self, frame: Frame) -> None:
        match frame:
            case peer_frames.Invoke():
                self._call(frame)
            case peer_frames.Open():
                self._open(frame)
            case peer_frames.Sent() if channel := self._channels.get(frame.channel):
                channel.sent(frame.cost_bytes)
            case peer_frames.Close() if channel := self._channels.get(frame.channel):
                self._forget(channel)
                channel.close(frame.blameless)
            case peer_frames.Cancel() if call := self._calls.get(frame.number):
                call.cancel()

    def lost(self) -> None:
        """The other broker has gone, which is not the fault of its clients' messages."""
        self._all_inbound.discard(self)
        for channel in self._numbers:
            channel.close(blameless=True)

    def pushed(self, channel: ShardChannel, batch: Batch, cost_bytes: int) -> None:
        self.send(peer_frames.Push(self._numbers[channel], batch.encode(), cost_bytes))

    def ended(self, channel: ShardChannel, cause: HeadraceError) -> None:
        self.send(peer_frames.Ended(self._forget(channel), cause.code, str(cause)))

    def _open(self, frame: peer_frames.Open) -> None:
        if frame.channel > self._latest_channel:  # Or it is open already, or has ended.
            self._latest_channel = frame.channel
            if shard := self._shard_manager.serving(frame.shard):
                self._channels[frame.channel] = opened = LocalChannel(shard, self)
                self._numbers[opened] = frame.channel
            else:
                # The caller may have heard first that it is ours.
                self._shard_manager.refresh_soon()
                reason = "the shard is not here"
                self.send(peer_frames.Ended(frame.channel, Unavailable.code, reason))
        if channel := self._channels.get(frame.channel):
            channel.act_for(peer_frames.unpack_grants(frame.grants), frame.label)

    def _call(self, frame: peer_frames.Invoke) -> None:
        try:
            if (channel := self._channels.get(frame.channel)) is None:
                raise ShardMoved
            answer = channel.call(peer_api.decode_call(frame.name, frame.fields))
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
            self.send(peer_frames.Result(number, peer_api.encode(answer.result())))
        except Exception as error:
            self._refuse(number, error)

    def _refuse(self, number: int, error: Exception) -> None:
        refusal = to_client_error(error)
        self.send(peer_frames.Refusal(number, refusal.code, str(refusal)))

    def _forget(self, channel: ShardChannel) -> int:
        del self._channels[number := self._numbers.pop(channel)]
        return number


class OutboundPeer(PeerConnection):
    """The caller's end, which dials another broker and carries channels to its shards."""

    def __init__(
        self, peer: MemberInfo, lease_seconds: float, changed: Callable[[bool], None]
    ) -> None:
        """`changed` is told True once it is greeted, and False once it is over."""
        super().__init__(lease_seconds)
        self.dialled_at = self._loop.time()
        self.channels: dict[int, RemoteChannel] = {}
        self.numbers: Iterator[int] = count(1)
        self.problem = "it does not answer"
        self._calls: dict[int, tuple[Call[Any], asyncio.Future[Any]]] = {}
        self._changed = changed
        self._address = peer.address
        self._version = peer_frames.OLDEST_VERSION
        self._dialling = asyncio.create_task(self._dial(peer, lease_seconds))

    def call(self, channel: int, call: Call[T]) -> asyncio.Future[T]:
        for feature in call.features():
            if feature.level > self._version:  # The owner would drop it, or fail on it.
                raise OwnerTooOld(str(feature.refusal(self._address, self._version)))
        number, answer = next(self.numbers), self._loop.create_future()
        self.send(peer_frames.Invoke(channel, number, call.wire_name, peer_api.encode(call)))
        self._calls[number] = call, answer
        answer.add_done_callback(partial(self._cancel_if_unanswered, number))
        return answer

    def greeted(self, hello: peer_frames.Hello) -> bool:
        if (version := hello.agreed_version()) is None:
            self.problem = f"it speaks protocol {hello.version}, which this broker does not"
            return False
        self._version = version
        self._changed(True)
        return True

    def received(self, frame: Frame) -> None:
        match frame:
            case peer_frames.Result() if pending := self._calls.pop(frame.number, None):
                call, answer = pending
                try_set_result(answer, call.decode_result(frame.value))
            case peer_frames.Refusal() if pending := self._calls.pop(frame.number, None):
                _, answer = pending
                try_set_exception(answer, errors.from_code(frame.code, frame.text))
            case peer_frames.Push() if channel := self.channels.get(frame.channel):
                channel.listener.pushed(channel, Batch.decode(frame.batch), frame.cost_bytes)
            case peer_frames.Ended() if channel := self.channels.get(frame.channel):
                channel.end(errors.from_code(frame.code, frame.text))

    def lost(self) -> None:
        self._dialling.cancel()
        self._changed(False)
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
            self.send(peer_frames.Hello.offer(peer.token))
        except OSError as error:
            self.problem = str(error) or self.problem
            self.close()

    def _cancel_if_unanswered(self, number: int, _: object) -> None:
        if self._calls.pop(number, None):
            self.send(peer_frames.Cancel(number))
