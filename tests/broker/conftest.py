import pytest

from tests.broker.raw import Raw


@pytest.fixture
def dial(broker):
    """Opens connections that end with the test."""
    connections = []

    def connect(to=broker):
        connections.append(Raw(to))
        return connections[-1]

    yield connect
    for each in connections:
        each.socket.close()


@pytest.fixture
def say(dial):
    connection = dial()
    assert connection("HELLO 3")["proto"] == 3
    return connection
