"""The wall clock and the monotonic one, behind one function that a test can replace."""

import time
from collections.abc import Callable

from headrace.core.entities import Now

Clock = Callable[[], Now]


def system_clock() -> Now:
    return Now(time.time_ns() // 1_000_000, time.monotonic_ns() // 1_000_000)
