"""Who is calling: a session's `Identity`, and the one-time tokens that can stand for a key."""

import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Protocol

from headrace.broker.grants import UNRESTRICTED, Grants, Keyring, Right
from headrace.errors import HeadraceError, InvalidArgument, LimitReached, Unauthenticated
from headrace.wire.names import check_queue_name

_MAX_SUBSCRIPTIONS = 1000  # On one connection.

TOKEN_LIFETIME_SECONDS = 600
MAX_UNUSED_TOKENS = 10_000  # For each key, so that one client cannot push out another's.


class _KeySource(Protocol):
    """A node, whose keyring is replaced when the keys change."""

    keyring: Keyring | None


class Identity:
    """The key that a caller has shown. A caller with `fixed_grants` needs none."""

    __slots__ = ("_digest", "_node", "fixed_grants")

    def __init__(self, node: _KeySource, fixed_grants: Grants | None) -> None:
        self.fixed_grants = fixed_grants
        self._node = node
        self._digest: bytes | None = None

    def grants(self) -> Grants:
        """They are looked up at each use, so new keys apply at once. Raises if a key is needed."""
        if self.fixed_grants:
            return self.fixed_grants
        keyring = self._node.keyring
        return UNRESTRICTED if keyring is None else keyring.grants_for(self._digest)

    @property
    def is_admitted(self) -> bool:
        """Whether the caller has shown a key, or needs none."""
        try:
            self.grants()
        except Unauthenticated:
            return False
        return True

    @property
    def is_anonymous(self) -> bool:
        """Whether the broker has keys, and the caller has shown none."""
        grants = self.grants()
        return grants.name is None and grants is not UNRESTRICTED

    def require_if_anonymous(self, right: Right) -> None:
        """Ask before reading a large request, so that none is held only to be refused."""
        if self.is_anonymous:
            self.grants().require_somewhere(right)

    def check_can_consume(self, queue: str) -> None:
        self.grants().require(Right.CONSUME, queue)
        check_queue_name(queue)

    # The rest is for sessions, which also end the deliveries that a new key does not cover.

    def check_can_subscribe(self, queue: str, subscribed: Collection[str]) -> None:
        self.check_can_consume(queue)
        if queue in subscribed:
            raise InvalidArgument(f"this connection is already subscribed to {queue!r}")
        if len(subscribed) == _MAX_SUBSCRIPTIONS:
            raise LimitReached(f"a connection can have {_MAX_SUBSCRIPTIONS:,} subscriptions")

    def refusal_to_consume(self, queues: Iterable[str]) -> HeadraceError | None:
        try:
            for queue in queues:
                self.grants().require(Right.CONSUME, queue)
        except HeadraceError as refusal:
            return refusal
        return None

    def key_digest(self) -> bytes:
        """The digest of the caller's key, for a one-time token to stand for."""
        if self._digest is None or self.grants().name is None:
            raise Unauthenticated("this broker has no keys, so none is valid; give it an ACL")
        return self._digest

    def use_key(self, digest: bytes) -> None:
        """A broker without keys takes any, since stock clients send one unasked."""
        if self._node.keyring is not None:
            self._node.keyring.grants_for(digest)
        self._digest = digest

    def use_redeemed_key(self, digest: bytes | None) -> None:
        """`digest` is what redeeming a one-time token gave."""
        if digest is None:
            raise Unauthenticated("the form has no token that is unused; ask /token/get")
        self.use_key(digest)

    def forget_key(self) -> None:
        self._digest = None


def new_token() -> bytes:
    return str(uuid.uuid4()).encode()


class OneTimeTokens:
    """The tokens that are issued and not yet used. Each stands for the key that asked for it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._digests: dict[bytes, bytes] = {}
        self._deadlines: dict[bytes, OrderedDict[bytes, float]] = {}  # By digest, oldest first.

    def keep(self, token: bytes, digest: bytes) -> None:
        unused, now = self._deadlines.setdefault(digest, OrderedDict()), self._clock()
        while unused and (len(unused) >= MAX_UNUSED_TOKENS or next(iter(unused.values())) <= now):
            del self._digests[unused.popitem(last=False)[0]]
        unused[token], self._digests[token] = now + TOKEN_LIFETIME_SECONDS, digest

    def redeem(self, token: bytes) -> bytes | None:
        """The digest of its key, or None for a token that is unknown, used or expired."""
        digest = self._digests.pop(token, None)
        return digest if digest and self._deadlines[digest].pop(token) > self._clock() else None
