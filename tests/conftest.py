import itertools
import os
import subprocess

import pytest
from hypothesis import HealthCheck, settings

from headrace.testing import Broker

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("HEADRACE_")]:
    del os.environ[name]

_numbers = itertools.count()


@pytest.fixture(scope="session")
def broker():
    """Shared by the tests that only need a queue of their own."""
    with Broker() as running:
        yield running
        assert '"level": "error"' not in running.log


@pytest.fixture
def own_broker():
    """For tests that stop it, or look at all of it."""
    with Broker() as running:
        yield running


@pytest.fixture
def client(broker):
    with broker.connect() as connected:
        yield connected


@pytest.fixture
def queue():
    return f"queue-{next(_numbers)}"


@pytest.fixture
def spawn():
    """Starts processes that end with the test."""
    processes = []

    def start(command, **options):
        processes.append(subprocess.Popen([str(word) for word in command], **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
