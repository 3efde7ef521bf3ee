"""Who is in the cluster, and who owns what. Leases run on the database's clock alone."""

from collections.abc import Sequence
from operator import attrgetter

import msgspec

from headrace.journal.postgres.database import Database
from headrace.journal.store import StoreError
from headrace.wire.feature_levels import NEWEST_STORED_VERSION, Feature
from headrace.wire.options import BASE_LEVEL
from headrace.wire.views import Cluster, ClusterBroker, ClusterShard

_RENEW = """
INSERT INTO headrace.brokers
SELECT %s, clock_timestamp() + make_interval(secs => %s), %s::jsonb
FROM headrace.cluster WHERE id = %s AND version <= %s
ON CONFLICT (id) DO UPDATE SET lease_until = excluded.lease_until, card = excluded.card
RETURNING true
"""
_VIEW = """
SELECT json_build_object(
    'members', (SELECT coalesce(json_object_agg(id, card), '{}') FROM headrace.brokers),
    'lapsed', ARRAY(SELECT id FROM headrace.brokers WHERE lease_until < clock_timestamp()),
    'owners', ARRAY(SELECT owner FROM headrace.shards ORDER BY number),
    'epochs', ARRAY(SELECT epoch FROM headrace.shards ORDER BY number)
)::text
"""
# A broker that froze in the middle of a statement could otherwise hold its locks for good.
_EVICT = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND usename = session_user AND application_name IN (
    SELECT 'headrace ' || id FROM headrace.brokers WHERE lease_until < clock_timestamp()
);
DELETE FROM headrace.brokers WHERE lease_until < clock_timestamp()
"""
_ASSIGN = """
UPDATE headrace.shards SET owner = (SELECT id FROM headrace.brokers WHERE id = new_owner)
FROM unnest(%s::integer[], %s::text[], %s::text[]) AS move (shard, old_owner, new_owner)
WHERE number = shard AND owner IS NOT DISTINCT FROM old_owner
"""


class MemberInfo(msgspec.Struct):
    """What a broker says of itself. Other versions read it, so a new field needs a default."""

    id: str
    version: str
    address: str  # For clients.
    peer_address: str
    token: str  # Its peers show this. Whoever can read it could change the journal anyway.
    fingerprint: str  # Of its certificate, if it has one.
    leaving: bool = False
    serving: list[int] = []
    messages: int = 0
    stored_bytes: int = 0
    level: int = BASE_LEVEL  # Its feature level.


class ClusterView(msgspec.Struct):
    """The brokers, and each shard's owner and epoch, as the database had them at one moment."""

    members: dict[str, MemberInfo] = {}
    lapsed: set[str] = set()
    owners: list[str | None] = []
    epochs: list[int] = []

    @property
    def level(self) -> int:
        """The cluster's feature level. A lapsed broker may yet come back, so it counts."""
        return min((member.level for member in self.members.values()), default=BASE_LEVEL)

    def require(self, features: Sequence[Feature]) -> None:
        """Raises unless every broker has all of these."""
        for feature in features:
            if self.members and feature.level > self.level:
                oldest = min(self.members.values(), key=attrgetter("level"))
                raise feature.refusal(oldest.address, oldest.level)

    def owner_of(self, shard: int) -> MemberInfo | None:
        return self.members.get(self.owners[shard] or "")

    def report(self, age_seconds: float) -> Cluster:
        members = sorted(self.members.values(), key=lambda member: (member.address, member.id))
        shards = map(self._report_shard, range(len(self.owners)))
        return Cluster(list(map(self._report_broker, members)), list(shards), round(age_seconds, 3))

    def _report_broker(self, member: MemberInfo) -> ClusterBroker:
        return ClusterBroker(
            member.id,
            member.address,
            member.version,
            "lapsed" if member.id in self.lapsed else "leaving" if member.leaving else "up",
            [shard for shard, owner in enumerate(self.owners) if owner == member.id],
            member.messages,
            member.stored_bytes,
        )

    def _report_shard(self, shard: int) -> ClusterShard:
        member, epoch = self.owner_of(shard), self.epochs[shard]
        if member is None:
            return ClusterShard(shard, None, epoch, "unowned")
        is_served = shard in member.serving and member.id not in self.lapsed
        return ClusterShard(shard, member.id, epoch, "serving" if is_served else "moving")


class Replaced(StoreError):
    """The database no longer has the cluster that this broker joined."""


class MemberRegistry:
    """The tables of brokers and of shards' owners. Each method tries its statement once."""

    def __init__(self, database: Database, cluster_id: str) -> None:
        self._database = database
        self._cluster_id = cluster_id

    async def renew(self, member: MemberInfo, lease_seconds: float) -> None:
        text = msgspec.json.encode(member).decode()
        values = [member.id, lease_seconds, text, self._cluster_id, NEWEST_STORED_VERSION]
        if not await self._database.attempt(_RENEW, values):
            raise Replaced(
                f"the database at {self._database.location} now has another cluster, or a newer "
                "schema; start this broker again"
            )

    async def view(self) -> ClusterView:
        [(text,)] = await self._database.attempt(_VIEW, [])
        return msgspec.json.decode(text, type=ClusterView)

    async def evict_lapsed(self) -> None:
        await self._database.attempt(_EVICT)

    async def assign(self, view: ClusterView, new_owners: dict[int, str | None]) -> None:
        """A shard whose owner has changed since the view was read is left alone."""
        old_owners = [view.owners[shard] for shard in new_owners]
        await self._database.attempt(
            _ASSIGN, [list(new_owners), old_owners, list(new_owners.values())]
        )

    async def resign(self, id: str) -> None:
        await self._database.attempt("DELETE FROM headrace.brokers WHERE id = %s", [id])
