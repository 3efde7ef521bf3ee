"""Opening a channel to a shard, wherever that shard is now."""

import time

import structlog

from headrace.broker.loop_scheduler import Scheduler
from headrace.cluster.channels import (
    ChannelListener,
    LocalChannel,
    RemoteChannel,
    ShardChannel,
    ShardMoved,
)
from headrace.cluster.membership import ClusterView, MemberInfo
from headrace.cluster.request_ids import RequestIds
from headrace.cluster.shard_manager import ShardManager
from headrace.cluster.transport import OutboundPeer

log = structlog.get_logger()

_REDIAL_SECONDS = 0.1


class ShardRouter:
    """Knows the owners from the shard manager's view, and keeps a connection to each broker."""

    def __init__(self, shard_manager: ShardManager, scheduler: Scheduler) -> None:
        self.shard_manager = shard_manager
        self.scheduler = scheduler
        self.request_ids = RequestIds()
        self._connections: dict[str, OutboundPeer] = {}
        self._dialled_at: dict[str, float] = {}
        self._unreachable: set[str] = set()
        shard_manager.watchers.append(self._update_connections)

    def open(self, shard: int, listener: ChannelListener) -> ShardChannel:
        if local := self.shard_manager.serving(shard):
            return LocalChannel(local, listener)
        owner = self.shard_manager.view.owner_of(shard)
        if owner is None or owner.id == self.shard_manager.info.id:
            raise ShardMoved
        connection = self._connection_to(owner)
        if connection.is_over or not connection.is_greeted:
            raise ShardMoved
        return RemoteChannel(connection, shard, listener)

    def close(self) -> None:
        self._update_connections(ClusterView())

    def _update_connections(self, view: ClusterView) -> None:
        """A frozen broker keeps its sockets open, so its eviction is what frees its callers."""
        for id in self._connections.keys() - view.members.keys():
            self._connections.pop(id).close()
            del self._dialled_at[id]
            self._unreachable.discard(id)
        for id in view.members.keys() - {self.shard_manager.info.id}:
            self._connection_to(view.members[id])

    def _connection_to(self, peer: MemberInfo) -> OutboundPeer:
        connection = self._connections.get(peer.id)
        if connection and not connection.is_over:
            return connection
        if connection and time.monotonic() < self._dialled_at[peer.id] + _REDIAL_SECONDS:
            return connection
        if connection and connection.is_greeted:
            self._unreachable.discard(peer.id)
        elif connection and peer.id not in self._unreachable and not peer.leaving:
            self._unreachable.add(peer.id)
            log.warning(
                "cannot reach a broker", address=peer.peer_address, cause=connection.problem
            )
        self._connections[peer.id] = connection = OutboundPeer(
            peer, self.shard_manager.lease_seconds
        )
        self._dialled_at[peer.id] = time.monotonic()
        return connection
