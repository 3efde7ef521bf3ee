"""What every operation of a session rests on: how a rule is run for its caller."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.broker.auth import Identity
from headrace.broker.futures import MaybeFuture, copy_outcome
from headrace.broker.grants import Grants
from headrace.core.index.run import Run
from headrace.core.rules import idempotency
from headrace.core.rules.idempotency import RequestId
from headrace.core.state import State
from headrace.core.steps import Steps
from headrace.wire.batch import Batch

if TYPE_CHECKING:
    from headrace.broker.broker import Broker

T = TypeVar("T")


class Caller(Identity):
    def __init__(self, broker: "Broker", grants: Grants | None) -> None:
        super().__init__(broker, grants)
        self.after_sync = broker.engine.committer.after_sync
        self.synced = broker.engine.committer.synced
        self.scheduler = broker.scheduler
        self._broker = broker
        self._engine = broker.engine
        self._state = broker.engine.state
        self._apply = broker.engine.apply
        self._run = broker.engine.step_runner.run

    @property
    def congested(self) -> bool:
        return self._engine.congested or self._engine.step_runner.paused is not None

    def meter(self) -> Callable[[], int]:
        """Tells how much work has been done since now, in the units of `Steps`."""
        scheduler, publish_batcher = self.scheduler, self._engine.publish_batcher
        self._apply(lambda _: None)  # What others have handed in is not to be counted.
        before = scheduler.work_done + publish_batcher.work_added
        return lambda: scheduler.work_done + publish_batcher.work_added - before

    def _once(
        self, request: RequestId | None, result_type: type[T], rule: Callable[[State], T]
    ) -> T:
        return self._apply(idempotency.once, request, result_type, rule)

    def _run_once(
        self, request: RequestId | None, result_type: type[T], steps: Steps[T]
    ) -> MaybeFuture[T]:
        return self._run(idempotency.once_in_steps(self._state, request, result_type, steps))

    def _if_accepting(self, steps: Steps[T]) -> Steps[T]:
        """For rules that store content. A retry is answered even while new content is refused."""
        self._broker.check_accepting()
        return (yield from steps)

    def _interleave(self, steps: Steps[MaybeFuture[T]]) -> MaybeFuture[T]:
        """For work that need not be atomic: other requests run between its steps."""
        result = self.scheduler.run(steps)
        if not isinstance(result, asyncio.Future):
            return result
        answer: asyncio.Future[T] = result.get_loop().create_future()

        def conclude(done: asyncio.Future[Any]) -> None:
            if done.cancelled() or done.exception() or not asyncio.isfuture(done.result()):
                self.after_sync(partial(copy_outcome, answer, done))
            else:
                done.result().add_done_callback(partial(copy_outcome, answer))

        result.add_done_callback(conclude)
        return answer

    def _load(self, queue: str, runs: list[Run]) -> Awaitable[Batch]:
        synced, loader = self.synced(), self._broker.loader

        async def load() -> Batch:
            await synced
            return await loader.batch(queue, runs)

        return loader.start(load())
