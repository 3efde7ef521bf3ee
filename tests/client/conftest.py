import pytest

from tests.proxy import Proxy
from tests.support import port_of


@pytest.fixture
def proxy(broker):
    with Proxy(port_of(broker)) as running:
        yield running
