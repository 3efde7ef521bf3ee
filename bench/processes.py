"""Starting servers and load generators, on loopback and in folders of their own."""

import csv
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

HOST = "127.0.0.1"
PATH = os.pathsep.join(
    [str(Path(__file__).parent.parent / ".peers/bin"), os.environ["PATH"], "/usr/sbin"]
)


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(*command, port, **variables):
    """Yields the process once it listens. All that it has started is killed with it."""
    with tempfile.TemporaryFile("w+") as log:
        env = {**os.environ, "PATH": PATH, **{name: str(each) for name, each in variables.items()}}
        words = list(map(str, command))
        process = subprocess.Popen(words, env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            wait_until(lambda: process.poll() is not None or _listens(port))
            if process.poll() is not None:
                log.seek(0)
                raise RuntimeError(f"{words[0]} did not start: {log.read()}")
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory(prefix="headrace-bench-") as folder:
        yield Path(folder)
    os.sync()  # Or the next contestant's syncs would pay for what this one left unwritten.


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.005)


def resident_mb(pid):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) * 1024 / 1e6


def redis_benchmark(port, connections, depth, count, *command):
    """Requests a second."""
    flags = ["-h", HOST, "-p", port, "-c", connections, "-P", depth, "-n", count, "--csv"]
    words = ["redis-benchmark", *map(str, [*flags, *command])]
    output = subprocess.run(words, capture_output=True, text=True, check=True, timeout=900).stdout
    return float(next(csv.DictReader(output.splitlines()))["rps"])


def h2load(url, body, connections, count, *flags):
    """Requests a second, with one at a time on each connection."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(body)
        file.flush()
        words = ["h2load", "-c", connections, "-n", count, "-d", file.name, *flags, url]
        output = subprocess.check_output(list(map(str, words)), text=True, timeout=300)
    assert f"{count} succeeded" in output, output
    return float(re.search(r"finished in .*?, ([\d.]+) req/s", output)[1])


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
