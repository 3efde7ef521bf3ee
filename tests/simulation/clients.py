"""Random users of a broker. Each outlives its crashes, and tells the model what it sees."""

import asyncio
import itertools
from contextlib import suppress

from headrace.core.index.keyed_heap import NEVER
from headrace.core.rules.claiming import ClaimId, ClaimRequest
from headrace.core.rules.idempotency import RequestId
from headrace.errors import DiskFull, HeadraceError, NotFound, OutcomeUnknown, QueueFull
from headrace.journal.store import Unreadable
from headrace.wire.ids import format_ids
from headrace.wire.options import PublishOptions
from tests.embedded import receipts, unpack
from tests.simulation.model import require

SETTINGS = {
    "jobs": {"max_attempts": "3", "backoff": "20ms", "dedup_window": "365d", "copy_to": "lake"},
    "chores": {"max_attempts": "2", "backoff": "0", "dedup_window": "365d", "max_depth": "60"},
    "lake": {},
}
QUEUES = [name + suffix for name in SETTINGS for suffix in ("", ".dlq")]
_WORKED = ["jobs", "jobs", "jobs", "chores", "chores", "jobs.dlq", "chores.dlq", "lake.dlq"]


class Client:
    def __init__(self, world):
        self.world, self.model, self.random = world, world.model, world.random
        self.name = b"%d" % next(world.numbers)
        self.pause_seconds = world.pace_seconds * self.random.choice([0.3, 1, 3])

    async def run(self, broker):
        self.broker, self.session = broker, broker.open_session()
        while True:
            await self.pause()
            with suppress(Unreadable):
                await self.act()

    async def pause(self):
        await asyncio.sleep(self.random.expovariate(1 / self.pause_seconds))

    async def answer(self, awaitable):
        result = await awaitable
        self.world.stop_if_dead()
        return result

    async def call(self, method, *arguments):
        """It asks for no sync itself, so it relies on the session's rule as a protocol does."""
        self.world.stop_if_dead()
        try:
            return await self.answer(method(*arguments))
        except HeadraceError:
            self.world.stop_if_dead()
            raise


class Publisher(Client):
    def __init__(self, world):
        super().__init__(world)
        self._sequences = itertools.count(1)
        self._unanswered = None

    async def act(self):
        if self._unanswered:
            self.world.seen["retries"] += 1
            self.model.retrying(self._unanswered[0])
            await self._send(*self._unanswered, retry=True)
            return
        queue = self.random.choice(["jobs", "jobs", "chores"])
        way = self.random.choice([self._single, self._single, self._batch, self._staged])
        count = 1 if way == self._single else self.random.choice([1, 3, 12])
        bodies = [self._body() for _ in range(count)]
        options = [self._options(staged=way == self._staged) for _ in range(count)]
        send, is_safe_to_retry = way(queue, bodies, options)
        fates = self.model.sending([queue, "lake"] if queue == "jobs" else [queue], bodies, options)
        self._unanswered = (fates, send) if is_safe_to_retry else None
        await self._send(fates, send, retry=False)

    async def _send(self, fates, send, retry):
        try:
            self.model.confirmed(fates, await send(retry))
        except (DiskFull, QueueFull, NotFound, OutcomeUnknown) as refusal:
            self.world.stop_if_dead()
            self.world.seen[refusal.code] += 1
            if not retry:
                self.model.refused(fates)
        self._unanswered = None

    def _single(self, queue, bodies, options):
        if self.random.random() < 0.4:
            options[0].dedup_id = bodies[0][:8].decode()
        deletions = self.world.deletions[queue]

        async def send(retry):
            if retry and self.world.deletions[queue] != deletions:
                raise OutcomeUnknown("deleting a queue forgets its dedup ids")
            return [await self.answer(self.session.publish_one(queue, *bodies, *options))]

        return send, options[0].dedup_id

    def _batch(self, queue, bodies, options):
        sequence, first_sent = next(self._sequences), self.world.clocks.seconds

        async def send(retry):
            age_ms = retry and 1 + int(1000 * (self.world.clocks.seconds - first_sent))
            request = RequestId(self.name, sequence, age_ms)
            return format_ids(
                await self.call(self.session.publish, queue, bodies, options, request)
            )

        return send, True

    def _staged(self, queue, bodies, options):
        number = next(self._sequences)

        async def send(retry):
            token = f"stage-{next(self.world.numbers)}"
            await self.call(self.session.stage, token, queue, bodies, options)
            await self.pause()
            await self.call(self.session.commit_stages, [token], self.name.decode(), number)
            return []

        return send, True

    def _body(self):
        length = int(self.random.choice([0, 20, 200, 200, 1500]) * self.random.random())
        return b"%08d" % next(self.world.numbers) + self.random.randbytes(length)

    def _options(self, staged):
        choice = self.random.choice
        return PublishOptions(
            headers=choice([{}, {}, {"é": "1", "b": ""}]),
            key=choice([None, None, "k"]),
            priority=choice([0, 0, 0, 4, 9]),
            delay_ms=choice([0] * 12 + [50, 1500, 10**7]),
            ttl_ms=None if staged else choice([None] * 15 + [800]),
        )


class Worker(Client):
    """It receives with a lease that outlasts a restart, and sometimes uses a stale receipt."""

    def __init__(self, world):
        super().__init__(world)
        self.held = []

    async def act(self):
        if len(self.held) < 5 or self.random.random() < 0.2:
            await self.fetch()
        if self.held and self.random.random() < 0.9:
            await self._settle()

    async def fetch(self):
        choice = self.random.choice
        assurance = self.model.asking(lease_ms := choice([30, 400, 5000, 60_000]))
        poll = self.session.receive(choice(_WORKED), choice([1, 4, 20]), choice([0, 40]), lease_ms)
        for message in unpack(await self.answer(poll)):
            self.held.append(self.model.delivered(message, *assurance))

    async def _settle(self):
        chosen = self.random.sample(self.held, self.random.randint(1, len(self.held)))
        how = self.random.choice(["ack"] * 6 + ["nack", "nack", "release", "reject", "extend"])
        if how == "reject":
            chosen = [each for each in chosen if not each.message.queue.endswith(".dlq")]
        if how != "extend" and self.random.random() < 0.9:
            self.held = [each for each in self.held if each not in chosen]
        delay_ms, to_back = self.random.choice([None, 0, 100]), self.random.random() < 0.3
        arguments = {
            "ack": (),
            "nack": ("it failed", delay_ms, to_back),
            "release": (delay_ms, to_back),
            "reject": ("unwanted",),
            "extend": (self.random.choice([30, 5000]),),
        }[how]
        answered = self.model.settling(how, chosen)
        sent = receipts(each.message for each in chosen)
        lost = await self.call(getattr(self.session, how), sent, *arguments)
        stale = {(lease, at) for lease, start, stop in lost for at in range(start, stop)}
        answered([each for each, (*at, _) in zip(chosen, sent, strict=True) if (*at,) in stale])
        self.world.seen[how] += len(chosen) - len(stale)
        self.world.seen["stale receipts"] += len(stale)


class Subscriber(Worker):
    """It is pushed to, and sometimes drops its connection with messages in hand."""

    async def run(self, broker):
        self._subscribed = False
        await super().run(broker)

    async def fetch(self):
        if self.random.random() < 0.1:
            self.session.close()
            self.session, self._subscribed = self.broker.open_session(), False
        if not self._subscribed:
            choice, session, self._subscribed = self.random.choice, self.session, True

            def accept(batch, cost_bytes):
                self.world.stop_if_dead()
                self.held += map(self.model.delivered, unpack(batch))
                session.sent(cost_bytes)

            session.subscribe(choice(_WORKED), choice([1, 10]), choice([200, 5000]), accept)


class Reader(Client):
    """Spark's part: a claim reads the same until it is acked, and no row is in two."""

    def __init__(self, world):
        super().__init__(world)
        self._done = ClaimId("lake", "spark", 0, 0)
        self._claims = {}  # Of fates, by number.
        self._passed = []  # In the claim that is done.
        self._claimed = set()

    async def act(self):
        self.model.ending(self._passed)
        request = ClaimRequest(self._done, "query", self.random.choice([3, 30]))
        claim = await self.answer(self.session.claim(request, self.random.choice([0, 40])))
        self.model.ended(self._passed)
        if claim:
            id = ClaimId("lake", "spark", claim["epoch"], claim["number"])
            fates = await self._read(id, claim["count"])
            rejected = [each for each in fates if each.name.endswith(b"7")]
            reasons = {each.id: "a bad row" for each in rejected}
            await self.call(self.session.reject_claimed, id, reasons, True)
            self._done, self._passed = id, [each for each in fates if each not in rejected]

    async def _read(self, id, count):
        fates = []
        while len(fates) < count:
            batch = await self.answer(self.session.read_claim(id, len(fates), 7))
            fates += map(self.model.seen, unpack(batch))
        if id.number not in self._claims:
            require(self._claimed.isdisjoint(fates), "a row is in two claims", id)
            self._claimed.update(fates)
            self.world.seen["claims"] += 1
        require(self._claims.setdefault(id.number, fates) == fates, "a claim changed", id)
        return fates


class Operator(Client):
    async def act(self):
        await asyncio.sleep(self.random.expovariate(1 / (4 * self.pause_seconds)))
        choices = [self._compact] * 4 + [self._redrive, self._browse, self._browse, self._purge]
        await self.random.choice(choices)()

    async def _compact(self):
        with suppress(HeadraceError):  # A snapshot that cannot be written is no danger.
            await self.answer(self.session.compact())
            self.world.seen["compactions"] += 1

    async def _redrive(self):
        self.model.redriving(queue := self.random.choice(["jobs", "chores"]))
        with suppress(QueueFull):
            await self.call(self.session.redrive, queue, 10, [], NEVER)

    async def _browse(self):
        state = self.random.choice(["ready", "delayed", "leased", "claimed"])
        batch, _ = await self.answer(self.session.browse(self.random.choice(QUEUES), state, 0, 20))
        for message in unpack(batch):
            self.model.seen(message)

    async def _purge(self):
        def purge():
            outcomes = [self.session.purge("chores.dlq")]
            drop = self.random.choice([self.session.purge, self.session.delete])
            self.world.deletions["chores"] += drop == self.session.delete
            outcomes.append(drop("chores"))
            outcomes.append(self.session.configure("chores", list(SETTINGS["chores"].items())))
            return asyncio.gather(*(each.as_future() for each in outcomes))

        self.world.stop_if_dead()
        doomed = self.model.purging("chores")
        await self.call(purge)
        self.model.ended(doomed)
