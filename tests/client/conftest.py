import pytest

from tests.proxy import Proxy
from tests.support import port_of


@pytest.fixture
def proxy(request, broker):
    if request.config.getoption("--on-cluster"):
        pytest.skip("the SDK would go around it, to the owner")
    with Proxy(port_of(broker)) as running:
        yield running
