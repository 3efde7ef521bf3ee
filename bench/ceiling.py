"""How far each path is from what the disk alone, or its transport alone, can do."""

import os
import time
from functools import partial

from bench import empty_servers, queue, web
from bench.contestants import headrace
from bench.processes import HOST, redis_benchmark, scratch_folder
from bench.report import Target, compare, heading
from bench.workload import BATCH, BODY, LARGE, SMALL, numbered, publish_rate


def syncs_per_second(size, count, overwrite=False):
    """Overwriting is the quicker, since the file's size need not be synced too."""
    data = b"x" * size
    with scratch_folder() as folder, (folder / "file").open("wb", buffering=0) as file:
        if overwrite:
            for _ in range(count):
                file.write(bytes(size))
            os.fsync(file.fileno())
            file.seek(0)
        began = time.perf_counter()
        for _ in range(count):
            file.write(data)
            getattr(os, "fdatasync", os.fsync)(file.fileno())
        return count / (time.perf_counter() - began)


def batches(size, count):
    with headrace.start() as contestant:
        return publish_rate(contestant, numbered(count * BATCH, size))


def disk_batches(size, count):
    return BATCH * syncs_per_second(BATCH * size, count)


def empty_resp(*load):
    with empty_servers.start("resp") as port:
        return redis_benchmark(port, *load, "PUBLISH", "q", BODY.decode())


def empty_http(version):
    with empty_servers.start("http") as port:
        return web.post(f"http://{HOST}:{port}", version)


def run(rounds):
    row = partial(compare, target=Target(), rounds=rounds)
    heading("Beside writing and syncing the same bytes", "the disk")
    row(
        "Receive and ack one at a time: two syncs",
        partial(queue.one_at_a_time, headrace),
        lambda: syncs_per_second(4096, 4000, overwrite=True) / 2,
    )
    for load in [(SMALL, 400), (LARGE, 30)]:
        work = f"Publish in {BATCH}s, {load[0]:,} bytes each"
        row(work, partial(batches, *load), partial(disk_batches, *load))

    heading("Beside a Python server that stores nothing", "empty")
    for load in [(50, 1, 100_000), (8, 100, 600_000)]:
        work = "RESP, {} connections, {} deep".format(*load)
        row(work, partial(queue.plain_publish, headrace, *load), partial(empty_resp, *load))
    row("HTTP/1.1", partial(web.our_http, "HTTP/1.1"), partial(empty_http, "HTTP/1.1"))
