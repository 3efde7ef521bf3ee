"""The things that the state is made of."""

from dataclasses import dataclass, field

import msgspec

from headrace.core.consumers import ConnectionState, Consumer
from headrace.core.index.keyed_heap import NEVER
from headrace.core.index.page import IndexPage
from headrace.core.index.queue_index import QueueIndex
from headrace.core.index.ranges import RangeMap, Ranges
from headrace.core.queue_activity import Failure, Rates, Sample
from headrace.core.settings import Overrides, Settings
from headrace.wire.views import Counters


class Now(msgspec.Struct, frozen=True, gc=False):
    wall_ms: int
    monotonic_ms: int

    def since(self, wall_ms: int) -> int:
        return max(0, self.wall_ms - wall_ms)


@dataclass(slots=True, eq=False)
class Queue:
    generation: int
    name: str
    settings: Settings
    overrides: Overrides = field(default_factory=dict)
    paused: bool = False
    patterns: list[str] = field(default_factory=list)
    index: QueueIndex = field(default_factory=QueueIndex)
    counters: Counters = field(default_factory=Counters)
    leases: dict[int, "Lease"] = field(default_factory=dict)  # Oldest first.
    # Not journalled.
    samples: tuple[Sample, Sample] = (Sample(), Sample())  # Rates are reckoned from the first.
    failures: tuple[Failure, ...] = ()

    @property
    def oldest_lease(self) -> "Lease | None":
        return next(iter(self.leases.values()), None)

    def sample(self, now: Now) -> Sample:
        """A purge is left out, since it says nothing of how fast the queue drains."""
        totals = self.counters
        arrived = totals.published + totals.moved_in
        left = totals.acked + totals.dead_lettered + totals.redriven + totals.expired
        mishaps = totals.retried, totals.dead_lettered, totals.expired
        return Sample(now.monotonic_ms, arrived, left, totals.delivered, *mishaps)

    def rates(self, now: Now) -> Rates:
        return Rates.between(self.samples[0], self.sample(now))

    def restart_rates(self, now: Now) -> None:
        self.samples = (sample := self.sample(now)), sample


class LeaseDeadline(msgspec.Struct, frozen=True, gc=False):
    """How long messages are leased for. The deadline is stored; the monotonic end is obeyed.

    Without `gc`, the collector skips every span that holds one, and scattered acks make many.
    """

    deadline_ms: int
    length_ms: int
    ends_at_monotonic_ms: int

    @classmethod
    def starting(cls, now: Now, deadline_ms: int, length_ms: int) -> "LeaseDeadline":
        if not deadline_ms:
            return cls(0, 0, NEVER)
        # The cap matters after a restart, if the wall clock has stepped back.
        remaining_ms = min(deadline_ms - now.wall_ms, length_ms)
        return cls(deadline_ms, length_ms, now.monotonic_ms + remaining_ms)


class Lease(msgspec.Struct, eq=False):
    """One delivery of a batch. Its token and a position make a message's receipt."""

    token: int
    queue: Queue
    held: RangeMap[LeaseDeadline]
    ends_with_connection: bool
    loss_spends_attempt: bool
    since_ms: int  # Not stored: after a restart, it is the time of that.
    consumer: Consumer | None = None

    @property
    def first_end_ms(self) -> int:
        """On the monotonic clock."""
        return min(
            [deadline.ends_at_monotonic_ms for _, _, deadline in self.held.spans], default=NEVER
        )

    @property
    def awaits_answer(self) -> bool:
        """False for a lock that nothing but a request can end."""
        return self.ends_with_connection or any(
            deadline.deadline_ms for _, _, deadline in self.held.spans
        )


@dataclass(slots=True, eq=False)
class Claim:
    queue: Queue
    positions: Ranges
    rejects: RangeMap[int] = field(default_factory=RangeMap)  # To the address of a note.


@dataclass(slots=True, eq=False)
class Stage:
    """Messages that are stored, and that no queue shows until they are committed."""

    touched_at_ms: int
    queues: dict[str, Queue] = field(default_factory=dict)  # By the queue that they are for.


class StageEntry(msgspec.Struct, array_like=True, frozen=True):
    """A stage, in a cluster's register. It is stored: add fields only at the end."""

    queues: list[str]  # Those named by the writer, and not their copies.
    shards: list[int]
    messages: int
    touched_at_ms: int
    decided: bool = False


@dataclass(slots=True, eq=False)
class FrozenView:
    """A queue as it was at one instant. Not journalled."""

    queue_name: str
    pages: list[IndexPage]
    offsets: list[int]  # How many messages come before each page, and then how many there are.
    used_at_monotonic_ms: int


@dataclass(slots=True, eq=False)
class Reader:
    """A named position in a queue's sequence of claims. Only its latest claim can be open."""

    queue_name: str
    name: str
    epoch: int
    number: int = 0  # Of the latest claim.
    claimed_at_ms: int = 0
    claim: Claim | None = None
    # Who is reading now. Not journalled.
    instance: str = ""
    connection: ConnectionState | None = None
    seen_at_ms: int = 0

    @property
    def acked(self) -> int:
        return self.number - (self.claim is not None)
