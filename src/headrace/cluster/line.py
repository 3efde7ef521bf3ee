"""A line is one caller's session on one shard, here or on another broker."""

import asyncio
from collections.abc import Sequence
from typing import Any, Protocol

from headrace.broker.grants import Grants
from headrace.cluster.operation import PeerMethod
from headrace.errors import HeadraceError
from headrace.wire.batch import Batch


class ShardMoved(HeadraceError):
    """The call did not reach the shard. No client is told this."""

    code = "moved"


class InDoubt(HeadraceError):
    """The line ended before the call was answered. No client is told this."""

    code = "in_doubt"


class ShardChannel(Protocol):
    is_over: bool

    def act_for(self, grants: Grants, label: str) -> None: ...

    def call(self, operation: PeerMethod, arguments: Sequence[Any]) -> asyncio.Future[Any]:
        """Its result or its error is durable. It can be cancelled."""

    def sent(self, cost_bytes: int) -> None: ...

    def close(self, blameless: bool) -> None:
        """If it is `blameless`, what its subscriptions hold goes back with no attempt spent."""


class ChannelListener(Protocol):
    def pushed(self, line: ShardChannel, batch: Batch, cost_bytes: int) -> None: ...

    def ended(self, line: ShardChannel, cause: HeadraceError) -> None:
        """Not by its own `close`."""
