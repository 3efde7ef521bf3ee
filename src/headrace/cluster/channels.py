"""Channels. Each is one caller's session on one shard, which is here or on another broker.

A channel lasts until its caller closes it or its shard moves. A forwarded call passes through two:
a `RemoteChannel` on the broker that was asked, and a `LocalChannel` on the owner.
"""

import asyncio
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any, Protocol, TypeVar

from headrace.broker.durable import Durable, to_future
from headrace.broker.futures import start, try_set_exception, try_set_result
from headrace.broker.grants import Grants
from headrace.broker.loop_scheduler import UNKNOWN_MS
from headrace.cluster import peer_frames
from headrace.cluster.peer_api import Call
from headrace.cluster.shard import Shard
from headrace.cluster.shard_service import ShardService
from headrace.errors import HeadraceError, InvalidArgument
from headrace.journal.store import StoreError
from headrace.wire.batch import Batch

T = TypeVar("T")


class ShardMoved(HeadraceError):
    """The call did not reach the shard. No client is told this."""

    code = "moved"


class InDoubt(HeadraceError):
    """The channel ended before the call was answered. No client is told this."""

    code = "in_doubt"


class OwnerTooOld(InvalidArgument):
    """The call was not sent, since the shard's owner has too low a feature level for it."""


class ShardChannel(Protocol):
    """What a caller sees, wherever the shard is."""

    is_over: bool

    def act_for(self, grants: Grants, label: str) -> None: ...

    def call(self, call: Call[T]) -> asyncio.Future[T]:
        """Its result or its error is durable. It can be cancelled."""

    def sent(self, cost_bytes: int) -> None: ...

    def close(self, blameless: bool) -> None:
        """If it is `blameless`, what its subscriptions hold goes back with no attempt spent."""


class ChannelListener(Protocol):
    """The caller that is told what a shard does unasked."""

    def pushed(self, channel: ShardChannel, batch: Batch, cost_bytes: int) -> None: ...

    def ended(self, channel: ShardChannel, cause: HeadraceError) -> None:
        """The channel has ended, and the caller did not close it."""


class LocalChannel:
    """A channel to a shard that this broker serves."""

    def __init__(self, shard: Shard, listener: ChannelListener) -> None:
        self.is_over = False
        push = partial(listener.pushed, self)
        self.session = ShardService(shard, push, self.end)
        self._shard = shard
        self._listener = listener
        self._unanswered: set[asyncio.Future[Any]] = set()
        self._used_ms = UNKNOWN_MS  # By its last call.
        shard.channels.add(self)

    def act_for(self, grants: Grants, label: str) -> None:
        self.session.act_for(grants, label)

    def call(self, call: Call[T]) -> asyncio.Future[T]:
        answer = asyncio.get_running_loop().create_future()
        if self.is_over or not self._shard.is_serving:
            answer.set_exception(ShardMoved())
            return answer
        self._unanswered.add(answer)
        answer.add_done_callback(self._unanswered.discard)
        if self.session.scheduler.has_time():
            self._begin(answer, call)
        else:
            start(self._begin_later(answer, call))
        return answer

    def sent(self, cost_bytes: int) -> None:
        self.session.sent(cost_bytes)

    def close(self, blameless: bool) -> None:
        if self.is_over:
            return
        self.is_over = True
        self._shard.channels.remove(self)
        for answer in self._unanswered:
            try_set_exception(answer, InDoubt())
        if blameless and self.session.connection.leases and not self._shard.broker.closing:
            self.session.release_all().ignore()
        self.session.close()

    async def wind_down(self) -> None:
        await self.session.wind_down()

    def end(self, cause: HeadraceError) -> None:
        if not self.is_over:
            self.close(blameless=True)
            self._listener.ended(self, cause)

    async def _begin_later(self, answer: asyncio.Future[Any], call: Call[Any]) -> None:
        await self.session.scheduler.wait(self._used_ms)
        if not self._shard.is_serving:
            try_set_exception(answer, ShardMoved())
        elif not answer.done():
            self._begin(answer, call)

    def _begin(self, answer: asyncio.Future[Any], call: Call[Any]) -> None:
        began_ms = self.session.scheduler.now_ms()
        try:
            result = call.run(self.session)
        except Exception as error:
            self._refuse(answer, error)
            return
        finally:
            self._used_ms = self.session.scheduler.now_ms() - began_ms
        if isinstance(result, Durable) and result.is_applied:
            result.copy_to(answer)
        elif inspect.isawaitable(result):
            work = to_future(result)
            work.add_done_callback(partial(self._finish, answer))
            answer.add_done_callback(lambda _: work.cancel())
        else:
            self.session.after_sync(partial(try_set_result, answer, result))

    def _finish(self, answer: asyncio.Future[Any], work: asyncio.Future[Any]) -> None:
        if work.cancelled() or isinstance(error := work.exception(), StoreError):
            try_set_exception(answer, InDoubt())
        elif error:
            self._refuse(answer, error)
        else:
            try_set_result(answer, work.result())

    def _refuse(self, answer: asyncio.Future[Any], error: BaseException) -> None:
        """A refusal, too, may rest on what is not yet durable."""
        self.session.after_sync(partial(try_set_exception, answer, error))


class PeerCaller(Protocol):
    """What a `RemoteChannel` needs of the connection that carries it."""

    channels: dict[int, "RemoteChannel"]
    numbers: Iterator[int]

    def send(self, frame: peer_frames.Frame) -> None: ...

    def call(self, channel: int, call: Call[T]) -> asyncio.Future[T]: ...


class RemoteChannel:
    """A channel to a shard on another broker."""

    def __init__(self, connection: PeerCaller, shard: int, listener: ChannelListener) -> None:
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
            packed = peer_frames.pack_grants(grants)
            self._connection.send(peer_frames.Open(self._number, self._shard, packed, label))

    def call(self, call: Call[T]) -> asyncio.Future[T]:
        if self.is_over:
            raise ShardMoved
        return self._connection.call(self._number, call)

    def sent(self, cost_bytes: int) -> None:
        self._connection.send(peer_frames.Sent(self._number, cost_bytes))

    def close(self, blameless: bool) -> None:
        if not self.is_over:
            self.is_over = True
            del self._connection.channels[self._number]
            self._connection.send(peer_frames.Close(self._number, blameless))

    def end(self, cause: HeadraceError) -> None:
        if not self.is_over:
            self.close(blameless=True)
            self.listener.ended(self, cause)
