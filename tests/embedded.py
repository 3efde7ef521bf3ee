"""A real broker and journal inside the test, on a clock that the test moves."""

import asyncio

from headrace.broker.broker import Broker
from headrace.broker.session import Session
from headrace.client.message import Message
from headrace.core.entities import Now
from headrace.journal.disk import Disk
from headrace.journal.file_store import FileStore


class Embedded:
    def __init__(self, folder, segment_bytes=4096, disk=Disk, limits=None):
        self.folder = folder
        self.now = Now(1_700_000_000_000, 1_000_000)
        self.broker = None
        self._make_store = lambda: FileStore(disk(folder), segment_bytes, min_free_bytes=2**20)
        self._limits = limits
        self._loop = asyncio.new_event_loop()
        self._starts = 0

    def start(self):
        self._starts += 1
        seed = self._starts * (0x9E3779B97F4A7C15 << 60 | 1) % 2**128
        self.broker = Broker(self._make_store(), self._limits, clock=lambda: self.now, seed=seed)
        self._stopping = asyncio.Event()
        started = self._loop.create_future()

        async def serve():
            async with self.broker.running():
                started.set_result(None)
                await self._stopping.wait()

        self._task = self._loop.create_task(serve())
        self.wait(started)
        self.session = Session(self.broker)
        return self

    def stop(self):
        self._stopping.set()
        self._loop.run_until_complete(self._task)

    def crash(self):
        """Stop between two steps, with whatever is unsynced lost."""
        self._task.cancel()
        self._loop.run_until_complete(asyncio.wait([self._task]))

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

        async def call():
            try:
                result = action(*arguments)
                return await result if hasattr(result, "__await__") else result
            finally:
                for _ in range(3):
                    await self.broker.engine.committer.synced()
                    await self.broker.loader.finish_reads()

        return self.wait(call())

    def pass_time(self, milliseconds, wall_milliseconds=None):
        wall = milliseconds if wall_milliseconds is None else wall_milliseconds
        self.now = Now(self.now.wall_ms + wall, self.now.monotonic_ms + milliseconds)
        self.do(lambda: None)

    def publish(self, queue, bodies, options=()):
        return self.do(self.session.publish, queue, bodies, options)

    def receive(self, queue, count=1000, lease_ms=None):
        return unpack(self.do(self.session.receive, queue, count, 0, lease_ms))

    def stats(self, queue):
        return self.do(self.session.stats, queue)

    def browse(self, queue, state="ready", page_size=1000):
        async def pages():
            messages, cursor = [], None
            while cursor != 0:
                batch, cursor = self.session.browse(queue, state, cursor or 0, page_size)
                messages += unpack(await batch)
            return messages

        return self.wait(pages())


def unpack(batch):
    return Message._unpack(batch.encode() if batch else None)


def receipts(messages):
    return [message._receipt() for message in messages]
