"""`headrace serve` as an operator's script starts it."""

import json
import os
import subprocess
import tempfile

import headrace
from tests.clients import with_key
from tests.support import HEADRACE, eventually

_FREE_PORTS = {f"HEADRACE_{name}_ADDR": "127.0.0.1:0" for name in ("RESP", "HTTP", "GRPC")}


class Served:
    def __init__(self, folder, arguments, variables):
        """Every listener is on a free port, unless its variable is given as empty."""
        self._log = tempfile.NamedTemporaryFile("a+", dir=folder, suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*HEADRACE, "serve", "--stop-with-stdin", *map(str, arguments)],
            cwd=folder,
            env={**os.environ, **_FREE_PORTS, **{k: str(v) for k, v in variables.items()}},
            stdin=subprocess.PIPE,
            stderr=self._log,
        )

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def events(self, name):
        lines = [line for line in self.log.splitlines(keepends=True) if line.endswith("}\n")]
        return [each for each in map(json.loads, lines) if each["event"].startswith(name)]

    def await_ready(self):
        eventually(lambda: self.events("ready") or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        [self.ready] = self.events("ready")
        self.url, self.http_url, self.grpc_addr = map(
            self.ready.get, ("url", "http_url", "grpc_addr")
        )
        return self

    def connect(self, key=""):
        return headrace.connect(with_key(self.url, key))

    def kill(self):
        self.process.kill()
        self.process.communicate()
