"""Putting a caller through to a shard, wherever that is now."""

import time

import structlog

from headrace.broker.scheduler import Scheduler
from headrace.cluster.channels import ChannelListener, LocalChannel, ShardChannel, ShardMoved
from headrace.cluster.membership import ClusterView, MemberInfo
from headrace.cluster.request_ids import RequestIds
from headrace.cluster.shard_manager import ShardManager
from headrace.cluster.transport import OutboundPeer, RemoteChannel

log = structlog.get_logger()

_REDIAL_SECONDS = 0.1


class ShardRouter:
    def __init__(self, shard_manager: ShardManager, scheduler: Scheduler) -> None:
        self.shard_manager = shard_manager
        self.scheduler = scheduler
        self.producers = RequestIds()
        self._links: dict[str, OutboundPeer] = {}
        self._dialled_at: dict[str, float] = {}
        self._unreachable: set[str] = set()
        shard_manager.watchers.append(self._follow)

    def open(self, shard: int, listener: ChannelListener) -> ShardChannel:
        if local := self.shard_manager.serving(shard):
            return LocalChannel(local, listener)
        owner = self.shard_manager.view.owner_of(shard)
        if owner is None or owner.id == self.shard_manager.card.id:
            raise ShardMoved
        link = self._link_to(owner)
        if link.is_over or not link.is_greeted:
            raise ShardMoved
        return RemoteChannel(link, shard, listener)

    def close(self) -> None:
        self._follow(ClusterView())

    def _follow(self, view: ClusterView) -> None:
        """A frozen broker keeps its sockets open, so its eviction is what frees its callers."""
        for id in self._links.keys() - view.cards.keys():
            self._links.pop(id).close()
            del self._dialled_at[id]
            self._unreachable.discard(id)
        for id in view.cards.keys() - {self.shard_manager.card.id}:
            self._link_to(view.cards[id])

    def _link_to(self, peer: MemberInfo) -> OutboundPeer:
        link = self._links.get(peer.id)
        if link and not link.is_over:
            return link
        if link and time.monotonic() < self._dialled_at[peer.id] + _REDIAL_SECONDS:
            return link
        if link and link.is_greeted:
            self._unreachable.discard(peer.id)
        elif link and peer.id not in self._unreachable and not peer.leaving:
            self._unreachable.add(peer.id)
            log.warning("cannot reach a broker", address=peer.peer_address, cause=link.problem)
        self._links[peer.id] = link = OutboundPeer(peer, self.shard_manager.lease_seconds)
        self._dialled_at[peer.id] = time.monotonic()
        return link
