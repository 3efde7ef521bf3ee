"""What runs a member's calls on one shard. `peer_api` declares each call.

It offers all that a session does, and also the steps of work that spans shards. The first step of
such work checks the caller's rights, and the later ones do not.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import cast

from headrace.broker.broker import Broker
from headrace.broker.durable import Durable
from headrace.broker.futures import MaybeFuture
from headrace.broker.grants import UNRESTRICTED, Grants, Right
from headrace.broker.session import LocalSession
from headrace.core.rules import publishing, staging
from headrace.core.rules.idempotency import RequestId, outcome_of
from headrace.core.sharding import fan_out_publish, stage_registry
from headrace.core.sharding.fan_out_publish import AdmissionResult, PublishSize
from headrace.core.sharding.stage_registry import StageShards
from headrace.core.state import State
from headrace.core.steps import Steps
from headrace.errors import HeadraceError
from headrace.wire import feature_levels
from headrace.wire.batch import Batch
from headrace.wire.ids import IdRun
from headrace.wire.options import PublishOptions

_SETTLING_POLL_SECONDS = 0.02


class ShardService(LocalSession):
    """The owner's session for one channel. The channel holds each result back until the sync."""

    def __init__(
        self,
        broker: Broker,
        push: Callable[[Batch, int], None],
        interrupted: Callable[[HeadraceError], None],
        is_leaving: Callable[[], bool],
    ) -> None:
        super().__init__(broker, UNRESTRICTED)
        self._callbacks = push, interrupted
        self._is_leaving = is_leaving

    def act_for(self, grants: Grants, label: str) -> None:
        self.identity.fixed_grants, self.connection.label = grants, label

    # Subscriptions

    def start_pushing(
        self, queue: str, prefetch: int, lease_ms: int | None, loss_spends_attempt: bool
    ) -> Durable[None]:
        subscribed = self.subscribe(
            queue, prefetch, lease_ms, *self._callbacks, loss_spends_attempt
        )
        if self._is_leaving():  # It gets nothing here, and is told when to go elsewhere.
            self.unsubscribe(queue).ignore()
        return subscribed

    async def wind_down(self) -> None:
        """Deliver no more, and wait until what was delivered is settled."""
        self._unsubscribe_all()
        while self.connection.leases and self.connection.open:
            await asyncio.sleep(_SETTLING_POLL_SECONDS)

    # One-time tokens

    def keep_token(self, token: bytes, digest: bytes) -> None:
        self._broker.tokens.keep(token, digest)

    def redeem_token(self, token: bytes) -> bytes | None:
        return self._broker.tokens.redeem(token)

    # Fan-out. `step` is the request that will store. If it already has, no check refuses it.

    def precheck(
        self, names: list[str], size: PublishSize, step: RequestId
    ) -> MaybeFuture[dict[str, AdmissionResult]]:
        def check() -> Steps[dict[str, AdmissionResult]]:
            results = yield from fan_out_publish.precheck(self._state, names, size)
            if names and outcome_of(self._state, step) is None:
                yield from self._if_accepting(fan_out_publish.admit(self._state, results, size))
            return results

        return self._run(check())

    def precheck_topic(
        self, routing_key: str, size: PublishSize, step: RequestId
    ) -> MaybeFuture[dict[str, AdmissionResult]]:
        def route_and_check() -> Steps[MaybeFuture[dict[str, AdmissionResult]]]:
            routed = yield from self._state.topics.route(routing_key)
            yield from self._require_on_each(Right.PUBLISH, routed)
            return self.precheck(list(filter(self._state.queues.get, routed)), size, step)

        return self._interleave(route_and_check())

    def store_copies(
        self,
        names: list[str],
        bodies: Sequence[bytes],
        options: Sequence[PublishOptions],
        dedup_window_ms: int,
        request: RequestId,
    ) -> MaybeFuture[None]:
        def store() -> Steps[None]:
            yield from fan_out_publish.store(self._state, names, bodies, options, dedup_window_ms)

        self._broker.use_features(feature_levels.of_options(options))
        return self._run_once(request, type(None), store())

    def store_source(
        self,
        queue: str,
        bodies: Sequence[bytes],
        options: Sequence[PublishOptions],
        repeats: dict[int, IdRun],
        request: RequestId,
    ) -> MaybeFuture[list[IdRun]]:
        """Its outcome answers a retry of `publish`."""

        def store() -> Steps[list[IdRun]]:
            stored = yield from fan_out_publish.store(self._state, [queue], bodies, options)
            return fan_out_publish.with_repeats(stored[queue], repeats)

        self._broker.use_features(feature_levels.of_options(options))
        return self._run_once(request, list[IdRun], store())

    def store_bound(
        self, names: list[str], body: bytes, options: PublishOptions, request: RequestId
    ) -> MaybeFuture[dict[str, IdRun]]:
        def store() -> Steps[dict[str, IdRun]]:
            stored = yield from fan_out_publish.store(self._state, names, [body], [options])
            return {name: id for name, [id] in stored.items()}

        self._broker.use_features(feature_levels.of_options([options]))
        return self._run_once(request, dict[str, IdRun], store())

    # The parts of stages

    def precheck_stage(
        self, names: list[str], count: int, step: RequestId
    ) -> MaybeFuture[dict[str, AdmissionResult]]:
        if not self._has_done(step):
            self._broker.check_accepting()
            self._apply(publishing.check_total, count * len(names))
        return self._run(fan_out_publish.precheck(self._state, names, PublishSize()))

    def stage_part(
        self,
        token: str,
        names: list[str],
        bodies: Sequence[bytes],
        options: Sequence[PublishOptions],
        request: RequestId,
    ) -> MaybeFuture[None]:
        def stage() -> Steps[None]:
            batch = yield from publishing.validate(self.limits, bodies, options)
            yield from staging.add(self._state, token, names, batch)

        self._broker.use_features(feature_levels.of_options(options))
        return self._run_once(request, type(None), stage())

    def admit_parts(self, tokens: list[str]) -> MaybeFuture[None]:
        return self._run(staging.admit_parts(self._state, tokens))

    def publish_parts(self, tokens: list[str]) -> MaybeFuture[None]:
        return self._run(staging.publish_parts(self._state, tokens))

    def drop_parts(self, tokens: list[str]) -> None:
        self._apply(staging.close, tokens)

    # The registry of stages

    def register_stage(
        self, token: str, queue: str, shards: list[int], count: int, request: RequestId
    ) -> None:
        def rule(state: State) -> None:
            stage_registry.register_stage(state, token, queue, shards, count)

        self._require_registered([token])
        self._once(request, type(None), rule)

    def precheck_commit(
        self, tokens: list[str], writer: str, number: int, step: RequestId
    ) -> tuple[StageShards, bool]:
        """Where the stages are, and whether this commit would publish them."""
        self._require_registered(tokens)
        is_repeat = self._has_done(step) or self._apply(staging.is_repeat, writer, number)
        return self._apply(stage_registry.undecided, tokens), not is_repeat

    def decide_commit(
        self, tokens: list[str], writer: str, number: int, request: RequestId
    ) -> int | None:
        def rule(state: State) -> int | None:
            return stage_registry.decide(state, tokens, writer, number)

        self._require_registered(tokens)
        return self._once(request, cast(type[int | None], int | None), rule)

    def decided_stages(self) -> StageShards:
        return self._apply(stage_registry.decided)

    def unregister_stages(self, tokens: list[str]) -> None:
        self._apply(stage_registry.unlist, tokens)

    def abort_registered(self, prefix: str) -> StageShards:
        self._require_registered(stage_registry.tokens_like(self._engine.state, prefix))
        return self._apply(stage_registry.abort, prefix)

    def unregistered_stages(self, tokens: list[str]) -> list[str]:
        return [token for token in tokens if token not in self._engine.state.stage_entries]

    def _require_registered(self, tokens: list[str]) -> None:
        grants = self.identity.grants()
        grants.require_somewhere(Right.PUBLISH)
        grants.require(Right.PUBLISH, *stage_registry.destinations(self._engine.state, tokens))

    def _has_done(self, request: RequestId) -> bool:
        return self._apply(outcome_of, request) is not None
