"""The part of a session that Spark uses: claims, stages, looks and repairs."""

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from headrace.broker.caller import Caller
from headrace.broker.futures import MaybeFuture
from headrace.broker.grants import Right
from headrace.core.index import ranges
from headrace.core.name_checks import with_dead_letters
from headrace.core.rules import claiming, dead_letters, frozen_views, staging
from headrace.core.rules.claiming import ClaimId, ClaimRequest
from headrace.core.rules.idempotency import RequestId
from headrace.core.state import State
from headrace.core.views import queue_views
from headrace.wire import views
from headrace.wire.batch import Batch
from headrace.wire.options import PublishOptions


class BulkOperations(Caller):
    # Claims

    async def claim(self, request: ClaimRequest, wait_ms: int) -> dict[str, int] | None:
        self.grants().require(Right.CONSUME, request.done.queue)
        if self._broker.draining:
            request = replace(request, max_messages=0)
        reader = self._apply(claiming.advance, self.connection, request)
        if reader is None and wait_ms:
            await self._broker.dispatcher.wait_for_messages(request.done.queue, wait_ms)
            return await self.claim(request, 0)
        result = None
        if reader and reader.claim:
            count = ranges.total(reader.claim.positions)
            result = {"epoch": reader.epoch, "number": reader.number, "count": count}
            result["claimed_at_ms"] = reader.claimed_at_ms
        await self.synced()
        return result

    def read_claim(self, id: ClaimId, skip: int, count: int) -> Awaitable[Batch]:
        self.grants().require(Right.CONSUME, id.queue)
        return self._load(id.queue, self._apply(claiming.read, id, skip, count))

    def reject_claimed(self, id: ClaimId, reasons: Mapping[str, str], replace: bool) -> None:
        self.grants().require(Right.CONSUME, id.queue)
        self._apply(claiming.note_rejects, id, reasons, replace)

    def readers(self, queue: str | None) -> list[views.Reader]:
        grants = self.grants()
        if queue is not None:
            grants.require(Right.LOOK, queue)
        found = self._apply(queue_views.readers, queue)
        return [each for each in found if grants.allow(Right.LOOK, each.queue)]

    def release_reader(
        self, queue: str, reader: str, requeue: bool, request: RequestId | None = None
    ) -> int:
        def rule(state: State) -> int:
            return claiming.release_reader(state, queue, reader, requeue)

        self.grants().require(Right.ADMIN, queue)
        return self._once(request, int, rule)

    # Stages

    def stage(
        self,
        token: str,
        queue: str,
        bodies: Sequence[bytes],
        options: Sequence[PublishOptions],
        request: RequestId | None = None,
    ) -> MaybeFuture[None]:
        self.grants().require(Right.PUBLISH, queue)
        self._require_stages([token])
        steps = staging.stage(self._state, token, queue, bodies, options)
        return self._run_once(request, type(None), self._if_accepting(steps))

    def commit_stages(
        self, tokens: list[str], writer: str, number: int, request: RequestId | None = None
    ) -> MaybeFuture[int | None]:
        self._require_stages(tokens)
        steps = staging.commit(self._state, tokens, writer, number)
        return self._run_once(request, cast(type[int | None], int | None), steps)

    def abort_stages(self, prefix: str) -> int:
        self._require_stages(staging.tokens_like(self._engine.state, prefix))
        return self._apply(staging.abort, prefix)

    def _require_stages(self, tokens: list[str]) -> None:
        grants = self.grants()
        grants.require_somewhere(Right.PUBLISH)
        grants.require(Right.PUBLISH, *staging.destinations(self._engine.state, tokens))

    # Looks

    def open_look(self, queue: str) -> dict[str, int]:
        self.grants().require(Right.CONSUME, queue)
        return self._apply(frozen_views.open_view, queue)

    def read_look(self, token: int, skip: int, count: int) -> Awaitable[Batch]:
        self._require_look(token)
        return self._load(*self._apply(frozen_views.read, token, skip, count))

    def close_look(self, token: int) -> None:
        self._require_look(token)
        self._apply(frozen_views.close, token)

    def _require_look(self, token: int) -> None:
        grants = self.grants()
        grants.require_somewhere(Right.CONSUME)
        if view := self._engine.state.frozen_views.get(token):
            grants.require(Right.CONSUME, view.queue_name)

    # Repairs

    def repair(
        self,
        queue: str,
        ids: list[str],
        bodies: list[bytes],
        options: list[PublishOptions],
        request: RequestId | None = None,
    ) -> int:
        def rule(state: State) -> int:
            self._broker.check_accepting()
            return dead_letters.repair(state, queue, ids, bodies, options)

        self.grants().require(Right.ADMIN, *with_dead_letters(queue))
        return self._once(request, int, rule)
