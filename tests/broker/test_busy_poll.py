"""The loop polls only while requests follow hard on replies, and then only for a moment."""

import asyncio
from types import SimpleNamespace

import pytest

from headrace.protocols.network import busy_poll as module


@pytest.fixture
def world(monkeypatch):
    world = SimpleNamespace(now=0.0, scheduled=[])
    loop = SimpleNamespace(call_soon=world.scheduled.append)
    monkeypatch.setattr(module, "perf_counter", lambda: world.now)
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: loop)
    world.busy_poller = module.BusyPoller(soon_ms=1)
    return world


def polls_while_the_client_thinks(world, microseconds):
    polls = 0
    world.busy_poller.replied()
    for _ in range(microseconds // 100):
        world.now += 100e-6
        if world.scheduled:
            polls += 1
            world.scheduled.pop()()
    world.busy_poller.heard()
    while world.scheduled:
        world.scheduled.pop()()
    return polls


def test_a_quick_client_is_waited_for_once_it_has_shown_that_it_is(world):
    assert [polls_while_the_client_thinks(world, 200) for _ in range(10)] == [0] * 8 + [2, 2]


def test_a_pause_ends_the_polling(world):
    for _ in range(10):
        polls_while_the_client_thinks(world, 200)
    assert polls_while_the_client_thinks(world, 1_000_000) in (10, 11)
    assert polls_while_the_client_thinks(world, 200) == 0


def test_a_client_that_works_between_its_requests_costs_nothing(world):
    assert not any(polls_while_the_client_thinks(world, gap) for gap in [100, 2000] * 20)
