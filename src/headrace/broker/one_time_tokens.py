"""One-time tokens, each standing for the key that asked for it."""

import time
import uuid
from collections import OrderedDict
from collections.abc import Callable

LIFETIME_SECONDS = 600
MAX_UNUSED = 10_000  # For each key, so that one client cannot push out another's.


def new_token() -> bytes:
    return str(uuid.uuid4()).encode()


class OneTimeTokens:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._digests: dict[bytes, bytes] = {}
        self._deadlines: dict[bytes, OrderedDict[bytes, float]] = {}  # By digest, oldest first.

    def keep(self, token: bytes, digest: bytes) -> None:
        unused, now = self._deadlines.setdefault(digest, OrderedDict()), self._clock()
        while unused and (len(unused) >= MAX_UNUSED or next(iter(unused.values())) <= now):
            del self._digests[unused.popitem(last=False)[0]]
        unused[token], self._digests[token] = now + LIFETIME_SECONDS, digest

    def redeem(self, token: bytes) -> bytes | None:
        """The digest of its key, or None for a token that is unknown, used or expired."""
        digest = self._digests.pop(token, None)
        return digest if digest and self._deadlines[digest].pop(token) > self._clock() else None
