"""Redis Streams, by redis-py and hiredis. With `appendfsync always` it syncs before it replies."""

from contextlib import contextmanager

import redis

from bench.processes import HOST, free_port, running, scratch_folder, wait_until


@contextmanager
def start():
    with scratch_folder() as folder, start_in(folder) as contestant:
        # A rewrite of the log would slow Redis, and nothing in it is dead yet.
        contestant.client.config_set("auto-aof-rewrite-percentage", 0)
        contestant.client.xgroup_create("q", "group", mkstream=True)
        yield contestant


@contextmanager
def start_in(folder):
    port = free_port()
    settings = {"port": port, "bind": HOST, "dir": folder, "save": ""}
    settings |= {"appendonly": "yes", "appendfsync": "always"}
    flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    with (
        running("redis-server", *flags, port=port) as process,
        redis.Redis(HOST, port, socket_timeout=300) as client,
    ):
        wait_until(lambda: not client.info("persistence")["loading"])
        yield Redis(process.pid, port, client)


class Redis:
    def __init__(self, pid, port, client):
        self.pid, self.port, self.client = pid, port, client

    def publish(self, batches):
        for bodies in batches:
            pipeline = self.client.pipeline(transaction=False)
            for body in bodies:
                pipeline.xadd("q", {b"body": body})
            pipeline.execute()

    def drain(self, count, batch):
        """Entries are acked and not deleted, which spares Redis the work of freeing them."""
        bodies = []
        while len(bodies) < count:
            [(_, entries)] = self.client.xreadgroup("group", "me", {"q": ">"}, count=batch)
            bodies += [fields[b"body"] for _, fields in entries]
            self.client.xack("q", "group", *[id for id, _ in entries])
        return bodies

    def drain_pipelined(self, count, batch):
        bodies, ids, pipeline = [], [], self.client.pipeline(transaction=False)
        while len(bodies) < count:
            if ids:
                pipeline.xack("q", "group", *ids)
            pipeline.xreadgroup("group", "me", {"q": ">"}, count=batch)
            [(_, entries)] = pipeline.execute()[-1]
            bodies += [fields[b"body"] for _, fields in entries]
            ids = [id for id, _ in entries]
        self.client.xack("q", "group", *ids)
        return bodies

    def send(self, body):
        self.client.xadd("q", {b"body": body})

    def listen(self, acked_together):
        held = []
        while found := self.client.xreadgroup("group", "me", {"q": ">"}, count=100, block=5000):
            [(_, entries)] = found
            yield [fields[b"body"] for _, fields in entries]
            held += [id for id, _ in entries]
            if len(held) >= acked_together:
                self.client.xack("q", "group", *held)
                held.clear()

    def left(self):
        [group] = self.client.xinfo_groups("q")
        return group["lag"] + group["pending"]
