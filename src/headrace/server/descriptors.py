"""The process's limit on open files."""

import resource
from contextlib import suppress

_OWN_DESCRIPTORS = 200


def allow_descriptors(count: int) -> None:
    """Make room for this many beside the process's own, as far as the hard limit goes."""
    wanted = count + _OWN_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            ceiling = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, hard))
