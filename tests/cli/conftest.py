from functools import partial

import pytest

from tests import support


@pytest.fixture
def succeed(broker):
    return partial(support.succeed, url=broker.url)


@pytest.fixture
def fail(broker):
    return partial(support.fail, url=broker.url)
