from contextlib import contextmanager

import headrace
from bench.processes import scratch_folder
from headrace.testing import Broker


@contextmanager
def start(**config):
    with scratch_folder() as folder, Broker(folder, **config) as broker, broker.connect() as client:
        yield Headrace(broker, client)


class Headrace:
    def __init__(self, broker, client):
        self.broker, self.pid, self.client = broker, broker.pid, client
        self.port = int(broker.url.rpartition(":")[2])

    def publish(self, batches):
        for bodies in batches:
            self.client.publish_many("q", bodies)

    def drain(self, count, batch):
        bodies = []
        while len(bodies) < count:
            messages = self.client.receive("q", batch)
            assert messages
            bodies += [each.body for each in messages]
            self.client.ack(messages)
        return bodies

    def drain_pipelined(self, count, batch):
        bodies, messages = [], []
        while len(bodies) < count:
            messages = self.client.receive("q", batch, ack=messages)
            assert messages
            bodies += [each.body for each in messages]
        self.client.ack(messages)
        return bodies

    def work(self, count, prefetch):
        bodies, worker = [], headrace.Worker(self.broker.url)

        @worker.handler("q", prefetch=prefetch)
        def note(message):
            bodies.append(message.body)
            if len(bodies) == count:
                worker.stop()

        worker.run()
        return bodies

    def send(self, body):
        self.client.publish("q", body)

    def listen(self, acked_together):
        held = []
        for message in self.client.subscribe("q", prefetch=10 * acked_together):
            yield [message.body]
            held.append(message)
            if len(held) >= acked_together:
                self.client.ack(held)
                held.clear()

    def left(self):
        return self.client.stats("q").depth
