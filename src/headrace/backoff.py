"""How long to pause between tries at something that keeps failing.

This is for connections, disks and databases. The backoff of a failed message is a queue rule, so
it is in the core.
"""

from typing import NamedTuple


class Backoff(NamedTuple):
    """Pauses that double, from the first up to the longest.

    The caller keeps its last pause, so work that succeeds at once allocates nothing.
    """

    first_seconds: float
    longest_seconds: float

    def after(self, last_seconds: float) -> float:
        """The next pause. Before the first, the last one counts as 0."""
        return min(max(2 * last_seconds, self.first_seconds), self.longest_seconds)
