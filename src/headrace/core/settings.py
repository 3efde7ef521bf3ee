"""A queue's settings, and the broker's limits."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from headrace.core.name_checks import check_queue_name, is_dead_letter_queue
from headrace.errors import InvalidArgument
from headrace.wire.block import DEFAULT_MAX_BODY_BYTES
from headrace.wire.units import parse_count, parse_duration, parse_size

Overrides = dict[str, int | list[str] | None]
"""The settings that a user chose, by field name. The rest follow the broker's defaults."""

DEAD_LETTER_TTL_MS = 30 * 86_400_000


@dataclass(frozen=True, slots=True)
class Settings:
    lease_ms: int = 30_000
    max_attempts: int = 12  # 0 for unlimited.
    backoff_ms: int = 1000
    max_backoff_ms: int = 300_000
    ttl_ms: int | None = None
    dedup_window_ms: int = 300_000
    max_depth: int | None = None
    max_bytes: int | None = None
    copy_to: tuple[str, ...] = ()
    dead_letter_ttl_ms: int | None = DEAD_LETTER_TTL_MS  # The broker's default, for their `ttl_ms`.

    def for_queue(self, name: str, overrides: Overrides) -> "Settings":
        """These defaults, with one queue's own choices on top."""
        changes: dict[str, Any] = dict(overrides)
        if is_dead_letter_queue(name):
            changes.setdefault("ttl_ms", self.dead_letter_ttl_ms)
        if "copy_to" in changes:
            changes["copy_to"] = tuple(changes["copy_to"])
        return replace(self, **changes) if changes else self


@dataclass(frozen=True, slots=True)
class Limits:
    max_body: int = DEFAULT_MAX_BODY_BYTES
    max_headers: int = 64 * 2**10
    max_request: int = 64 * 2**20
    max_unsent: int = 16 * 2**20
    max_queues: int = 100_000
    max_connections: int = 10_000
    max_messages: int = 100_000_000
    max_dedup_ids: int = 10_000_000


def positive_duration(text: str) -> int:
    if milliseconds := parse_duration(text):
        return milliseconds
    raise InvalidArgument("the duration must be more than zero")


def _optional(parse: Callable[[str], int]) -> Callable[[str], int | None]:
    return lambda text: None if text.lower() == "none" else parse(text)


# The public name of each setting, its field, and how its text is read.
_SPELLINGS: Mapping[str, tuple[str, Callable[[str], int | None]]] = {
    "lease": ("lease_ms", positive_duration),
    "max_attempts": ("max_attempts", partial(parse_count, what="it", high=2**31)),
    "backoff": ("backoff_ms", parse_duration),
    "max_backoff": ("max_backoff_ms", parse_duration),
    "ttl": ("ttl_ms", _optional(positive_duration)),
    "dedup_window": ("dedup_window_ms", parse_duration),
    "max_depth": ("max_depth", _optional(partial(parse_count, what="it", low=1))),
    "max_bytes": ("max_bytes", _optional(parse_size)),
}


def revise(overrides: Overrides, changes: Iterable[tuple[str, str]]) -> Overrides:
    """Apply settings given as text.

    The value `default` withdraws a choice. `copy_to` is given once for each target, or once with
    no text to stop copying.
    """
    revised = dict(overrides)
    targets: list[str] = []
    known: set[str] = set()
    for name, text in changes:
        try:
            if name == "copy_to":
                if text and text not in known:
                    check_queue_name(text)
                    targets.append(text)
                    known.add(text)
                revised[name] = targets
            elif name not in _SPELLINGS:
                raise InvalidArgument(f"no such setting; use {', '.join(_SPELLINGS)} or copy_to")
            elif text.lower() == "default":
                revised.pop(_SPELLINGS[name][0], None)
            else:
                field, parse = _SPELLINGS[name]
                revised[field] = parse(text)
        except InvalidArgument as error:
            raise InvalidArgument(f"{name:.60}: {error}") from None
    return revised
