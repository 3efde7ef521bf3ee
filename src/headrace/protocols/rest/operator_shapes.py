"""What the routes for operators take and give. Times are seconds, and rates messages a second."""

from typing import Annotated

from msgspec import Meta, Struct

from headrace.core.views.diagnosis import Trend
from headrace.core.views.overview import Order
from headrace.protocols.rest.schemas import MAX_BATCH, Count, Input, Stats
from headrace.wire.load_test import LoadClient, LoadPlan, LoadSample


class OverviewOptions(Input):
    match: Annotated[str, Meta(description="Part of a name, in any letter case.")] = ""
    sort: Order = "depth"
    skip: Annotated[int, Meta(ge=0, le=10_000)] = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50


class DeadLetterOptions(Input):
    cursor: str = "0"
    limit: Count = 1000


class Discard(Input):
    ids: Annotated[list[str], Meta(max_length=MAX_BATCH)]


class BrokerInfo(Struct):
    """`room_bytes` is what the disk can take before publishes are refused."""

    version: str
    key: Annotated[str, Meta(description="The name of the caller's key.")] | None
    admin: Annotated[bool, Meta(description="Whether the caller administers every queue.")]
    connections: int
    live_bytes: int
    dead_bytes: Annotated[int, Meta(description="In the journal, until compaction frees them.")]
    snapshot_bytes: int
    room_bytes: int


class Totals(Struct):
    """Over the queues that the caller may look at. Dead letters count only as `dead`."""

    queues: int
    ready: int
    leased: int
    delayed: int
    claimed: int
    dead: int
    size_bytes: int
    consumers: int
    published: int
    acked: int
    retried: int
    dead_lettered: int


class OverviewRow(Stats):
    """The rates are those of the last 10 to 20 seconds."""

    in_rate: float
    out_rate: float


class Overview(Struct):
    totals: Totals
    matching: int
    queues: list[OverviewRow]


class Cause(Struct):
    code: Annotated[str, Meta(description="Stable, unlike the text. More may be added.")]
    text: str


class RecentError(Struct):
    """The latest error of one kind, and how many attempts have failed with that kind."""

    text: str
    count: int
    age: float


class Status(Struct):
    """`errors` is empty unless the caller may consume from the queue."""

    trend: Trend
    summary: str
    drain: Annotated[float, Meta(description="Until it is empty, at these rates.")] | None
    in_rate: float
    out_rate: float
    causes: list[Cause]
    errors: list[RecentError]


class DeadLetterGroup(Struct):
    """In `reason` and `error`, whatever looks like an id is replaced by an ellipsis."""

    reason: str
    error: str
    ids: list[str]


class DeadLetters(Struct):
    groups: list[DeadLetterGroup]
    cursor: Annotated[str, Meta(description="Pass it on for the next page.")] | None


class LoadTest(Struct):
    running: bool
    remaining: float
    queue: str | None
    plan: LoadPlan | None
    samples: list[LoadSample]
    clients: list[LoadClient]
    problem: str | None
