"""The wall clock and the monotonic one, behind one function that a test can replace."""

import time
from collections.abc import Callable

from headrace.core.entities import Now

Clock = Callable[[], Now]


def system_clock() -> Now:
    return Now(time.time_ns() // 1_000_000, time.monotonic_ns() // 1_000_000)


def stopwatch_of(clock: Clock) -> Callable[[], int]:
    """Its monotonic half, in nanoseconds. The system's costs a tenth as much to read on its own."""
    return time.monotonic_ns if clock is system_clock else lambda: clock().monotonic_ms * 1_000_000
