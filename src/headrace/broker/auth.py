"""Who is calling, and what they may do. Each session holds one `Identity`."""

from collections.abc import Collection, Iterable
from typing import Protocol

from headrace.broker.grants import UNRESTRICTED, Grants, Keyring, Right
from headrace.errors import HeadraceError, InvalidArgument, LimitReached, Unauthenticated
from headrace.wire.names import check_queue_name

_MAX_SUBSCRIPTIONS = 1000  # On one connection.


class _KeySource(Protocol):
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
