"""Who is calling: the part of a session that is the same on one broker and in a cluster."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from headrace.broker.futures import MaybeFuture
from headrace.broker.grants import UNRESTRICTED, Grants, Right, digest_of
from headrace.broker.node import Node
from headrace.core.consumers import ConnectionState
from headrace.core.name_checks import check_queue_name
from headrace.errors import HeadraceError, InvalidArgument, LimitReached, Unauthenticated

T = TypeVar("T")

_MAX_SUBSCRIPTIONS = 1000  # On one connection.


class Identity:
    synced: Callable[[], "asyncio.Future[None]"]
    has_waited = False  # For messages to arrive, so its duration is no latency.
    _digest: bytes | None = None

    def __init__(self, host: Node, grants: Grants | None) -> None:
        """With `grants`, the caller has just those, and needs no key."""
        if len(host.sessions) >= (limit := host.limits.max_connections):
            raise LimitReached(f"the broker is at its max_connections of {limit:,}")
        self.limits = host.limits
        self.connection = ConnectionState(host.limits.max_unsent)
        self._host = host
        self._grants = grants
        host.sessions.add(self)

    async def durable(self, result: MaybeFuture[T]) -> T:
        """The result of one of the session's methods, once it may leave the broker."""
        if isinstance(result, asyncio.Future):
            return await result
        await self.synced()
        return result

    def sign_in(self, secret: bytes) -> None:
        """A broker without keys takes any, since stock clients send one unasked."""
        self.sign_in_by_digest(digest_of(secret))

    def sign_in_by_digest(self, digest: bytes) -> None:
        if self._host.keyring is not None:
            self._host.keyring.grants_for(digest)
        self._digest = digest
        self.review()

    def grants(self) -> Grants:
        """Looked up at each use, so that new keys apply at once. Raises for a stranger."""
        if self._grants:
            return self._grants
        keyring = self._host.keyring
        return UNRESTRICTED if keyring is None else keyring.grants_for(self._digest)

    @property
    def is_anonymous(self) -> bool:
        """Whether the broker has keys, and the caller has shown none."""
        grants = self.grants()
        return grants.name is None and grants is not UNRESTRICTED

    def require_if_anonymous(self, right: Right) -> None:
        """Asked before a large request is read, so that none is held only to be refused."""
        if self.is_anonymous:
            self.grants().require_somewhere(right)

    def check_can_consume(self, queue: str) -> None:
        self.grants().require(Right.CONSUME, queue)
        check_queue_name(queue)

    def review(self) -> None:
        """Stop deliveries that the caller's grants no longer cover."""
        try:
            for queue in self._awaited_queues():
                self.grants().require(Right.CONSUME, queue)
        except HeadraceError as refusal:
            self.interrupt(refusal)

    def interrupt(self, cause: HeadraceError) -> None:
        """End its subscriptions and long polls."""
        raise NotImplementedError

    def _awaited_queues(self) -> list[str]:
        raise NotImplementedError

    def _check_can_subscribe(self, queue: str, subscribed: dict[str, T]) -> None:
        self.check_can_consume(queue)
        if queue in subscribed:
            raise InvalidArgument(f"this connection is already subscribed to {queue!r}")
        if len(subscribed) == _MAX_SUBSCRIPTIONS:
            raise LimitReached(f"a connection can have {_MAX_SUBSCRIPTIONS:,} subscriptions")

    def _own_digest(self) -> bytes:
        if self._digest is None or self.grants().name is None:
            raise Unauthenticated("this broker has no keys, so none is valid; give it an ACL")
        return self._digest

    def _sign_in_as_redeemed(self, digest: bytes | None) -> None:
        if digest is None:
            raise Unauthenticated("the form has no token that is unused; ask /token/get")
        self.sign_in_by_digest(digest)
