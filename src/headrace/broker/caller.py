"""What every operation of a session rests on: how a rule is run for its caller."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from headrace.broker.access import Grants
from headrace.broker.visitor import Visitor
from headrace.core import retries
from headrace.core.outcomes import Request
from headrace.core.run import Run
from headrace.core.state import State
from headrace.wire.batch import Batch

if TYPE_CHECKING:
    from headrace.broker.broker import Broker

T = TypeVar("T")


class Caller(Visitor):
    def __init__(self, broker: "Broker", grants: Grants | None) -> None:
        super().__init__(broker, grants)
        self.after_sync = broker.engine.committer.after_sync
        self.synced = broker.engine.committer.synced
        self._broker = broker
        self._engine = broker.engine
        self._apply = broker.engine.apply

    @property
    def congested(self) -> bool:
        return self._engine.congested

    def _once(self, request: Request | None, result_type: type[T], rule: Callable[[State], T]) -> T:
        return self._apply(retries.once, request, result_type, rule)

    def _accept_once(
        self, request: Request | None, result_type: type[T], rule: Callable[[State], T]
    ) -> T:
        """For rules that store content. A retry is answered even while new content is refused."""

        def if_accepting(state: State) -> T:
            self._broker.check_accepting()
            return rule(state)

        return self._once(request, result_type, if_accepting)

    def _load(self, queue: str, runs: list[Run]) -> Awaitable[Batch]:
        synced, loader = self.synced(), self._broker.loader

        async def load() -> Batch:
            await synced
            return await loader.batch(queue, runs)

        return loader.start(load())
