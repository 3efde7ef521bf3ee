"""The worker, run on a thread of the test."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps

import pytest

import headrace
from tests.support import eventually


@pytest.fixture
def worker(broker):
    return headrace.Worker(broker.url, drain_timeout=5)


@pytest.fixture(params=["plain", "async"])
def handler(request, worker, queue):
    """Registers a plain function as it is, or inside a coroutine function."""

    def register(function, **options):
        async def awaited(message):
            function(message)

        worker.handler(queue, **options)(awaited if request.param == "async" else function)

    return register


@contextmanager
def running(worker):
    with ThreadPoolExecutor() as threads:
        run = threads.submit(worker.run)
        try:
            yield
        finally:
            worker.stop()
            run.result(30)


def work_off(worker, client, queue, bodies):
    client.publish_many(queue, bodies)
    with running(worker):
        eventually(lambda: client.stats(queue).depth == 0)
    return client.stats(queue)


def errors(client, queue):
    return [each.headers["headrace-error"] for each in client.browse(queue + ".dlq").messages]


def test_a_return_acks_and_an_exception_nacks_with_its_text(worker, handler, client, queue):
    client.configure(queue, max_attempts=2, backoff=0)
    handler(lambda message: 1 / message.json())
    stats = work_off(worker, client, queue, [b"1", b"0", b"2"])
    assert (stats.acked, stats.retried) == (2, 1)
    assert errors(client, queue) == ["ZeroDivisionError: division by zero"]


def test_a_cancellation_inside_a_handler_is_only_a_failure(worker, handler, client, queue):
    def cancelled(message):
        if message.body == b"cancel":
            raise asyncio.CancelledError

    client.configure(queue, max_attempts=1)
    handler(cancelled)
    assert work_off(worker, client, queue, [b"cancel", b"fine"]).acked == 1
    assert errors(client, queue) == ["RuntimeError: the handler was cancelled"]


def test_a_handler_may_settle_the_message_itself(worker, client, queue, caplog):
    worker.handler(queue)(lambda message: message.reject("unwanted"))
    assert work_off(worker, client, queue, [b"x"]).dead == 1
    assert [(each.levelname, each.message, each.error) for each in caplog.records] == [
        ("ERROR", "message rejected", "unwanted")
    ]


@pytest.mark.parametrize("function", [lambda m: 1 / 0, lambda m: m.nack("no")])
def test_only_the_last_attempt_is_logged_as_an_error(worker, client, queue, caplog, function):
    client.configure(queue, max_attempts=3, backoff=0)
    worker.handler(queue)(function)
    assert work_off(worker, client, queue, [b"x"]).dead == 1
    logged = [(each.attempt, each.levelname) for each in caplog.records]
    assert logged == [(1, "WARNING"), (2, "WARNING"), (3, "ERROR")]


def test_a_handler_busy_in_python_for_many_leases_runs_once(worker, handler, client, queue):
    def spin(message):
        deadline = time.monotonic() + 2.5
        while time.monotonic() < deadline:
            pass

    handler(spin, lease=0.6)
    stats = work_off(worker, client, queue, [b"x"])
    assert (stats.delivered, stats.acked) == (1, 1)


def test_plain_handlers_run_side_by_side_up_to_the_concurrency(worker, client, queue):
    together, leased = threading.Barrier(3, timeout=20), []

    @worker.handler(queue, concurrency=3)
    def meet(message):
        together.wait()
        leased.append(client.stats(queue).leased)
        together.wait()

    assert work_off(worker, client, queue, [b"x"] * 6).retried == 0
    assert leased == [3] * 6


def test_async_handlers_run_side_by_side(worker, client, queue):
    together = asyncio.Barrier(3)
    worker.concurrency = 3

    @worker.handler(queue, timeout=20)
    async def meet(message):
        await together.wait()

    assert work_off(worker, client, queue, [b"x"] * 6).retried == 0


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_handler_that_overruns_its_timeout_is_nacked(worker, client, queue, kind):
    async def hang(message):
        await asyncio.Event().wait()

    def block(message):
        eventually(lambda: client.stats(queue).dead)

    client.configure(queue, max_attempts=1)
    worker.handler(queue, timeout=0.1)(hang if kind == "async" else block)
    assert work_off(worker, client, queue, [b"x"]).acked == 0
    assert errors(client, queue) == ["TimeoutError: the handler ran past its timeout of 0.1 s"]


def test_hooks_surround_the_run_and_each_message(worker, handler, client, queue):
    events = []
    worker.on_startup(lambda: events.append("startup"))

    @worker.on_shutdown
    async def shutdown():
        events.append("shutdown")

    @worker.around_message
    def around(message):
        events.append("before")
        try:
            yield
        except ZeroDivisionError:
            events.append("failed")
            raise

    client.configure(queue, max_attempts=1)
    handler(lambda message: events.append(1 / message.json()))
    assert work_off(worker, client, queue, [b"2", b"0"]).dead == 1
    assert events == ["startup", "before", 0.5, "before", "failed", "shutdown"]


def test_a_handler_and_its_middleware_share_context_variables(worker, handler, client, queue):
    trace, seen = ContextVar("trace", default="none"), []

    @worker.around_message
    def around(message):
        seen.append(trace.get())
        token = trace.set("middleware")
        yield
        seen.append(trace.get())
        trace.reset(token)

    handler(lambda message: trace.set(trace.get() + " and handler"))
    assert work_off(worker, client, queue, [b"a", b"b"]).acked == 2
    assert seen == ["none", "middleware and handler"] * 2


def test_cancelling_run_async_finishes_the_message_in_hand(worker, client, queue):
    async def main():
        run = asyncio.create_task(worker.run_async())

        @worker.handler(queue, prefetch=2)
        async def handle(message):
            run.cancel()
            await asyncio.sleep(0.05)

        await asyncio.wait([run], timeout=30)
        assert run.cancelled()

    client.publish_many(queue, [b"a", b"b"])
    asyncio.run(main())
    stats = client.stats(queue)
    assert (stats.acked, stats.ready, stats.retried) == (1, 1, 0)


def test_stopping_finishes_the_message_in_hand_and_returns_the_rest(worker, handler, client, queue):
    client.publish_many(queue, [b"a", b"b", b"c"])
    handler(lambda message: worker.stop(), prefetch=3)
    worker.run()
    stats = client.stats(queue)
    assert (stats.acked, stats.ready, stats.retried) == (1, 2, 0)


async def coroutine(message):
    await message.reject("it ran")


class Callable:
    async def __call__(self, message):
        await coroutine(message)


async def forgets_to_await(message):
    return coroutine(message)


@pytest.mark.parametrize(
    "function",
    [
        lambda message: coroutine(message),
        wraps(coroutine)(lambda message: coroutine(message)),
        partial(coroutine),
        Callable(),
        partial(Callable()),
        forgets_to_await,
    ],
)
def test_an_async_handler_is_run_however_it_is_wrapped(worker, client, queue, function):
    worker.handler(queue)(function)
    client.configure(queue, max_attempts=1)
    assert work_off(worker, client, queue, [b"x"]).dead == 1
    assert client.browse(queue + ".dlq").messages[0].headers["headrace-reason"] == "it ran"


def generator(message):
    yield


async def async_generator(message):
    yield


@pytest.mark.parametrize("function", [generator, async_generator])
def test_a_handler_whose_body_never_ran_is_not_acked(worker, client, queue, function):
    client.configure(queue, max_attempts=1)
    worker.handler(queue)(function)
    assert work_off(worker, client, queue, [b"x"]).acked == 0
    assert errors(client, queue)[0].startswith("TypeError: the handler returned a ")


def test_mistakes_in_setting_up_are_explained(worker, queue):
    with pytest.raises(headrace.InvalidArgument, match="has no handler"):
        worker.run()
    with pytest.raises(headrace.InvalidArgument, match="name the queue"):
        worker.handler(print)
    worker.handler(queue, concurrency=2, prefetch=1)(print)
    with pytest.raises(headrace.InvalidArgument, match="already has a handler"):
        worker.handler(queue)(print)
    with pytest.raises(headrace.InvalidArgument, match="prefetch at least that"):
        worker.run()
