"""The part of a cluster's session that only passes requests on, to one shard or to all."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from heapq import merge
from itertools import chain, islice
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from headrace.broker.access import Grants, Right
from headrace.broker.soon import Soon
from headrace.broker.visitor import Visitor
from headrace.cluster.envoy import Envoy, together
from headrace.cluster.line import InDoubt, Listener, Moved
from headrace.cluster.operation import operation_named
from headrace.cluster.shard_session import ShardSession
from headrace.cluster.turns import Turns
from headrace.core import views
from headrace.core.census import Order, Survey
from headrace.core.claiming import ClaimId
from headrace.wire.cluster import Cluster
from headrace.wire.shards import shard_of_token

if TYPE_CHECKING:
    from headrace.cluster.member import Member

P = ParamSpec("P")
T = TypeVar("T")
K = TypeVar("K", str, int, ClaimId)

Row = dict[str, Any]


@overload
def _forwarded(
    method: Callable[Concatenate[ShardSession, K, P], Awaitable[T]],
) -> Callable[Concatenate["Forwarding", K, P], asyncio.Future[T]]: ...
@overload
def _forwarded(
    method: Callable[Concatenate[ShardSession, K, P], Soon[T]],
) -> Callable[Concatenate["Forwarding", K, P], asyncio.Future[T]]: ...
def _forwarded(method: Callable[..., Any]) -> Callable[..., asyncio.Future[Any]]:
    """To the shard of its first argument: a queue, a claim or a token."""

    def forward(self: "Forwarding", subject: K, /, *args: Any, **kw: Any) -> asyncio.Future[Any]:
        shard = self._shard_of(subject)
        return self._turns.take(lambda: self._envoy.call(shard, method, subject, *args, **kw))

    return forward


class Forwarding(Visitor):
    def __init__(self, member: "Member", grants: Grants | None, listener: Listener) -> None:
        super().__init__(member, grants)
        self.scheduler = member.scheduler
        self._member = member
        self._turns = Turns(member.backlog)
        self._envoy = Envoy(
            member.switchboard, lambda: (self.grants(), self.holder.label), listener
        )
        self._looks_locally = False
        self.after_sync = self._turns.after_sync
        self.synced = self._turns.synced

    take = _forwarded(ShardSession.take)
    set_shared = _forwarded(ShardSession.set_shared)
    offered_ids = _forwarded(ShardSession.offered_ids)
    lock = _forwarded(ShardSession.lock)
    unlock = _forwarded(ShardSession.unlock)
    ack_id = _forwarded(ShardSession.ack_id)

    stats = _forwarded(ShardSession.stats)
    status = _forwarded(ShardSession.status)
    settings = _forwarded(ShardSession.settings)
    consumers = _forwarded(ShardSession.consumers)
    browse = _forwarded(ShardSession.browse)
    peek = _forwarded(ShardSession.peek)
    dead_letter_groups = _forwarded(ShardSession.dead_letter_groups)

    configure = _forwarded(ShardSession.configure)
    set_paused = _forwarded(ShardSession.set_paused)
    bind = _forwarded(ShardSession.bind)
    unbind = _forwarded(ShardSession.unbind)
    purge = _forwarded(ShardSession.purge)
    discard = _forwarded(ShardSession.discard)
    disconnect = _forwarded(ShardSession.disconnect)
    delete = _forwarded(ShardSession.delete)
    redrive = _forwarded(ShardSession.redrive)
    repair = _forwarded(ShardSession.repair)

    read_claim = _forwarded(ShardSession.read_claim)
    reject_claimed = _forwarded(ShardSession.reject_claimed)
    release_reader = _forwarded(ShardSession.release_reader)
    open_look = _forwarded(ShardSession.open_look)
    read_look = _forwarded(ShardSession.read_look)
    close_look = _forwarded(ShardSession.close_look)

    # Of the whole cluster

    def cluster(self) -> Cluster:
        self.grants()
        keeper = self._member.keeper
        return keeper.view.report(keeper.view_age_seconds)

    def directions(self) -> dict[str, Any]:
        return self._member.directions()

    def look_locally(self) -> None:
        self._looks_locally = True

    def queues(self, after: str, limit: int) -> asyncio.Future[list[Row]]:
        def join(pages: list[list[Row]]) -> list[Row]:
            in_order = merge(*pages, key=itemgetter("name"))
            return list(islice(in_order, min(limit, views.MAX_QUEUES)))

        return self._of_all(join, ShardSession.queues, after, limit)

    def queue_names(self) -> asyncio.Future[list[str]]:
        return self._of_all(lambda names: sorted(chain(*names)), ShardSession.queue_names)

    def readers(self, queue: str | None) -> asyncio.Future[list[Row]]:
        if queue is not None:
            shard = self._shard_of(queue)
            return self._turns.take(lambda: self._envoy.call(shard, ShardSession.readers, queue))
        by_name = itemgetter("queue", "name")
        return self._of_all(
            lambda rows: list(merge(*rows, key=by_name)), ShardSession.readers, None
        )

    def vitals(self) -> asyncio.Future[dict[str, int]]:
        def join(parts: list[dict[str, int]]) -> dict[str, int]:
            summed = ("messages", "max_messages", "live_bytes", "dead_bytes", "snapshot_bytes")
            sums = _summed(parts, summed)
            if fill := max((part["messages"] / part["max_messages"] for part in parts), default=0):
                sums["max_messages"] = round(sums["messages"] / fill)  # One full shard is a limit.
            return sums | {
                "connections": len(self._member.sessions),
                "max_connections": self.limits.max_connections,
                "room_bytes": self._member.room_bytes(),
            }

        return self._of_all(join, ShardSession.vitals)

    async def survey(
        self, order: Order, skip: int, limit: int, match: str = "", folded: bool = False
    ) -> Survey:
        def join(surveys: list[Survey]) -> Survey:
            return Survey.join(surveys, skip, limit)

        return await self._of_all(join, ShardSession.survey, order, 0, skip + limit, match, folded)

    async def compact(self) -> dict[str, int]:
        """A shard at a time, since the database has to hold each one's copies."""
        self.grants().require_everywhere(Right.ADMIN)
        await self.synced()
        sizes = [await self._envoy.call(each, ShardSession.compact) for each in self._envoy.shards]
        return _summed(sizes, ("before_bytes", "after_bytes"))

    def _of_all(
        self, join: Callable[[list[Any]], T], method: Callable[..., Any], *args: Any
    ) -> asyncio.Future[T]:
        async def ask() -> T:
            if self._looks_locally:
                return join(await self._ask_locally(method, args))
            envoy = self._envoy
            return join(await together(envoy.call(each, method, *args) for each in envoy.shards))

        self.grants()
        return self._turns.take(ask)

    async def _ask_locally(self, method: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
        operation, answers = operation_named(method.__name__), []
        for shard in self._envoy.shards:
            if self._member.keeper.serving(shard):
                with suppress(Moved, InDoubt):
                    answers.append(await self._envoy.line_to(shard).call(operation, args))
        return answers

    def _shard_of(self, subject: str | int | ClaimId) -> int:
        if isinstance(subject, int):
            return shard_of_token(subject, len(self._envoy.shards))
        return self._envoy.shard_of(subject if isinstance(subject, str) else subject.queue)


def _summed(parts: Sequence[Mapping[str, int]], names: Sequence[str]) -> dict[str, int]:
    return {name: sum(part[name] for part in parts) for name in names}
