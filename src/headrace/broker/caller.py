"""What every operation of a session rests on: who is calling, and how a rule is run for them."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from headrace.broker.access import UNRESTRICTED, Grants, digest_of
from headrace.broker.broker import Broker
from headrace.core import retries
from headrace.core.consumers import Holder
from headrace.core.outcomes import Request
from headrace.core.run import Run
from headrace.core.state import State
from headrace.wire.batch import Batch

T = TypeVar("T")


class Caller:
    def __init__(self, broker: Broker) -> None:
        self.limits = broker.limits
        self.holder = Holder(broker.limits.max_unsent)
        self.after_sync = broker.engine.committer.after_sync
        self.synced = broker.engine.committer.synced
        self._broker = broker
        self._engine = broker.engine
        self._apply = broker.engine.apply
        self._digest: bytes | None = None

    @property
    def congested(self) -> bool:
        return self._engine.congested

    def sign_in(self, secret: bytes) -> None:
        """A broker without keys takes any, since stock clients send one unasked."""
        self.sign_in_by_digest(digest_of(secret))

    def sign_in_by_digest(self, digest: bytes) -> None:
        if self._broker.keyring is not None:
            self._broker.keyring.grants_for(digest)
        self._digest = digest

    def grants(self) -> Grants:
        """Looked up at each use, so that new keys apply at once. Raises for a stranger."""
        keyring = self._broker.keyring
        return UNRESTRICTED if keyring is None else keyring.grants_for(self._digest)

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
