import pytest

from tests.upgrades import release


@pytest.fixture(scope="session")
def released():
    """The last release. A test that uses it is slow, since the first use installs it."""
    return release.install()
