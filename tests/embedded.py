"""A real broker and journal inside the test, on a clock that the test moves."""

import asyncio
from contextlib import contextmanager
from functools import partial

import hiredis
import pytest

from headrace.broker.broker import Broker
from headrace.client.message import Message
from headrace.core.entities import Now
from headrace.journal.disk import Disk
from headrace.journal.file_store import FileStore
from headrace.protocols.network.client_socket import ClientSocket
from headrace.protocols.resp import listener
from headrace.protocols.resp.call import ListenerOptions


@pytest.fixture
def embed(request, tmp_path):
    """Starts brokers, on the test's one data folder or database, that end with the test."""
    brokers, defaults = [], {}
    if request.config.getoption("--on-cluster"):
        defaults["make_store"] = request.getfixturevalue("shelf").store

    def start(**options):
        brokers.append(Embedded(tmp_path / "data", **defaults | options))
        return brokers[-1].start()

    yield start
    for each in brokers:
        each.close()


@pytest.fixture
def hr(embed):
    return embed()


class Embedded:
    def __init__(self, folder, segment_bytes=4096, disk=Disk, make_store=None, **options):
        self.folder = folder
        self.now = Now(1_700_000_000_000, 1_000_000)
        self.broker = None
        self._make_store = make_store or (
            lambda: FileStore(disk(folder), segment_bytes, min_free_bytes=2**20)
        )
        self.options = options
        self._loop = asyncio.new_event_loop()
        self._starts = 0

    def start(self):
        self._starts += 1
        seed = self._starts * (0x9E3779B97F4A7C15 << 60 | 1) % 2**128
        self.broker = Broker(self._make_store(), clock=lambda: self.now, seed=seed, **self.options)
        self._stopping = asyncio.Event()
        started = self._loop.create_future()

        async def serve():
            async with self.broker.running():
                started.set_result(None)
                await self._stopping.wait()

        self._task = self._loop.create_task(serve())
        self.wait(started)
        self.session = self.broker.open_session()
        return self

    def stop(self):
        self._stopping.set()
        self._loop.run_until_complete(self._task)

    def crash(self):
        """Stop between two steps, with whatever is unsynced lost."""
        self._task.cancel()
        self._loop.run_until_complete(asyncio.wait([self._task]))

    def restart(self):
        self.crash()
        return self.start()

    def close(self):
        if not self._task.done():
            self.crash()
        self._loop.close()

    def wait(self, awaitable):
        """Raises the broker's own failure if that comes first."""
        future = asyncio.ensure_future(awaitable, loop=self._loop)
        either = asyncio.wait([future, self._task], timeout=60, return_when="FIRST_COMPLETED")
        self._loop.run_until_complete(either)
        if not future.done():
            future.cancel()
            self._task.result()
        return future.result()

    def do(self, action, *arguments):
        """Call the session, wait for any result, then let the broker come to rest."""

        async def settle():
            for _ in range(3):
                await self.broker.engine.committer.synced()
                await self.broker.loader.finish_reads()

        async def call():
            try:
                result = action(*arguments)
                result = await result if hasattr(result, "__await__") else result
            except (Exception, asyncio.CancelledError):  # A closed coroutine may not wait.
                await settle()
                raise
            await settle()
            return result

        return self.wait(call())

    def call(self, method, *arguments):
        return self.do(getattr(self.session, method), *arguments)

    def rest(self):
        self.do(lambda: None)

    def spin(self):
        """Let the broker do all that it can without a sync."""
        for _ in range(20):
            self.wait(asyncio.sleep(0))

    @contextmanager
    def stalled_disk(self):
        store, free = self.broker.engine.store, asyncio.Event()
        append = store.append

        async def append_later(frame):
            await free.wait()
            await append(frame)

        store.append = append_later
        yield
        free.set()
        self.rest()

    def pass_time(self, milliseconds, wall_milliseconds=None):
        wall = milliseconds if wall_milliseconds is None else wall_milliseconds
        self.now = Now(self.now.wall_ms + wall, self.now.monotonic_ms + milliseconds)
        self.rest()

    def configure(self, queue, **settings):
        self.call("configure", queue, [(name, str(value)) for name, value in settings.items()])

    def publish(self, queue, bodies, options=()):
        return self.do(self.session.publish, queue, bodies, options)

    def receive(self, queue, count=1000, lease_ms=None):
        return unpack(self.do(self.session.receive, queue, count, 0, lease_ms))

    def stats(self, queue):
        return self.do(self.session.stats, queue)

    def counts(self, queue):
        """How many are in each state that has any."""
        stats = self.stats(queue).to_map()
        states = ("ready", "delayed", "leased", "claimed", "dead")
        return {state: stats[state] for state in states if stats[state]}

    def browse(self, queue, state="ready", page_size=1000):
        async def pages():
            messages, cursor = [], None
            while cursor != 0:
                batch, cursor = await self.session.browse(queue, state, cursor or 0, page_size)
                messages += unpack(batch)
            return messages

        return self.wait(pages())


class Subscriber:
    def __init__(self, embedded, queue, prefetch, lease_ms=None):
        self.held = []
        self._embedded = embedded
        self._session = embedded.broker.open_session()
        embedded.do(self._session.subscribe, queue, prefetch, lease_ms, self._accept)

    def ack(self, messages):
        self.held = [each for each in self.held if each not in messages]
        assert self._embedded.call("ack", receipts(messages)) == []

    def die(self):
        self._embedded.do(self._session.close)

    def _accept(self, batch, cost_bytes):
        self.held += unpack(batch)
        self._session.sent(cost_bytes)


class Peer:
    """A connection with no socket, so that a test sees the very step in which bytes leave."""

    def __init__(self, embedded, connect=None):
        """It speaks RESP, unless `connect` makes another kind."""
        connect = connect or partial(listener.connect, embedded.broker, ListenerOptions(), None)
        self.received = b""
        self.reading = True
        self.closed = False
        self._embedded = embedded
        self._connection = ClientSocket(embedded.broker.buffers, connect)
        self._connection.connection_made(self)

    def send(self, *commands):
        self.send_bytes(b"".join(hiredis.pack_command(tuple(each.split())) for each in commands))

    def send_bytes(self, data):
        self._step(lambda: self.arrive(data))

    def arrive(self, data):
        """For a test that is running on the loop."""
        self._connection.data_received(data)

    def stop_sending(self):
        self._step(lambda: self._connection.eof_received() or self.close())

    def _step(self, action):
        async def step():
            action()

        self._embedded.wait(step())

    # The transport

    def write(self, data):
        self.received += data

    def close(self):
        self.closed = True
        self._connection.connection_lost(None)

    write_eof = close

    def can_write_eof(self):
        return True

    def is_closing(self):
        return self.closed

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def get_extra_info(self, name):
        return None


def unpack(batch):
    return Message._unpack(batch.encode() if batch else None)


def receipts(messages):
    return [message._receipt() for message in messages]
