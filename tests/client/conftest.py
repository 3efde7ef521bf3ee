import pytest

from tests.client.proxy import Proxy


@pytest.fixture
def proxy(broker):
    with Proxy(broker) as running:
        yield running
