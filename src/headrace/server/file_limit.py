"""The process's limit on open files, and keeping some of them for the journal."""

import resource
from contextlib import suppress

import structlog

log = structlog.get_logger()

_OWN_DESCRIPTORS = 200  # For the journal, the listeners, a cluster's links and the spare sockets.
_HIGHEST_LIMIT = 2**31 - 1


def allow_descriptors(count: int) -> None:
    """Make room for this many beside the process's own, as far as the hard limit goes."""
    wanted = count + _OWN_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            ceiling = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, hard))


def fit_connections(max_connections: int) -> int:
    """Raise the limit for them all. Returns `max_connections`, or fewer if so many cannot fit."""
    allow_descriptors(max_connections)
    limit = _limit()
    fitting = limit - min(_OWN_DESCRIPTORS, limit // 2)
    if fitting < max_connections:
        log.warning(
            "the limit on open files is too low, so max_connections is lowered",
            limit=limit,
            max_connections=fitting,
            advice=f"raise `ulimit -Hn` to {max_connections + _OWN_DESCRIPTORS}",
        )
    return min(fitting, max_connections)


def _limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _HIGHEST_LIMIT if soft == resource.RLIM_INFINITY else min(soft, _HIGHEST_LIMIT)
