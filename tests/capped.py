"""A broker process that the kernel holds to a cap on memory. It needs Linux."""

import os
import re
import resource
from pathlib import Path

from headrace.testing import Broker

CAP_BYTES = 2**30  # Of its heap and its threads' stacks, used or not.


class CappedBroker(Broker):
    def start(self):
        super().start()
        resource.prlimit(self.pid, resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        return self

    def peak_mb(self):
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6

    def cpu_seconds(self):
        return cpu_seconds(self.pid)


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def allow_connections():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
