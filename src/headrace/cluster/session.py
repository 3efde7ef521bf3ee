"""A session on a cluster. It has the methods of `Session`, but the plain ones return futures."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace.broker.futures import MaybeFuture, detach, outcome, try_set_exception
from headrace.broker.grants import Grants, Right
from headrace.broker.one_time_tokens import new_token
from headrace.broker.publish_batcher import Refused
from headrace.cluster import cross_shard_publish, staged_commit
from headrace.cluster.channels import InDoubt, ShardChannel, ShardMoved
from headrace.cluster.forwarding import Forwarding
from headrace.cluster.operation import peer_method_named
from headrace.cluster.shard_client import gather_all, grouped
from headrace.cluster.shard_service import ShardService
from headrace.cluster.subscriptions import Subscription, Subscriptions
from headrace.core.name_checks import check_name
from headrace.core.rules import publishing, staging
from headrace.core.rules.claiming import ClaimRequest
from headrace.core.rules.idempotency import RequestId
from headrace.core.steps import finish
from headrace.errors import HeadraceError, ShuttingDown
from headrace.wire.batch import Batch
from headrace.wire.ids import IdRun, Receipt, format_ids
from headrace.wire.options import PublishOptions

if TYPE_CHECKING:
    from headrace.cluster.member import Member

_Stale = asyncio.Future[list[Receipt]]


class ClusterSession(Forwarding):
    def __init__(self, member: "Member", grants: Grants | None) -> None:
        self._subscriptions = Subscriptions(self.interrupt)
        self._polls: dict[asyncio.Future[Any], str] = {}
        super().__init__(member, grants, self._subscriptions)
        self.sent = self._subscriptions.sent

    @property
    def congested(self) -> bool:
        return not self._member.backlog.has_room.is_set()

    @property
    def subscription_count(self) -> int:
        return len(self._subscriptions.by_queue)

    def meter(self) -> Callable[[], int]:
        return lambda: 0  # The shards do the work, in turns of their own.

    def close(self) -> None:
        self._member.sessions.discard(self)
        self._subscriptions.by_queue.clear()
        for poll in self._polls:
            poll.cancel()
        self._hang_up(blameless=self._member.closing)

    def reset(self) -> asyncio.Future[None]:
        for queue in list(self._subscriptions.by_queue):
            self.unsubscribe(queue)
        self._digest = None
        return self.release_all()

    def interrupt(self, cause: HeadraceError) -> None:
        subscriptions = list(self._subscriptions.by_queue.values())
        self._subscriptions.by_queue.clear()
        if subscriptions:
            self._hang_up(blameless=True)
        for each in subscriptions:
            each.interrupted(cause)
        for poll in self._polls:
            try_set_exception(poll, cause)

    async def wind_down(self) -> None:
        """Take no more deliveries, and wait until those made are settled."""
        await self._turns.follow(lambda: self._on_open_lines("wind_down"))

    def issue_token(self) -> asyncio.Future[bytes]:
        async def issue() -> bytes:
            await self._member.shard_client.call(
                self._shard_manager_of(token), ShardService.keep_token, *issued
            )
            return token

        issued = (token := new_token()), self._own_digest()
        return self._turns.take(issue)

    def sign_in_by_token(self, token: bytes) -> asyncio.Future[None]:
        async def redeem() -> None:
            shard_client, shard = self._member.shard_client, self._shard_manager_of(token)
            self._sign_in_as_redeemed(
                await shard_client.call(shard, ShardService.redeem_token, token)
            )

        return self._turns.take(redeem)

    def _shard_manager_of(self, token: bytes) -> int:
        return self._shard_of(token[:64].hex())

    def _awaited_queues(self) -> list[str]:
        return [*self._subscriptions.by_queue, *self._polls.values()]

    def _hang_up(self, blameless: bool) -> None:
        async def hang_up() -> None:
            self._shard_client.hang_up(blameless)

        if self._turns.is_idle:
            self._shard_client.hang_up(blameless)
        else:  # The last acks come first.
            self._turns.take(hang_up)

    async def _on_open_lines(self, name: str) -> None:
        async def call(line: ShardChannel) -> None:
            with suppress(ShardMoved, InDoubt):  # What it held has gone back with its end.
                await line.call(peer_method_named(name), ())

        await gather_all(map(call, self._shard_client.lines.values()))

    # Publishing

    def publish(
        self,
        queue: str,
        bodies: Sequence[bytes],
        options: Sequence[PublishOptions] = (),
        request: RequestId | None = None,
    ) -> asyncio.Future[list[IdRun]]:
        self.grants().require(Right.PUBLISH, queue)
        work = partial(
            cross_shard_publish.publish,
            self._shard_client,
            self.limits,
            queue,
            bodies,
            options,
            request,
        )
        return self._turns.take(work, bodies)

    def publish_each(self, queue: str, bodies: list[bytes], refused: Refused) -> None:
        try:
            self._turns.include(self._hand_in(queue, bodies, None, refused))
        except HeadraceError as error:
            for index in range(len(bodies)):
                refused(index, error)

    async def publish_one(
        self, queue: str, body: bytes, options: PublishOptions | None = None
    ) -> str:
        if options and options.dedup_id:
            return format_ids(await self.publish(queue, [body], [options]))[0]
        refusals: dict[int, HeadraceError] = {}
        id = await detach(self._hand_in(queue, [body], options, refusals.__setitem__))
        if refusals:
            raise refusals[0]
        return id

    def publish_topic(
        self,
        routing_key: str,
        body: bytes,
        options: PublishOptions,
        request: RequestId | None = None,
    ) -> asyncio.Future[dict[str, IdRun]]:
        check_name(routing_key, "a routing key")
        self.grants().require_somewhere(Right.PUBLISH)
        draft = finish(publishing.validate(self.limits, [body], [options]))
        work = partial(
            cross_shard_publish.publish_topic, self._shard_client, routing_key, draft, request
        )
        return self._turns.take(work, [body])

    def stage(
        self,
        token: str,
        queue: str,
        bodies: Sequence[bytes],
        options: Sequence[PublishOptions],
        request: RequestId | None = None,
    ) -> asyncio.Future[None]:
        async def work() -> None:
            measuring = staging.validate(self.limits, token, queue, bodies, options)
            draft = await self.scheduler.complete(measuring)
            await staged_commit.stage(self._shard_client, token, queue, draft, request)

        self.grants().require(Right.PUBLISH, queue)
        return self._turns.take(work, bodies)

    def commit_stages(
        self, tokens: list[str], writer: str, number: int, request: RequestId | None = None
    ) -> asyncio.Future[int | None]:
        return self._turns.take(
            lambda: staged_commit.commit(self._shard_client, tokens, writer, number, request)
        )

    def abort_stages(self, prefix: str) -> asyncio.Future[int]:
        return self._turns.take(lambda: staged_commit.abort(self._shard_client, prefix))

    def _hand_in(
        self, queue: str, bodies: list[bytes], options: PublishOptions | None, refused: Refused
    ) -> asyncio.Future[str]:
        self.grants().require(Right.PUBLISH, queue)
        stored = self._member.publish_batcher.add(queue, bodies, options, refused)
        self._member.backlog.count(bodies, stored)
        return stored

    # Consuming

    def receive(
        self, queue: str, max_messages: int, wait_ms: int, lease_ms: int | None
    ) -> asyncio.Future[Batch | None]:
        self.grants().require(Right.CONSUME, queue)
        task = self._wait(queue, wait_ms, "receive", lambda ms: (queue, max_messages, ms, lease_ms))
        self._polls[answer := detach(task)] = queue
        answer.add_done_callback(self._polls.pop)
        answer.add_done_callback(lambda _: task.cancel())
        self.has_waited |= wait_ms > 0
        return answer

    async def claim(self, request: ClaimRequest, wait_ms: int) -> dict[str, int] | None:
        task: asyncio.Task[dict[str, int] | None]
        task = self._wait(request.done.queue, wait_ms, "claim", lambda ms: (request, ms))
        return await task

    def _wait(
        self, queue: str, wait_ms: int, name: str, arguments: Callable[[int], Sequence[Any]]
    ) -> asyncio.Task[Any]:
        """If the queue moves, it waits there for only the time that is left."""
        ends_at = time.monotonic() + wait_ms / 1000

        def attempt(line: ShardChannel) -> Awaitable[Any]:
            left_ms = min(wait_ms, max(0, math.ceil(1000 * (ends_at - time.monotonic()))))
            return line.call(peer_method_named(name), arguments(left_ms))

        return self._turns.follow(
            lambda: self._shard_client.call_with_retry(self._shard_of(queue), attempt)
        )

    def subscribe(
        self,
        queue: str,
        prefetch: int,
        lease_ms: int | None,
        push: Callable[[Batch, int], None],
        interrupted: Callable[[HeadraceError], None] = lambda cause: None,
        loss_spends_attempt: bool = True,
    ) -> asyncio.Future[None]:
        subscriptions = self._subscriptions
        self._check_can_subscribe(queue, subscriptions.by_queue)
        if self._member.draining:
            raise ShuttingDown
        subscriptions.by_queue[queue] = subscription = Subscription(push, interrupted)
        self.has_waited = True

        async def attempt(line: ShardChannel) -> None:
            terms = queue, prefetch, lease_ms, loss_spends_attempt
            await line.call(peer_method_named("follow"), terms)
            if line.is_over:
                raise InDoubt
            subscription.line = line

        async def follow() -> None:
            try:
                await self._shard_client.call_with_retry(self._shard_of(queue), attempt)
            except BaseException:
                subscriptions.by_queue.pop(queue, None)
                raise

        def let_through() -> None:
            self.after_sync(lambda: subscriptions.let_through(queue))

        answer = self._turns.take(follow)
        # A step later, so that whoever waits for this has put its reply in line first.
        answer.add_done_callback(lambda _: answer.get_loop().call_soon(let_through))
        return answer

    def unsubscribe(self, queue: str) -> asyncio.Future[None]:
        async def leave() -> None:
            subscriptions = self._subscriptions
            if (subscription := subscriptions.by_queue.get(queue)) and subscription.line:
                with suppress(ShardMoved, InDoubt):
                    await subscription.line.call(peer_method_named("unsubscribe"), [queue])
                subscriptions.let_through(queue)
                subscriptions.by_queue.pop(queue, None)

        return self._turns.take(leave)

    # Settling

    def ack(self, receipts: list[Receipt], request: RequestId | None = None) -> _Stale:
        return self._settle(ShardService.ack, receipts, request)

    def nack(
        self,
        receipts: list[Receipt],
        error: str,
        delay_ms: int | None,
        to_back: bool,
        request: RequestId | None = None,
    ) -> _Stale:
        return self._settle(ShardService.nack, receipts, error, delay_ms, to_back, request)

    def release(
        self,
        receipts: list[Receipt],
        delay_ms: int | None,
        to_back: bool,
        request: RequestId | None = None,
    ) -> _Stale:
        return self._settle(ShardService.release, receipts, delay_ms, to_back, request)

    def reject(
        self, receipts: list[Receipt], reason: str, request: RequestId | None = None
    ) -> _Stale:
        return self._settle(ShardService.reject, receipts, reason, request)

    def extend(self, receipts: list[Receipt], length_ms: int) -> _Stale:
        return self._settle(ShardService.extend, receipts, length_ms)

    def still_held(self, receipts: list[Receipt]) -> asyncio.Future[list[Receipt]]:
        return self._settle(ShardService.still_held, receipts)

    def release_all(self) -> asyncio.Future[None]:
        return self._turns.take(lambda: self._on_open_lines("release_all"))

    def _settle(
        self, method: Callable[..., MaybeFuture[list[Receipt]]], receipts: list[Receipt], *args: Any
    ) -> asyncio.Future[list[Receipt]]:
        """A receipt names its shard."""
        self.grants().require_somewhere(Right.CONSUME)

        async def settle() -> list[Receipt]:
            grouping = grouped(receipts, lambda receipt: self._shard_of(receipt.lease))
            groups = await outcome(self.scheduler.run(grouping))
            calls = (
                self._shard_client.call(shard, method, own, *args) for shard, own in groups.items()
            )
            return sorted(receipt for found in await gather_all(calls) for receipt in found)

        return self._turns.take(settle)
