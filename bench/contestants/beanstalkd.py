"""beanstalkd with `-f 0`, which syncs before every reply, by greenstalk. Neither has batches."""

from contextlib import contextmanager

import greenstalk

from bench.processes import HOST, free_port, running, scratch_folder


@contextmanager
def start():
    port = free_port()
    with (
        scratch_folder() as folder,
        running("beanstalkd", "-l", HOST, "-p", port, "-b", folder, "-f", 0, port=port),
        greenstalk.Client((HOST, port), encoding=None) as client,
    ):
        yield Beanstalkd(client)


class Beanstalkd:
    def __init__(self, client):
        self._client = client

    def publish(self, batches):
        for bodies in batches:
            for body in bodies:
                self._client.put(body)

    def drain(self, count, batch):
        bodies = []
        for _ in range(count):
            job = self._client.reserve(timeout=0)
            bodies.append(job.body)
            self._client.delete(job)
        return bodies

    def left(self):
        stats = self._client.stats()
        return stats["current-jobs-ready"] + stats["current-jobs-reserved"]
