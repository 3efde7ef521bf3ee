"""One broker of a cluster. It serves its share of the shards, and takes requests for them all."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, replace
from random import Random, SystemRandom
from typing import Any, cast

import structlog

from headrace.broker.broker import Broker
from headrace.broker.clock import Clock, system_clock
from headrace.broker.grants import Grants
from headrace.broker.latency_histograms import Histogram
from headrace.broker.loop_scheduler import Scheduler
from headrace.cluster import peer_api, staged_commit
from headrace.cluster.membership import ClusterView, MemberInfo, MemberRegistry
from headrace.cluster.publish_batcher import ClusterPublishBatcher
from headrace.cluster.request_order import InFlightBytes
from headrace.cluster.router import ShardRouter
from headrace.cluster.session import ClusterNode, RoutingSession
from headrace.cluster.shard import Shard
from headrace.cluster.shard_client import ShardClient
from headrace.cluster.shard_manager import ShardManager
from headrace.cluster.transport import InboundPeer, PeerConnection
from headrace.core.index.keyed_heap import NEVER
from headrace.core.rules.shipments import Shipment
from headrace.core.settings import DEAD_LETTER_TTL_MS, Limits, Settings
from headrace.errors import DiskFull, InvalidArgument, ShuttingDown
from headrace.journal.postgres import schema
from headrace.journal.postgres.database import Database
from headrace.journal.postgres.store import PostgresStore, StorageQuota
from headrace.wire import feature_levels
from headrace.wire.sharding import DEFAULT_SHARDS, Placement
from headrace.wire.units import plural

log = structlog.get_logger()

_MAX_REPLAY_RECORDS = 10_000  # A takeover replays those of several shards while clients wait.


@dataclass(frozen=True, slots=True)
class ClusterConfig:
    """How a broker takes part in a cluster."""

    url: str
    shard_count: int | None  # None accepts however many the cluster has.
    lease_ms: int
    handover_ms: int
    max_store_bytes: int
    extent_bytes: int


@dataclass(frozen=True, slots=True)
class Environment:
    """What a member takes from outside, besides its event loop. The simulator has its own."""

    clock: Clock = system_clock
    random: Random = SystemRandom()  # noqa: RUF009  (it has no state)
    open_database: Callable[[str, str, float], Database] = Database


@dataclass(frozen=True, slots=True)
class AdvertisedInfo:
    """How clients and other brokers reach this one."""

    version: str
    address: str
    peer_address: str
    listening: socket.socket
    tls: ssl.SSLContext | None = None
    fingerprint: str = ""


class Member(ClusterNode):
    """Assembles the parts of this package. Sessions may be opened only once it is running."""

    def __init__(
        self,
        config: ClusterConfig,
        advertised: AdvertisedInfo,
        limits: Limits,
        defaults: Settings,
        environment: Environment,
    ) -> None:
        super().__init__(limits, Histogram(), Scheduler(environment.clock))
        self.id = environment.random.randbytes(4).hex()
        self.in_flight = InFlightBytes()
        self.database = environment.open_database(config.url, self.id, config.lease_ms / 1000)
        self._environment = environment
        self._config = config
        self._advertised = advertised
        self._defaults = defaults
        self._cluster_level = feature_levels.LEVEL
        self._quota = StorageQuota(config.max_store_bytes)

    def open_session(self, grants: Grants | None = None) -> RoutingSession:
        return RoutingSession(self, grants)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.callback(self.database.close)
            # The lease has a connection of its own, so that no amount of work can hold it up.
            config = self._config
            heartbeats = self._environment.open_database(
                config.url, self.id, config.lease_ms / 3000
            )
            stack.callback(heartbeats.close)
            self._cluster_record = await self._find_cluster()
            self._assemble(MemberRegistry(heartbeats, self._cluster_record.id))
            await stack.enter_async_context(self._listening())
            await stack.enter_async_context(self.shard_manager.joined())
            stack.callback(self.router.close)
            try:
                async with asyncio.TaskGroup() as tasks:
                    works = (
                        self.shard_manager.run(),
                        staged_commit.finish_abandoned(self.shard_client, self.shard_manager),
                    )
                    running = [tasks.create_task(work) for work in works]
                    yield
                    for task in running:
                        task.cancel()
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
            await asyncio.gather(self.shard_manager.leave(), let_subscribers_settle())
        finally:
            self.closing = True

    async def interrupt_sessions(self) -> None:
        await super().interrupt_sessions()
        if replies := [session.synced() for session in self._own_sessions()]:
            await asyncio.wait(replies, timeout=self.shard_manager.lease_seconds)

    async def synced(self) -> None:
        """What a shard answers is durable already."""

    def check_accepting(self) -> None:
        if self.draining:
            raise ShuttingDown
        if not self.room_bytes():
            raise DiskFull(PostgresStore.advice_if_full)

    def room_bytes(self) -> int:
        return max(0, self._quota.max_bytes - self._quota.used_bytes)

    def readiness_problem(self) -> dict[str, object] | None:
        if not self.ready:
            return {"status": "starting"}
        if not self.shard_manager.has_lease:
            return {"status": "no_database"}
        return None if self.room_bytes() else {"status": "disk_full"}

    def summary(self) -> dict[str, object]:
        view = self.shard_manager.view
        return {
            "store": self.database.location,
            "id": self.id,
            "brokers": len(view.members) - len(view.lapsed),
            "shards": len(view.owners),
        }

    def directions(self) -> dict[str, Any]:
        """Without its lease its view may be stale, so it names no owners."""
        shard_manager = self.shard_manager
        view = shard_manager.view
        owners_info = map(view.live_owner_of, self.shard_client.shards)
        owners = [info.address if info and shard_manager.has_lease else "" for info in owners_info]
        return {
            "cluster": self._cluster_record.id,
            "owners": owners,
            "broker": self.id,
            "evicted": [each.id for each in view.evicted if each.id not in view.members],
            "shard_lease_ms": self._config.lease_ms,
        }

    def _own_sessions(self) -> list[RoutingSession]:
        return cast(list[RoutingSession], list(self.sessions))

    async def _find_cluster(self) -> schema.ClusterRecord:
        wanted, where = self._config.shard_count, self.database.location
        await self.database.refuse_shared_sessions()
        cluster_record = await schema.find_or_create(self.database, wanted or DEFAULT_SHARDS)
        if cluster_record.importing:
            raise InvalidArgument(
                f"an import into {where} has not finished; wait for it, or run it again"
            )
        if wanted not in (None, cluster_record.shard_count):
            raise InvalidArgument(
                f"the cluster at {where} has {plural(cluster_record.shard_count, 'shard')}, "
                f"not {wanted}, "
                "and that cannot change"
            )
        return cluster_record

    def _assemble(self, member_registry: MemberRegistry) -> None:
        me, random = self._advertised, self._environment.random
        token = random.randbytes(32).hex()
        info = MemberInfo(self.id, me.version, me.address, me.peer_address, token, me.fingerprint)
        info.level = feature_levels.LEVEL
        self.shard_manager = ShardManager(
            member_registry, info, self._config.lease_ms / 1000, self._open_shard
        )
        self.shard_manager.watchers += self._count_stored, self._report_level
        self.router = ShardRouter(self.shard_manager, self.scheduler, random)
        self.shard_client = ShardClient(self.router)
        self.publish_batcher = ClusterPublishBatcher(self.shard_client, self.limits)

    def _open_shard(self, number: int) -> Shard:
        store = PostgresStore(self.database, number, self._quota, self._config.extent_bytes)
        limits = replace(self.limits, max_connections=NEVER)  # Each member limits its own.
        placement = Placement(number, self._cluster_record.shard_count)
        broker = Broker(
            store,
            limits,
            self._defaults,
            self._environment.clock,
            self._environment.random.getrandbits(128),
            placement=placement,
            syncs=self.syncs,
            scheduler=self.scheduler,
            buffers=self.buffers,
            check_features=lambda used: self.shard_manager.view.require(used),
            max_replay_records=_MAX_REPLAY_RECORDS,
        )
        return Shard(number, broker, self._config.handover_ms, self._send_shipment)

    async def _send_shipment(self, shipment: Shipment) -> None:
        await self.shard_client.call_on(shipment.route.shard, peer_api.StoreShipment(shipment))

    def _count_stored(self, view: ClusterView) -> None:
        others = [info.stored_bytes for id, info in view.members.items() if id != self.id]
        own = [shard.stored_bytes for shard in self.shard_manager.shards.values()]
        self._quota.used_bytes = sum(others) + sum(own)

    def _report_level(self, view: ClusterView) -> None:
        if view.level == self._cluster_level:
            return
        self._cluster_level = view.level
        log.info("the cluster's feature level has changed", feature_level=view.level)
        if self._defaults.dead_letter_ttl_ms != DEAD_LETTER_TTL_MS:
            try:
                view.require([feature_levels.DEAD_LETTER_TTL])
            except InvalidArgument as refusal:  # Refusing to start would stall the upgrade.
                log.warning("some shards keep dead letters for 30 days", cause=str(refusal))

    @asynccontextmanager
    async def _listening(self) -> AsyncIterator[None]:
        connections: set[PeerConnection] = set()
        tls = self._advertised.tls
        server = await asyncio.get_running_loop().create_server(
            lambda: InboundPeer(self.shard_manager, connections),
            sock=self._advertised.listening,
            ssl=tls,
            ssl_handshake_timeout=self.shard_manager.lease_seconds if tls else None,
        )
        with closing(server):
            try:
                yield
            finally:
                for connection in list(connections):
                    connection.close()
