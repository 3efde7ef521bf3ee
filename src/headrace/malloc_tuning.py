"""Tuning glibc's allocator for a process that moves buffers of a megabyte or so."""

import ctypes
from contextlib import suppress
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


@cache
def keep_freed_buffers() -> None:
    """By default each is handed back to the kernel, and faulted in again for the next batch.

    That measured as half of the broker's time in a bulk read. Other C libraries are left alone.
    """
    with suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_MMAP_THRESHOLD, 8 * 2**20)
        mallopt(_TRIM_THRESHOLD, 32 * 2**20)
