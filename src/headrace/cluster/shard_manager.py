"""Keeping this broker's lease, and running the shards that come with it.

Timing here only decides how soon a shard is served again. Safety rests on the store's epoch alone.

A broker is evicted, and its shards go to the others, in one of two ways. If its process dies, its
connections to its peers and its sessions with the database all end at once, and that is proof
enough. Either sign alone is not, since a link or the database may have failed instead. If it
freezes or is cut off, nothing ends, and the others wait until its lease has lapsed.
"""

import asyncio
import gc
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

import structlog

from headrace.cluster.membership import ClusterView, MemberInfo, MemberRegistry, Replaced
from headrace.cluster.shard import Shard
from headrace.cluster.shard_assignment import assign_shards
from headrace.journal.postgres.database import Refused
from headrace.journal.store import StoreError
from headrace.logs import OccasionalWarning

log = structlog.get_logger()

HEARTBEATS_PER_LEASE = 5

_SHORTEST_HEARTBEAT_SECONDS = 0.05
_LONGEST_HEARTBEAT_SECONDS = 1.0  # It also refreshes the view, which a long lease must not delay.
# After an outage of the database every lease has lapsed, so the others get time to renew theirs.
_LEASES_OF_GRACE = 0.4
# A dead broker's sessions may end a little later than its connections.
_HURRY_SECONDS = 1.0
_STALE_SECONDS = 10  # However long the lease is.


class ShardManager:
    """Each heartbeat renews the lease, reads the view, and starts or stops shards to match it."""

    def __init__(
        self,
        member_registry: MemberRegistry,
        info: MemberInfo,
        lease_seconds: float,
        open_shard: Callable[[int], Shard],
    ) -> None:
        self.info = info
        self.lease_seconds = lease_seconds
        self.view = ClusterView()
        self.shards: dict[int, Shard] = {}
        self.has_lease = False
        self.unreachable: set[str] = set()  # Brokers whose latest connection from here has failed.
        self.watchers: list[Callable[[ClusterView], None]] = []
        self._member_registry = member_registry
        self._open_shard = open_shard
        self._loop = asyncio.get_running_loop()
        self._heartbeat_seconds = min(
            lease_seconds / HEARTBEATS_PER_LEASE, _LONGEST_HEARTBEAT_SECONDS
        )
        self._refresh_wanted = asyncio.Event()
        self._lapse: asyncio.TimerHandle | None = None
        self._viewed_at = 0.0
        self._in_touch_since: float | None = None
        self._hurry_until = 0.0
        self._has_garbage = False
        self._cannot_move = OccasionalWarning("cannot evict a broker or give out shards")
        self._cannot_end = OccasionalWarning("cannot end the sessions of a lapsed broker")

    @property
    def view_age_seconds(self) -> float:
        return self._loop.time() - self._viewed_at

    @property
    def is_view_stale(self) -> bool:
        return self._in_touch_since is None or self.view_age_seconds > _STALE_SECONDS

    def serving(self, number: int) -> Shard | None:
        shard = self.shards.get(number)
        return shard if shard and shard.is_serving else None

    def refresh_soon(self) -> None:
        """Something suggests that the view is out of date."""
        self._refresh_wanted.set()

    def note_connection(self, id: str, is_up: bool) -> None:
        """A connection to this broker has been made, or has failed."""
        if is_up:
            self.unreachable.discard(id)
        elif id in self.view.members and id not in self.unreachable:
            self.unreachable.add(id)
            self._hurry_until = self._loop.time() + _HURRY_SECONDS
            self.refresh_soon()

    @asynccontextmanager
    async def joined(self) -> AsyncIterator[None]:
        try:
            self.view, self._viewed_at = await self._renew(), self._loop.time()
            yield
        finally:
            self._hold_lease_until(None)
            if stopping := [shard.abandon() for shard in self.shards.values()]:
                await asyncio.wait(stopping)
            with suppress(StoreError):  # Then the lease lapses by itself.
                await self._member_registry.resign(self.info.id)

    async def run(self) -> NoReturn:
        while True:
            self._refresh_wanted.clear()
            try:
                await self._heartbeat()
            except Replaced:
                raise
            except StoreError as cause:
                if self._in_touch_since is not None:
                    log.warning("cannot renew the lease", cause=str(cause))
                self._in_touch_since = None
            await asyncio.sleep(_SHORTEST_HEARTBEAT_SECONDS)
            # On Python 3.11, `wait_for` loses a cancellation that comes as the event is set.
            with suppress(TimeoutError):
                async with asyncio.timeout_at(self._next_heartbeat_at()):
                    await self._refresh_wanted.wait()

    async def leave(self) -> None:
        """Returns once other brokers have the shards, or the database is out of reach."""
        self.info.leaving = True
        while self.has_lease and (self.shards or self.info.id in self.view.owners):
            self.refresh_soon()
            await asyncio.sleep(_SHORTEST_HEARTBEAT_SECONDS)

    async def _heartbeat(self) -> None:
        view = await self._renew()
        try:
            view = await self._evict(view)
            if new_owners := self._new_owners(view):
                await self._member_registry.assign(view, new_owners)
                view = await self._member_registry.view()
        except StoreError as cause:  # This broker can still serve the shards that it has.
            self._cannot_move.log(cause=str(cause))
        self.view, self._viewed_at = view, self._loop.time()
        for watcher in self.watchers:
            watcher(view)
        if self.has_lease:
            self._start_and_stop_shards(view)
        if self._has_garbage:  # A shard's state is large, and nothing but cycles keeps it.
            self._has_garbage = False
            gc.collect()

    async def _renew(self) -> ClusterView:
        """The lease is of no use without the view, which says what it is for."""
        asked_at = self._loop.time()
        self._update_info()
        await self._member_registry.renew(self.info, self.lease_seconds)
        view = await self._member_registry.view()
        self._hold_lease_until(asked_at + self.lease_seconds)
        if self._in_touch_since is None:
            self._in_touch_since = asked_at
            if self.view.members:
                log.info("renewed the lease again")
        return view

    async def _evict(self, view: ClusterView) -> ClusterView:
        member_registry, now = self._member_registry, self._loop.time()
        since = now if self._in_touch_since is None else self._in_touch_since
        lapsed = view.lapsed if now - since >= _LEASES_OF_GRACE * self.lease_seconds else []
        self.unreachable.intersection_update(view.members)
        if not (lapsed or self.unreachable):
            return view
        try:
            if lapsed:
                await member_registry.end_lapsed_sessions()
        except Refused as cause:  # They seldom hold a lock, so the eviction is still worth a try.
            self._cannot_end.log(cause=str(cause))
        for each in await member_registry.evict(lapsed, self.unreachable):
            log.warning("evicted a broker", broker=each.id, address=each.address, cause=each.cause)
        return await member_registry.view()

    def _next_heartbeat_at(self) -> float:
        """Sooner than usual while a broker may have just died, and when a lease is to lapse."""
        now = self._loop.time()
        if self._in_touch_since is None:
            return now + self._heartbeat_seconds / 4
        if self.unreachable and now < self._hurry_until:
            return now
        lapses = [self._viewed_at + left for left in self.view.leases.values() if left >= 0]
        return min([now + self._heartbeat_seconds, *lapses])

    def _update_info(self) -> None:
        served = {number: shard for number, shard in self.shards.items() if shard.is_serving}
        self.info.serving = sorted(served)
        self.info.messages = sum(
            shard.broker.engine.state.count_messages() for shard in served.values()
        )
        self.info.stored_bytes = sum(shard.stored_bytes for shard in self.shards.values())

    def _new_owners(self, view: ClusterView) -> dict[int, str | None]:
        """Anyone may give away a shard that has no owner. An owner first stops serving it."""
        return {
            number: wanted
            for number, (owner, wanted) in enumerate(zip(view.owners, _wanted(view), strict=True))
            if owner != wanted and owner in (None, self.info.id) and number not in self.shards
        }

    def _start_and_stop_shards(self, view: ClusterView) -> None:
        for number, (owner, wanted) in enumerate(zip(view.owners, _wanted(view), strict=True)):
            shard = self.shards.get(number)
            if shard and owner != self.info.id:
                shard.abandon()
            elif shard and wanted != owner:
                shard.wind_down()
            elif not shard and wanted == owner == self.info.id:
                self._start(number)

    def _start(self, number: int) -> None:
        def forget(_: object) -> None:
            del self.shards[number]
            self._has_garbage = True
            self.refresh_soon()

        self.shards[number] = shard = self._open_shard(number)
        shard.start(self.refresh_soon, self.lease_seconds).add_done_callback(forget)

    def _hold_lease_until(self, deadline: float | None) -> None:
        if self._lapse:
            self._lapse.cancel()
        self.has_lease = deadline is not None
        self._lapse = self._loop.call_at(deadline, self._lose_lease) if deadline else None

    def _lose_lease(self) -> None:
        """Others may own the shards by now, so their clients must be sent there."""
        log.warning("the lease has lapsed", shards=sorted(self.shards))
        self.has_lease, self._in_touch_since = False, None
        for shard in self.shards.values():
            shard.abandon()


def _wanted(view: ClusterView) -> list[str | None]:
    return assign_shards(view.owners, [id for id, info in view.members.items() if not info.leaving])
