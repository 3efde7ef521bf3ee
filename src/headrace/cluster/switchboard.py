"""Putting a caller through to a shard, wherever that is now."""

import time

import structlog

from headrace.broker.scheduler import Scheduler
from headrace.cluster.keeper import Keeper
from headrace.cluster.line import Line, Listener, Moved
from headrace.cluster.local_line import LocalLine
from headrace.cluster.outgoing import OutgoingLink, RemoteLine
from headrace.cluster.producers import Producers
from headrace.cluster.roster import Card, View

log = structlog.get_logger()

_REDIAL_SECONDS = 0.1


class Switchboard:
    def __init__(self, keeper: Keeper, scheduler: Scheduler) -> None:
        self.keeper = keeper
        self.scheduler = scheduler
        self.producers = Producers()
        self._links: dict[str, OutgoingLink] = {}
        self._dialled_at: dict[str, float] = {}
        self._unreachable: set[str] = set()
        keeper.watchers.append(self._follow)

    def open(self, shard: int, listener: Listener) -> Line:
        if local := self.keeper.serving(shard):
            return LocalLine(local, listener)
        owner = self.keeper.view.owner_of(shard)
        if owner is None or owner.id == self.keeper.card.id:
            raise Moved
        link = self._link_to(owner)
        if link.is_over or not link.is_greeted:
            raise Moved
        return RemoteLine(link, shard, listener)

    def close(self) -> None:
        self._follow(View())

    def _follow(self, view: View) -> None:
        """A frozen broker keeps its sockets open, so its eviction is what frees its callers."""
        for id in self._links.keys() - view.cards.keys():
            self._links.pop(id).close()
            del self._dialled_at[id]
            self._unreachable.discard(id)
        for id in view.cards.keys() - {self.keeper.card.id}:
            self._link_to(view.cards[id])

    def _link_to(self, peer: Card) -> OutgoingLink:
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
        self._links[peer.id] = link = OutgoingLink(peer, self.keeper.lease_seconds)
        self._dialled_at[peer.id] = time.monotonic()
        return link
