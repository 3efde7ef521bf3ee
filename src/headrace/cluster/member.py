"""One broker of a cluster. It serves its share of the shards, and takes requests for them all."""

import asyncio
import secrets
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, replace
from typing import Any, cast

from headrace.broker.access import Grants
from headrace.broker.broker import Broker
from headrace.broker.clock import system_clock
from headrace.broker.host import Host
from headrace.broker.scheduler import Scheduler
from headrace.broker.timings import Histogram
from headrace.cluster import stages
from headrace.cluster.backlog import Backlog
from headrace.cluster.envoy import Envoy
from headrace.cluster.gatherer import Gatherer
from headrace.cluster.incoming import IncomingLink
from headrace.cluster.keeper import Keeper
from headrace.cluster.link import Link
from headrace.cluster.roster import Card, Roster, View
from headrace.cluster.session import ClusterSession
from headrace.cluster.shard import Shard
from headrace.cluster.switchboard import Switchboard
from headrace.core.heap import NEVER
from headrace.core.settings import Limits, Settings
from headrace.errors import DiskFull, InvalidArgument, ShuttingDown
from headrace.journal.postgres import schema
from headrace.journal.postgres.database import Database
from headrace.journal.postgres.store import Allowance, PostgresStore
from headrace.wire.shards import DEFAULT_SHARDS, Placement
from headrace.wire.units import plural


@dataclass(frozen=True, slots=True)
class Terms:
    """How a broker takes part in a cluster."""

    url: str
    shard_count: int | None  # None for as many as it has.
    lease_ms: int
    handover_ms: int
    max_store_bytes: int
    extent_bytes: int


@dataclass(frozen=True, slots=True)
class Presence:
    """How others reach it."""

    version: str
    address: str
    peer_address: str
    listening: socket.socket
    tls: ssl.SSLContext | None = None
    fingerprint: str = ""


class Member(Host):
    """Its sessions may be opened only once it is running."""

    keeper: Keeper
    switchboard: Switchboard
    envoy: Envoy  # For work of its own, with every right.
    gatherer: Gatherer

    def __init__(
        self, terms: Terms, presence: Presence, limits: Limits, defaults: Settings
    ) -> None:
        super().__init__(limits, Histogram())
        self.id = secrets.token_hex(4)
        self.backlog = Backlog()
        self.scheduler = Scheduler(system_clock)
        self.database = Database(terms.url, self.id, terms.lease_ms / 1000)
        self._terms = terms
        self._presence = presence
        self._defaults = defaults
        self._allowance = Allowance(terms.max_store_bytes)

    def open_session(self, grants: Grants | None = None) -> ClusterSession:
        return ClusterSession(self, grants)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.callback(self.database.close)
            # The lease has a connection of its own, so that no amount of work can hold it up.
            heartbeats = Database(self._terms.url, self.id, self._terms.lease_ms / 1000 / 3)
            stack.callback(heartbeats.close)
            self._charter = await self._find_cluster()
            self._assemble(Roster(heartbeats, self._charter.id))
            await stack.enter_async_context(self._listening())
            await stack.enter_async_context(self.keeper.joined())
            stack.callback(self.switchboard.close)
            try:
                async with asyncio.TaskGroup() as tasks:
                    works = self.keeper.run(), stages.tidy(self.envoy, self.keeper)
                    chores = [tasks.create_task(work) for work in works]
                    yield
                    for chore in chores:
                        chore.cancel()
            except BaseExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def drain(self, timeout_ms: int) -> None:
        """Hand the shards over. Publishing goes on throughout, since other brokers take them."""

        async def let_subscribers_settle() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_ms / 1000):
                    await asyncio.gather(*(each.wind_down() for each in self._own_sessions()))

        self.draining = True
        try:
            await self._stop_own_clients()
            await asyncio.gather(self.keeper.leave(), let_subscribers_settle())
        finally:
            self.closing = True

    async def dismiss(self) -> None:
        await super().dismiss()
        if replies := [session.synced() for session in self._own_sessions()]:
            await asyncio.wait(replies, timeout=self.keeper.lease_seconds)

    async def synced(self) -> None:
        """What a shard answers is durable already."""

    def check_accepting(self) -> None:
        if self.draining:
            raise ShuttingDown
        if not self.room_bytes():
            raise DiskFull(PostgresStore.advice_if_full)

    def room_bytes(self) -> int:
        return max(0, self._allowance.max_bytes - self._allowance.used_bytes)

    def trouble(self) -> dict[str, object] | None:
        if not self.ready:
            return {"status": "starting"}
        if not self.keeper.has_lease:
            return {"status": "no_database"}
        return None if self.room_bytes() else {"status": "disk_full"}

    def summary(self) -> dict[str, object]:
        view = self.keeper.view
        return {
            "store": self.database.location,
            "id": self.id,
            "brokers": len(view.cards),
            "shards": len(view.owners),
        }

    def keep_loop_free(self) -> None:
        """No sync ever blocks it."""

    def directions(self) -> dict[str, Any]:
        """Without its lease, it has no news worth having."""
        keeper = self.keeper
        cards = map(keeper.view.owner_of, self.envoy.shards)
        owners = [card.address if card and keeper.has_lease else "" for card in cards]
        return {"cluster": self._charter.id, "owners": owners}

    def _own_sessions(self) -> list[ClusterSession]:
        return cast(list[ClusterSession], list(self.sessions))

    async def _find_cluster(self) -> schema.Charter:
        wanted, where = self._terms.shard_count, self.database.location
        charter = await schema.find_or_create(self.database, wanted or DEFAULT_SHARDS)
        if charter.importing:
            raise InvalidArgument(
                f"an import into {where} has not finished; wait for it, or run it again"
            )
        if wanted not in (None, charter.shard_count):
            raise InvalidArgument(
                f"the cluster at {where} has {plural(charter.shard_count, 'shard')}, not {wanted}, "
                "and that cannot change"
            )
        return charter

    def _assemble(self, roster: Roster) -> None:
        me, token = self._presence, secrets.token_urlsafe()
        card = Card(self.id, me.version, me.address, me.peer_address, token, me.fingerprint)
        self.keeper = Keeper(roster, card, self._terms.lease_ms / 1000, self._open_shard)
        self.keeper.watchers.append(self._count_stored)
        self.switchboard = Switchboard(self.keeper, self.scheduler)
        self.envoy = Envoy(self.switchboard)
        self.gatherer = Gatherer(self.envoy, self.limits)

    def _open_shard(self, number: int) -> Shard:
        store = PostgresStore(self.database, number, self._allowance, self._terms.extent_bytes)
        limits = replace(self.limits, max_connections=NEVER)  # Each member limits its own.
        placement = Placement(number, self._charter.shard_count)
        broker = Broker(
            store,
            limits,
            self._defaults,
            placement=placement,
            syncs=self.syncs,
            scheduler=self.scheduler,
        )
        return Shard(number, broker, self._terms.handover_ms)

    def _count_stored(self, view: View) -> None:
        others = [card.stored_bytes for id, card in view.cards.items() if id != self.id]
        own = [shard.stored_bytes for shard in self.keeper.shards.values()]
        self._allowance.used_bytes = sum(others) + sum(own)

    @asynccontextmanager
    async def _listening(self) -> AsyncIterator[None]:
        links: set[Link] = set()
        tls = self._presence.tls
        server = await asyncio.get_running_loop().create_server(
            lambda: IncomingLink(self.keeper, links),
            sock=self._presence.listening,
            ssl=tls,
            ssl_handshake_timeout=self.keeper.lease_seconds if tls else None,
        )
        with closing(server):
            try:
                yield
            finally:
                for link in list(links):
                    link.close()
