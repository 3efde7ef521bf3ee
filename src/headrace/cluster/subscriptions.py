"""One session's subscriptions, whose messages come over lines."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from headrace.cluster.channels import ShardChannel
from headrace.errors import HeadraceError
from headrace.wire.batch import Batch


@dataclass(slots=True)
class Subscription:
    push: Callable[[Batch, int], None]
    interrupted: Callable[[HeadraceError], None]
    line: ShardChannel | None = None  # Once its shard has accepted it.
    # What came before the client was told that it is subscribed, or None once it has been.
    early: list[tuple[ShardChannel, Batch, int]] | None = field(default_factory=list)


class Subscriptions:
    def __init__(self, interrupt: Callable[[HeadraceError], None]) -> None:
        self.by_queue: dict[str, Subscription] = {}
        self._interrupt = interrupt
        self._unsent: deque[tuple[ShardChannel, int]] = deque()

    def pushed(self, line: ShardChannel, batch: Batch, cost_bytes: int) -> None:
        subscription = self.by_queue.get(batch.queue)
        if subscription is None:  # It was interrupted, and closing the line gives these back.
            return
        if subscription.early is None:
            self._unsent.append((line, cost_bytes))
            subscription.push(batch, cost_bytes)
        else:
            subscription.early.append((line, batch, cost_bytes))

    def ended(self, line: ShardChannel, cause: HeadraceError) -> None:
        if any(each.line is line for each in self.by_queue.values()):
            self._interrupt(cause)

    def let_through(self, queue: str) -> None:
        if subscription := self.by_queue.get(queue):
            early, subscription.early = subscription.early, None
            for line, batch, cost_bytes in early or ():
                if not line.is_over:
                    self.pushed(line, batch, cost_bytes)

    def sent(self, cost_bytes: int) -> None:
        """Whole batches leave, in the order in which they came."""
        while cost_bytes > 0 and self._unsent:
            line, its_bytes = self._unsent.popleft()
            cost_bytes -= its_bytes
            if not line.is_over:
                line.sent(its_bytes)
