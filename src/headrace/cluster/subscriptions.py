"""A routing session's subscriptions, whose messages come from the shards over channels."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from headrace.cluster.channels import ShardChannel
from headrace.errors import HeadraceError
from headrace.wire.batch import Batch


@dataclass(slots=True)
class Subscription:
    """Where the batches of one queue go."""

    push: Callable[[Batch, int], None]
    interrupted: Callable[[HeadraceError], None]
    channel: ShardChannel | None = None  # Once its shard has accepted it.
    # What came before the client was told that it is subscribed, or None once it has been.
    early: list[tuple[ShardChannel, Batch, int]] | None = field(default_factory=list)


class Subscriptions:
    """Passes pushed batches to the client, and tells each channel when its batches have left."""

    def __init__(self, interrupt: Callable[[HeadraceError], None]) -> None:
        self.by_queue: dict[str, Subscription] = {}
        self._interrupt = interrupt
        self._unsent: deque[tuple[ShardChannel, int]] = deque()

    def pushed(self, channel: ShardChannel, batch: Batch, cost_bytes: int) -> None:
        subscription = self.by_queue.get(batch.queue)
        if subscription is None:  # It was interrupted, and closing the channel gives these back.
            return
        if subscription.early is None:
            self._unsent.append((channel, cost_bytes))
            subscription.push(batch, cost_bytes)
        else:
            subscription.early.append((channel, batch, cost_bytes))

    def ended(self, channel: ShardChannel, cause: HeadraceError) -> None:
        if any(each.channel is channel for each in self.by_queue.values()):
            self._interrupt(cause)

    def start_pushing(self, queue: str) -> None:
        """The client has been told that it is subscribed, so batches may now reach it."""
        if subscription := self.by_queue.get(queue):
            early, subscription.early = subscription.early, None
            for channel, batch, cost_bytes in early or ():
                if not channel.is_over:
                    self.pushed(channel, batch, cost_bytes)

    def sent(self, cost_bytes: int) -> None:
        """Whole batches leave, in the order in which they came."""
        while cost_bytes > 0 and self._unsent:
            channel, its_bytes = self._unsent.popleft()
            cost_bytes -= its_bytes
            if not channel.is_over:
                channel.sent(its_bytes)
