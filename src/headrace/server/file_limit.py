"""The process's limit on open files, and keeping some of them for the journal.

The system gives out the lowest free number. So while no client's connection has one of the highest,
those are free for the broker's own files. That holds whichever library or thread accepts it.
"""

import asyncio
import resource
import select
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

import structlog

log = structlog.get_logger()

_OWN_DESCRIPTORS = 200
_RESERVED_DESCRIPTORS = 128  # Of those. The rest are open from the start, or for health checks.
_HIGHEST_LIMIT = 2**31 - 1
_CHECK_SECONDS = 0.1
_RECHECK_SECONDS = 0.005  # More connections may be queued behind those that were just ended.
_LOG_SECONDS = 10


def allow_descriptors(count: int) -> None:
    """Make room for this many beside the process's own, as far as the hard limit goes."""
    wanted = count + _OWN_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            ceiling = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, hard))


def fit_connections(max_connections: int, listeners: int) -> int:
    """Raise the limit for them all. Returns `max_connections`, or fewer if so many cannot fit."""
    allow_descriptors(listeners * max_connections)
    limit = _limit()
    fitting = limit - min(_OWN_DESCRIPTORS, limit // 2)
    if fitting < max_connections:
        log.warning(
            "the limit on open files is too low, so max_connections is lowered",
            limit=limit,
            max_connections=fitting,
            advice=f"raise `ulimit -Hn` to {listeners * max_connections + _OWN_DESCRIPTORS}",
        )
    return min(fitting, max_connections)


async def guard_reserve(ports: Collection[int]) -> NoReturn:
    """End each connection to these ports that has taken a reserved descriptor."""
    quiet_until = 0.0
    while True:
        ended = sum(_end_connection(each, ports) for each in _reserved_in_use())
        if ended and time.monotonic() >= quiet_until:
            quiet_until = time.monotonic() + _LOG_SECONDS
            log.warning("dropping new connections for lack of file descriptors", limit=_limit())
        await asyncio.sleep(_RECHECK_SECONDS if ended else _CHECK_SECONDS)


def _limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _HIGHEST_LIMIT if soft == resource.RLIM_INFINITY else min(soft, _HIGHEST_LIMIT)


def _reserved_in_use() -> set[int]:
    limit, poll = _limit(), select.poll()
    reserved = range(limit - min(_RESERVED_DESCRIPTORS, limit // 3), limit)
    for descriptor in reserved:
        poll.register(descriptor, 0)
    return set(reserved) - {each for each, events in poll.poll(0) if events & select.POLLNVAL}


def _end_connection(descriptor: int, ports: Collection[int]) -> bool:
    """It is shut down, not closed: its listener sees the client leave, and closes it as usual."""
    with suppress(OSError):  # It is a file, or a listening socket, or has just been closed.
        connection = socket.socket(fileno=descriptor)
        try:
            is_internet = connection.family in (socket.AF_INET, socket.AF_INET6)
            if is_internet and connection.getsockname()[1] in ports and connection.getpeername():
                connection.shutdown(socket.SHUT_RDWR)
                return True
        finally:
            connection.detach()
    return False
