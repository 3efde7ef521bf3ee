"""NATS JetStream on files, by nats-py on uvloop. It confirms before it syncs."""

import asyncio
from contextlib import contextmanager

import nats
import uvloop
from nats.js.api import AckPolicy, ConsumerConfig

from bench.processes import HOST, free_port, running, scratch_folder


@contextmanager
def start():
    port = free_port()
    with (
        scratch_folder() as folder,
        running("nats-server", "-js", "-sd", folder, "-a", HOST, "-p", port, port=port),
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        connection = runner.run(nats.connect(f"nats://{HOST}:{port}", pending_size=2**26))
        try:
            yield Nats(runner.run, connection.jetstream())
        finally:
            runner.run(connection.close())


class Nats:
    def __init__(self, run, stream):
        self._run, self._stream = run, stream
        run(stream.add_stream(name="q", subjects=["q"]))
        # So one ack settles all before it. Acked messages stay, which spares NATS some work.
        config = ConsumerConfig(ack_policy=AckPolicy.ALL)
        self._consumer = run(stream.pull_subscribe("q", "me", config=config))

    def publish(self, batches):
        async def publish():
            for bodies in batches:
                confirms = [await self._stream.publish_async("q", body) for body in bodies]
                await self._stream.publish_async_completed()
                assert all(each.result().seq for each in confirms)

        self._run(publish())

    def drain(self, count, batch):
        async def drain():
            bodies = []
            while len(bodies) < count:
                messages = await self._consumer.fetch(min(batch, count - len(bodies)))
                bodies += [each.data for each in messages]
                await messages[-1].ack()
            return bodies

        return self._run(drain())

    work = drain

    def left(self):
        found = self._run(self._consumer.consumer_info())
        return found.num_pending + found.num_ack_pending
