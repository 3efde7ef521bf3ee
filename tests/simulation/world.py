"""One run: a real broker and journal, random clients, and a series of disasters, from one seed."""

import asyncio
import errno
import gc
import itertools
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from random import Random
from unittest import mock

from headrace.broker.broker import Broker
from headrace.core.entities import Now
from headrace.core.views import queue_views
from headrace.errors import Damaged, HeadraceError
from headrace.journal import file_header, segment
from headrace.journal.disk_reserve import RESERVE_NAME
from headrace.journal.file_store import FileStore
from headrace.journal.store import StoreError
from headrace.maintenance import new_folder
from headrace.maintenance.verify_backup_repair import Maintenance
from tests.embedded import unpack
from tests.simulation import clients
from tests.simulation.drive import STEPS, Drive, Halted, os_error
from tests.simulation.loop import Loop
from tests.simulation.model import Model, Violation, require

_MIN_FREE_BYTES = 2**16
_RESERVE_BYTES = [2**11, 2**14, 16 * 2**20]  # The small ones run out.
_MAX_WALL_STEPS = 10  # So that no dead letter reaches its 30 days.
_FRAMES_PER_CHECK = 32  # Invariants are checked this often, since that reads the whole state.
_ENDINGS = ("acked", "dead_lettered", "redriven", "expired", "purged")
_STATES = ("ready", "delayed", "leased", "claimed")


@contextmanager
def collecting_by_hand():
    """asyncio reports a dropped error when it is collected, so the seed must decide when."""
    gc.disable()
    gc.freeze()  # What exists already is not looked through again and again.
    try:
        yield
    finally:
        gc.unfreeze()
        gc.enable()


class Clocks:
    def __init__(self, loop, random):
        self.forward_steps = 0
        self.backward_steps = 0
        self.steps = 0
        self._wall_peak_ms = 0
        self._loop, self._random = loop, random
        self._wall_offset, self._monotonic_offset = 1_700_000_000, 1000
        self._work_seconds = random.choice([0, 0, 0.0002, 0.002])

    @property
    def seconds(self):
        return self._loop.seconds

    @property
    def wall_travel(self):
        """How far the wall clock has gone forward, however far it has also gone back."""
        return self.seconds + self.forward_steps

    @property
    def wall_ms(self):
        return int(1000 * (self.seconds + self._wall_offset))

    @property
    def wall_peak_ms(self):
        return max(self._wall_peak_ms, self.wall_ms)

    def read(self):
        self._loop.seconds += self._work_seconds * self._random.random() ** 4
        offsets = self._wall_offset, self._monotonic_offset
        return Now(*(int(1000 * (self.seconds + offset)) for offset in offsets))

    def step_wall(self):
        if self.steps < _MAX_WALL_STEPS:
            self.move_wall(self._random.choice([-86_400, -1, 1, 86_400]))

    def move_wall(self, seconds):
        self._wall_peak_ms = self.wall_peak_ms
        self._wall_offset += seconds
        self.forward_steps += max(0, seconds)
        self.backward_steps += max(0, -seconds)
        self.steps += 1

    def stop(self):
        now = self.read()
        self.read = lambda: now

    def reboot(self):
        self._monotonic_offset = self._random.randrange(1, 100) - self.seconds


class World:
    LIVES = (3, 12)  # The fewest and the most.
    EVENTS = ("step the clock", "fill the disk", "free the disk", "back up", "run short")
    PACES_SECONDS = (0.002, 0.02, 0.2)
    LIFE_PACES = (3, 10, 30)  # How long a life lasts, unless it is cut short.

    def __init__(self, seed, skipped_sync=None, segment_bytes=None):
        self.random = random = Random(seed)
        self.loop = Loop()
        self.clocks = Clocks(self.loop, random)
        self.drive = Drive(random, skipped_sync)
        self.deletions = Counter()  # By queue.
        self.seen = self.drive.seen  # What happened how often, to show that runs reach far.
        self.numbers = itertools.count()
        self.pace_seconds = random.choice(self.PACES_SECONDS)
        self._skipped_sync = skipped_sync
        self._segment_bytes = segment_bytes or random.choice([600, 4096, 20_000])
        self.populate()
        self._reserve_bytes = random.choice(_RESERVE_BYTES)
        self._kept_aside = {}
        self._failures = []

    def populate(self):
        """Choose the model, the settings that each life begins with, and the clients."""
        self.model, self.settings = Model(self.clocks), clients.SETTINGS
        kinds = [clients.Publisher, clients.Worker, clients.Subscriber]
        kinds += self.random.choices(kinds, k=self.random.randrange(4))
        self.clients = [kind(self) for kind in (*kinds, clients.Reader, clients.Operator)]

    def run(self):
        with self.installed():
            for _ in range(self.random.randint(*self.LIVES)):
                self._live_and_die()
            self.drive.capacity_bytes = 2**40
            self.perform(self.final_audit())
        return self

    @contextmanager
    def installed(self):
        """Small pages and blocks, so that a few dozen messages cross them."""
        self.loop.set_exception_handler(self._unhandled)
        log = mock.Mock(warning=self._warned, error=self._warned)
        with (
            mock.patch("headrace.core.index.queue_index.PAGE_SLOTS", 16),
            mock.patch("headrace.core.rules.publishing.BLOCK_MESSAGES", 5),
            mock.patch("headrace.journal.snapshot_file.CHUNK_BYTES", 700),
            mock.patch("headrace.journal.disk_reserve._RESERVE_BYTES", self._reserve_bytes),
            mock.patch("headrace.journal.file_store.log", log),
            mock.patch("headrace.journal.disk_reserve.log", log),
            mock.patch("headrace.broker.broker.log", log),
            mock.patch("headrace.broker.compactor.log", log),
            mock.patch("headrace.broker.dispatcher.log", log),
            mock.patch("headrace.broker.key_reader.log", log),
            collecting_by_hand(),
        ):
            yield

    def perform(self, work):
        """Run to the end, and then end every task that is left."""
        try:
            return self.loop.run_until_complete(work)
        finally:
            while tasks := asyncio.all_tasks(self.loop):
                self._mount.alive = False
                for task in sorted(tasks, key=lambda each: int(each.get_name().partition("-")[2])):
                    task.cancel()
                self.loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
            gc.collect()
            if self._failures:
                raise self._failures[0]

    def mount(self):
        """For the broker's next life."""
        self._mount, self._death = self.drive.mount(), self.loop.create_future()
        return self._mount

    def stop_if_dead(self):
        if not self._mount.alive:
            raise Halted

    def maintenance(self, drive):
        return Maintenance(drive.mount(), self.clocks.read, self.random.getrandbits(128))

    @asynccontextmanager
    async def serving(self, mount):
        store = FileStore(mount, self._segment_bytes, _MIN_FREE_BYTES, self.random.getrandbits)
        broker = Broker(store, clock=self.clocks.read, seed=self.random.getrandbits(128))
        self.watch(broker.engine, mount)
        async with broker.running():
            broker.engine.state.check_invariants()
            yield broker

    async def holdings(self, broker):
        """All that a broker holds, looked up in one step."""
        session, pages = broker.open_session(), []

        def browse(queue, state, cursor=0):
            """The next cursor comes from the view, since awaiting the page would take a step."""
            pages.append(session.browse(queue, state, cursor, 10_000))
            if cursor := queue_views.browse(broker.engine.state, queue, state, cursor, 10_000)[1]:
                browse(queue, state, cursor)

        for queue in sorted(broker.engine.state.queues):
            stats = broker.engine.apply(queue_views.stats, queue)
            depth, ended = (sum(map(stats.to_map().get, keys)) for keys in (_STATES, _ENDINGS))
            require(stats.published + stats.moved_in == depth + ended, "bad counters", stats)
            for each in _STATES:
                if getattr(stats, each):
                    browse(queue, each)
        return [message for page in pages for message in unpack((await page)[0])]

    # One life of the broker

    def _live_and_die(self):
        random, drive = self.random, self.drive
        self.mount().is_broker = True
        self._disk_failed = False
        if random.random() < 0.1:
            self._run_short()
        drive.sync_seconds = random.choice([0.0002, 0.0002, 0.003, 0.05])
        fate = random.choice(["power cut"] * 4 + ["kill"] * 3 + ["disk error"] * 2 + ["stop"])
        if drive.has_unsynced_journal() and random.random() < 0.5:
            fate = "glimpse"  # Clients see what recovery found, and then the power fails.
        elif fate != "stop":
            drive.before_step = self._ambush(partial(self._strike, fate))
        self.perform(self._live(fate))
        drive.before_step = lambda step, name: None
        drive.before_use = lambda use: None
        self._mount.alive = False
        if fate in ("power cut", "glimpse") or random.random() < 0.2:
            drive.cut_power()
            self.clocks.reboot()
            self.seen["power cuts"] += 1
        self.loop.seconds += random.choice([0.01, 0.01, 1, 100])
        if random.random() < 0.1:
            self.clocks.step_wall()
        if random.random() < 0.4:
            drive.capacity_bytes = 2**40
        self._check_folder()

    def _ambush(self, strike):
        """At some step of one kind, so that rare steps are hit as often as common ones."""
        wanted = self.random.choice([*STEPS, "sync", "sync_folder"])
        reach = self.random.choice([4, 9, 100 if wanted in ("write", "sync") else 4])
        countdown = itertools.count(self.random.randrange(reach), -1)

        def before_step(step, name):
            if step == wanted and next(countdown) == 0:
                strike(step)

        return before_step

    def _strike(self, fate, step):
        self.seen[f"{fate} at a {step}"] += 1
        if fate == "disk error":
            self._disk_failed = True
            raise os_error(errno.EIO)
        self._die()

    def _die(self):
        self._mount.alive = False
        if not self._death.done():
            self._death.set_result(None)

    def _fail(self, error):
        if error and not isinstance(error, Halted):
            self._failures.append(error)
        self._die()

    def _unhandled(self, loop, context):
        """A halted task is reported whenever it is collected, so that must change nothing."""
        if not isinstance(error := context.get("exception"), Halted):
            self._fail(error or Violation(context["message"]))

    async def _live(self, fate):
        serving = asyncio.ensure_future(self._serve(fate))
        serving.add_done_callback(
            lambda task: self._fail(not task.cancelled() and task.exception())
        )
        await self._death

    async def _serve(self, fate):
        try:
            async with self.serving(self._mount) as broker:
                self.model.restarted()
                await self._use(broker, fate)
                if fate != "stop":
                    self._die()
                    self.stop_if_dead()
        except StoreError:
            self.stop_if_dead()
            if not self._disk_failed:
                raise
        except BaseException as error:
            if self._mount.alive or isinstance(error, Violation):
                raise

    async def _use(self, broker, fate):
        random, session = self.random, broker.open_session()
        if fate == "glimpse" or random.random() < 0.6:
            self.drive.before_use = lambda use: None
            messages = await self.holdings(broker)
            self.stop_if_dead()
            self.model.audit(messages)
        if fate == "glimpse" or random.random() < 0.1:
            return
        for queue, settings in self.settings.items():
            session.configure(queue, list(settings.items()))
        users = [client.run(broker) for client in self.clients]
        tasks = [
            asyncio.ensure_future(each) for each in (*users, self._meddle(broker.engine.store))
        ]
        for task in tasks:
            task.add_done_callback(lambda it: it.cancelled() or self._fail(it.exception()))
        await asyncio.sleep(self.pace_seconds * random.choice(self.LIFE_PACES))
        for task in tasks:
            task.cancel()

    async def _meddle(self, store):
        random, drive = self.random, self.drive
        while True:
            await asyncio.sleep(random.expovariate(1 / (8 * self.pace_seconds)))
            event = random.choice(self.EVENTS)
            if event == "step the clock":
                self.clocks.step_wall()
            elif event == "free the disk":
                drive.capacity_bytes = 2**40
            elif event == "back up":
                await self._back_up()
            elif event == "run short":
                self._run_short(reads=random.random() < 0.5)
            elif event == "fill the disk":
                if (reserve := drive.files.get(RESERVE_NAME)) and random.random() < 0.3:
                    reserve.allocated_bytes = min(reserve.allocated_bytes, 100)  # It was spent.
                drive.capacity_bytes = drive.used_bytes() + random.choice([0, 300, 2**16 + 3000])
                if store.shortage == "disk_full":  # It has asked for room once, and will not again.
                    self._free_the_disk_later()

    def _run_short(self, reads=False):
        """For a while, some of the tries to open a file fail, or else some of the reads."""
        random = self.random
        failing, number = ("read", errno.ENOMEM) if reads else ("open", errno.EMFILE)
        until = self.clocks.seconds + random.choice([1, 10]) * self.pace_seconds
        share = random.choice([0.3, 1])

        def before_use(use):
            if use == failing and self.clocks.seconds < until and random.random() < share:
                raise os_error(number)

        self.drive.before_use = before_use

    def _make_room_later(self):
        """The broker has nothing left to give up, so somebody else must free some space."""
        reserve = self.drive.files.get(RESERVE_NAME)
        require(not (reserve and reserve.unfreed_bytes), "it waits for room that it could have")
        self._free_the_disk_later()

    def _free_the_disk_later(self):
        free = partial(setattr, self.drive, "capacity_bytes", 2**40)
        self.loop.call_later(self.random.choice([1, 5, 50]) * self.pace_seconds, free)

    def _warned(self, event, kept_as=None, **fields):
        require("damaged" not in event, event, fields)
        if isinstance(error := fields.get("exc_info"), Exception):
            self._fail(error)
        shortages = "waiting", "postponed", "left unreadable", "could not read keys"
        if event.startswith(shortages) or "no room" in event:
            self.seen[event] += 1
        if event == "waiting for room on the disk":
            self._make_room_later()
        if kept_as and self._mount.drive is self.drive:
            name = kept_as.rpartition("/")[2]
            if name in self.drive.files:
                self._kept_aside[name] = bytes(self.drive.files[name].cached)
                self.seen["torn tails"] += 1

    # Checks

    def watch(self, engine, mount):
        """The invariants hold between rules, and a rule that refuses has changed nothing."""
        state, apply, frames = engine.state, engine.apply, itertools.count(1)

        def check_now_and_then():
            if next(frames) % _FRAMES_PER_CHECK == 0:
                state.check_invariants()
                self.seen["checks of invariants"] += 1

        def fingerprint():
            return state.output.size_bytes, state.depth, state.next_serial, len(state.leases)

        def watched(state, rule, arguments, keywords):
            before = fingerprint()
            try:
                return rule(state, *arguments, **keywords)
            except HeadraceError as refusal:
                self.seen["refused rules"] += 1
                if fingerprint() != before:
                    self._fail(Violation(f"a refused rule changed the state: {refusal!r}"))
                raise

        engine.before_seal.append(check_now_and_then)
        engine.apply = lambda rule, *args, **keywords: apply(watched, rule, args, keywords)

    def _check_folder(self):
        contents = self.drive.contents()
        for name, data in self._kept_aside.items():
            require(contents.get(name) == data, "a tail that was kept aside is lost", name)
        segments = sorted(name for name in contents if segment.start_of(name) is not None)
        if segments and self.random.random() < 0.2:
            report = self.perform(self.maintenance(self.drive).verify())
            require(not report.damage and not report.lost, "verify found damage", report)
        newest = contents.pop(segments[-1]) if len(segments) > 1 else b""
        if newest[file_header.SIZE :].strip(b"\0") and self.random.random() < 0.5:
            self.perform(self._expect_refusal(Drive(self.random).holding(contents)))

    async def _expect_refusal(self, drive):
        try:
            async with self.serving(drive.mount()):
                pass
        except Damaged:
            return
        raise Violation("the loss of the newest segment went unnoticed")

    async def _back_up(self):
        """The copy's own power is cut when it is done, or before."""
        copy = Drive(self.random, self._skipped_sync)
        mount = copy.mount()
        ambush = self._ambush(lambda step: setattr(mount, "alive", False))

        def before_step(step, name):
            """Chance would seldom pick the one step at which the marker has just been removed."""
            ambush(step, name)
            if dies_at_the_end and copy.files and new_folder.MARKER not in copy.files:
                mount.alive = False

        dies_at_the_end = self.random.random() < 0.3
        copy.before_step = before_step
        since = self.model.moment()
        try:
            report = await self.maintenance(self.drive).backup(mount)
            require(not report.damage, "a backup found damage", report)
        except Halted:
            pass
        until = self.model.moment()
        copy.before_step = lambda step, name: None
        copy.cut_power()
        if mount.alive or (copy.files and new_folder.MARKER not in copy.files):
            require(new_folder.MARKER not in copy.files, "a finished backup is marked incomplete")
            async with self.serving(copy.mount()) as broker:
                self.model.check(await self.holdings(broker), since, until)
            self.seen["backups"] += 1

    async def final_audit(self):
        async with self.serving(self.mount()) as broker:
            self.model.audit(await self.holdings(broker))
        self.seen["messages"] += len(self.model.fates)
