"""Plain values that go to the broker and come back from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from datetime import UTC, datetime, timedelta
from typing import Any, TypedDict, TypeVar

from headrace.errors import InvalidArgument
from headrace.wire import views

Body = bytes | bytearray | memoryview | str
Duration = float | timedelta
"""Seconds, or a `timedelta`."""

T = TypeVar("T")
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True, slots=True)
class Outgoing:
    """A message for `publish_many` that has options of its own."""

    body: Body
    headers: Mapping[str, str] | None = None
    _: KW_ONLY
    key: str | None = None
    priority: int = 0
    delay: Duration = 0
    ttl: Duration | None = None
    dedup_id: str | None = None


class SettingChanges(TypedDict, total=False):
    """`None` removes a TTL, a cap or the copies, and restores any other setting's default."""

    lease: Duration | None
    max_attempts: int | None
    backoff: Duration | None
    max_backoff: Duration | None
    ttl: Duration | None
    dedup_window: Duration | None
    max_depth: int | None
    max_bytes: int | None
    copy_to: Sequence[str] | None


@dataclass(frozen=True, slots=True)
class Settings:
    """A queue's settings, with durations in seconds, and the patterns that it is bound by."""

    lease: float
    max_attempts: int
    backoff: float
    max_backoff: float
    ttl: float | None
    dedup_window: float
    max_depth: int | None
    max_bytes: int | None
    copy_to: list[str]
    patterns: list[str]


@dataclass(frozen=True, slots=True)
class Stats:
    """A queue now, and its totals since it was made.

    published + moved_in = depth + acked + dead_lettered + redriven + expired + purged
    """

    name: str
    exists: bool
    paused: bool
    ready: int
    leased: int
    delayed: int
    claimed: int
    dead: int  # The depth of its dead-letter queue.
    size_bytes: int
    oldest_age: float  # Seconds.
    consumers: int
    published: int
    moved_in: int
    acked: int
    dead_lettered: int
    redriven: int
    expired: int
    purged: int
    delivered: int
    retried: int

    @property
    def depth(self) -> int:
        return self.ready + self.leased + self.delayed + self.claimed


@dataclass(frozen=True, slots=True)
class ConsumerInfo:
    """A subscriber, as the broker knows it."""

    label: str
    prefetch: int
    in_flight: int


@dataclass(frozen=True, slots=True)
class ReaderInfo:
    """A Spark query or pipeline, as the broker knows it."""

    queue: str
    name: str
    epoch: int
    acked: int  # The number of its last acked claim.
    claimed: int  # Messages in its open claim.
    lag: int  # Those, and the ready ones.
    running: bool
    seen_at: datetime


@dataclass(frozen=True, slots=True)
class Compaction:
    """The size of the stored data before and after a compaction."""

    before_bytes: int
    after_bytes: int


def seconds(duration: Duration, what: str) -> float:
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(value, (int, float)) or not 0 <= value < math.inf:
        raise InvalidArgument(
            f"{what} must be seconds or a timedelta, at least 0: {duration!r:.60}"
        )
    return value


def format_duration(duration: Duration, what: str) -> str:
    return f"{math.ceil(round(seconds(duration, what) * 1000, 6))}ms"


def instant(wall_ms: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=wall_ms)


def decoded(reply: Any) -> Any:
    """A reply with its byte strings as text."""
    if isinstance(reply, dict):
        return {key.decode(): decoded(value) for key, value in reply.items()}
    if isinstance(reply, list):
        return [decoded(each) for each in reply]
    return reply.decode() if isinstance(reply, bytes) else reply


_VIEWS: dict[type, type[views.View]] = {
    Settings: views.Settings,
    Stats: views.Stats,
    ConsumerInfo: views.Consumer,
    ReaderInfo: views.Reader,
    Compaction: views.Compaction,
}


def from_reply(kind: type[T], reply: Any) -> T:
    """Fill one of the dataclasses above from a broker's map.

    The broker may be of another version. Its view has a default for each field that an older one
    leaves out, and skips those that a newer one adds.
    """
    view = _VIEWS[kind].from_map(decoded(reply))
    values = {}
    for field in fields(kind):  # type: ignore[arg-type]
        if hasattr(view, field.name):
            value = getattr(view, field.name)
            values[field.name] = list(value) if isinstance(value, tuple) else value
        elif (milliseconds := getattr(view, field.name + "_ms")) is None:
            values[field.name] = None
        else:
            is_instant = field.type is datetime
            values[field.name] = instant(milliseconds) if is_instant else milliseconds / 1000
    return kind(**values)
