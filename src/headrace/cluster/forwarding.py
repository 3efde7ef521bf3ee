"""The part of a cluster's session that only passes requests on, to one shard or to all."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from heapq import merge
from itertools import chain, islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from headrace.broker.auth import Identity
from headrace.broker.futures import MaybeFuture
from headrace.broker.grants import Grants, Right
from headrace.cluster.channels import ChannelListener, InDoubt, ShardMoved
from headrace.cluster.operation import peer_method_named
from headrace.cluster.request_order import RequestSequencer
from headrace.cluster.shard_client import ShardClient, gather_all
from headrace.cluster.shard_service import ShardService
from headrace.core.rules.claiming import ClaimId
from headrace.core.views import queue_views
from headrace.core.views.overview import Order, Overview
from headrace.wire import views
from headrace.wire.cluster import Cluster, shard_of_token

if TYPE_CHECKING:
    from headrace.cluster.member import Member

P = ParamSpec("P")
T = TypeVar("T")
K = TypeVar("K", str, int, ClaimId)


@overload
def _forwarded(
    method: Callable[Concatenate[ShardService, K, P], Awaitable[T]],
) -> Callable[Concatenate["Forwarding", K, P], asyncio.Future[T]]: ...
@overload
def _forwarded(
    method: Callable[Concatenate[ShardService, K, P], MaybeFuture[T]],
) -> Callable[Concatenate["Forwarding", K, P], asyncio.Future[T]]: ...
def _forwarded(method: Callable[..., Any]) -> Callable[..., asyncio.Future[Any]]:
    """To the shard of its first argument: a queue, a claim or a token."""

    def forward(self: "Forwarding", subject: K, /, *args: Any, **kw: Any) -> asyncio.Future[Any]:
        shard = self._shard_of(subject)
        return self._turns.take(
            lambda: self._shard_client.call(shard, method, subject, *args, **kw)
        )

    return forward


class Forwarding(Identity):
    def __init__(self, member: "Member", grants: Grants | None, listener: ChannelListener) -> None:
        super().__init__(member, grants)
        self.scheduler = member.scheduler
        self._member = member
        self._turns = RequestSequencer(member.backlog)
        self._shard_client = ShardClient(
            member.router, lambda: (self.grants(), self.connection.label), listener
        )
        self._looks_locally = False
        self.after_sync = self._turns.after_sync
        self.synced = self._turns.synced

    take = _forwarded(ShardService.take)
    set_shared = _forwarded(ShardService.set_shared)
    offered_ids = _forwarded(ShardService.offered_ids)
    lock = _forwarded(ShardService.lock)
    unlock = _forwarded(ShardService.unlock)
    ack_id = _forwarded(ShardService.ack_id)

    stats = _forwarded(ShardService.stats)
    status = _forwarded(ShardService.status)
    settings = _forwarded(ShardService.settings)
    consumers = _forwarded(ShardService.consumers)
    browse = _forwarded(ShardService.browse)
    peek = _forwarded(ShardService.peek)
    dead_letter_groups = _forwarded(ShardService.dead_letter_groups)

    configure = _forwarded(ShardService.configure)
    set_paused = _forwarded(ShardService.set_paused)
    bind = _forwarded(ShardService.bind)
    unbind = _forwarded(ShardService.unbind)
    purge = _forwarded(ShardService.purge)
    discard = _forwarded(ShardService.discard)
    disconnect = _forwarded(ShardService.disconnect)
    delete = _forwarded(ShardService.delete)
    redrive = _forwarded(ShardService.redrive)
    repair = _forwarded(ShardService.repair)

    read_claim = _forwarded(ShardService.read_claim)
    reject_claimed = _forwarded(ShardService.reject_claimed)
    release_reader = _forwarded(ShardService.release_reader)
    open_look = _forwarded(ShardService.open_look)
    read_look = _forwarded(ShardService.read_look)
    close_look = _forwarded(ShardService.close_look)

    # Of the whole cluster

    def cluster(self) -> Cluster:
        self.grants()
        shard_manager = self._member.shard_manager
        return shard_manager.view.report(shard_manager.view_age_seconds)

    def directions(self) -> dict[str, Any]:
        return self._member.directions()

    def look_locally(self) -> None:
        self._looks_locally = True

    def queues(self, after: str, limit: int) -> asyncio.Future[list[views.Stats]]:
        def join(pages: list[list[views.Stats]]) -> list[views.Stats]:
            in_order = merge(*pages, key=attrgetter("name"))
            return list(islice(in_order, min(limit, queue_views.MAX_QUEUES)))

        return self._of_all(join, ShardService.queues, after, limit)

    def queue_names(self) -> asyncio.Future[list[str]]:
        return self._of_all(lambda names: sorted(chain(*names)), ShardService.queue_names)

    def readers(self, queue: str | None) -> asyncio.Future[list[views.Reader]]:
        if queue is not None:
            shard = self._shard_of(queue)
            return self._turns.take(
                lambda: self._shard_client.call(shard, ShardService.readers, queue)
            )
        by_name = attrgetter("queue", "name")
        return self._of_all(
            lambda rows: list(merge(*rows, key=by_name)), ShardService.readers, None
        )

    def vitals(self) -> asyncio.Future[views.Vitals]:
        def join(parts: list[views.Vitals]) -> views.Vitals:
            whole = views.add_up(views.Vitals, parts)
            if fill := max((part.messages / part.max_messages for part in parts), default=0):
                whole.max_messages = round(whole.messages / fill)  # One full shard is a limit.
            whole.connections = len(self._member.sessions)
            whole.max_connections = self.limits.max_connections
            whole.room_bytes = self._member.room_bytes()
            return whole

        return self._of_all(join, ShardService.vitals)

    async def survey(
        self, order: Order, skip: int, limit: int, match: str = "", folded: bool = False
    ) -> Overview:
        def join(surveys: list[Overview]) -> Overview:
            return Overview.join(surveys, skip, limit)

        return await self._of_all(join, ShardService.survey, order, 0, skip + limit, match, folded)

    async def compact(self) -> views.Compaction:
        """A shard at a time, since the database has to hold each one's copies."""
        self.grants().require_everywhere(Right.ADMIN)
        await self.synced()
        sizes = [
            await self._shard_client.call(each, ShardService.compact)
            for each in self._shard_client.shards
        ]
        return views.add_up(views.Compaction, sizes)

    def _of_all(
        self, join: Callable[[list[Any]], T], method: Callable[..., Any], *args: Any
    ) -> asyncio.Future[T]:
        async def ask() -> T:
            if self._looks_locally:
                return join(await self._ask_locally(method, args))
            shard_client = self._shard_client
            return join(
                await gather_all(
                    shard_client.call(each, method, *args) for each in shard_client.shards
                )
            )

        self.grants()
        return self._turns.take(ask)

    async def _ask_locally(self, method: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
        operation, answers = peer_method_named(method.__name__), []
        for shard in self._shard_client.shards:
            if self._member.shard_manager.serving(shard):
                with suppress(ShardMoved, InDoubt):
                    answers.append(await self._shard_client.line_to(shard).call(operation, args))
        return answers

    def _shard_of(self, subject: str | int | ClaimId) -> int:
        if isinstance(subject, int):
            return shard_of_token(subject, len(self._shard_client.shards))
        return self._shard_client.shard_of(subject if isinstance(subject, str) else subject.queue)
