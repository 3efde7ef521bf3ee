"""The worker, run on a thread of the test."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial, wraps

import pytest
from asgiref.sync import async_to_sync, sync_to_async

import headrace
from headrace.testing import Broker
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


def in_a_thread(function):
    async def handle(message):
        await asyncio.to_thread(function, message)

    return handle


def without_await(function):
    async def handle(message):
        function(message)

    return handle


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("wrap", [sync_to_async, in_a_thread, without_await])
def test_a_refusal_that_is_not_awaited_takes_effect(worker, client, queue, wrap):
    def refuse(message):
        match message.body:
            case b"reject":
                message.reject("unwanted")
            case b"nack":
                message.nack("failed")
            case b"release":
                message.release(3600)

    client.configure(queue, max_attempts=1)
    client.publish_many(queue, ["reject", "nack", "release"])
    worker.handler(queue)(wrap(refuse))
    with running(worker):
        eventually(lambda: (stats := client.stats(queue)).ready + stats.leased == 0)
    stats = client.stats(queue)
    assert (stats.acked, stats.dead, stats.delayed) == (0, 2, 1)


@pytest.mark.filterwarnings("error")
def test_a_thread_may_still_await_a_refusal(worker, client, queue):
    worker.handler(queue)(sync_to_async(lambda message: async_to_sync(message.reject)("no")))
    assert work_off(worker, client, queue, [b"x"]).dead == 1
    assert client.browse(queue + ".dlq").messages[0].headers["headrace-reason"] == "no"


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_refusal_that_fails_is_not_followed_by_an_ack(worker, handler, client, queue):
    def refuse(message):
        with suppress(headrace.InvalidArgument):
            message.nack(delay=-1)

    client.configure(queue, max_attempts=1)
    handler(refuse)
    assert work_off(worker, client, queue, [b"x"]).acked == 0
    assert errors(client, queue)[0].startswith("InvalidArgument: ")


def test_a_worker_settles_although_the_broker_takes_no_more_connections():
    together, runs = threading.Barrier(4, timeout=20), []

    def handle(message):
        runs.append(message.body)
        together.wait()
        message.extend(2)
        if message.body == b"reject":
            message.reject()
        assert message.body != b"raise"

    with Broker(max_connections=12) as broker, broker.connect() as client, ExitStack() as stack:
        client.configure("q", lease=2, max_attempts=1)
        worker = headrace.Worker(broker.url)
        worker.handler("q", concurrency=4)(handle)
        stack.enter_context(running(worker))
        eventually(lambda: client.consumers("q"))
        with suppress(headrace.LimitReached):  # A silent connection would give way to a newcomer.
            for _ in range(12):
                stack.enter_context(broker.connect())
        with pytest.raises(headrace.LimitReached):
            broker.connect()
        client.publish_many("q", ["fine", "reject", "reject", "raise"])
        eventually(lambda: client.stats("q").depth == 0)
        reasons = [each.headers["headrace-reason"] for each in client.browse("q.dlq").messages]
        assert (client.stats("q").acked, reasons.count("max_attempts"), len(runs)) == (1, 1, 4)


def test_one_queues_threads_do_not_use_up_anothers(worker, client, queue):
    busy, finish = queue + "-busy", threading.Event()
    worker.handler(busy, concurrency=40)(in_a_thread(lambda message: finish.wait(30)))
    worker.handler(queue, timeout=3)(in_a_thread(lambda message: None))
    client.configure(queue, max_attempts=1)
    client.publish_many(busy, [b"x"] * 40)
    with running(worker):
        eventually(lambda: client.stats(busy).leased == 40)
        client.publish(queue, b"x")
        eventually(lambda: client.stats(queue).depth == 0)
        finish.set()
    assert client.stats(queue).acked == 1


@pytest.mark.slow
@pytest.mark.parametrize("blocked_seconds", [2.4, 4], ids=["cancelled", "abandoned"])
def test_a_timeout_that_another_handler_caused_spends_no_attempt(
    worker, client, queue, caplog, blocked_seconds
):
    blocking, began = queue + "-blocking", asyncio.Event()

    @worker.handler(blocking)
    async def block(message):
        await began.wait()
        time.sleep(blocked_seconds)

    @worker.handler(queue, timeout=2)
    async def handle(message):
        began.set()
        for _ in range(5):
            await asyncio.sleep(0.01)

    client.configure(queue, max_attempts=1)
    client.publish(blocking, b"x")
    assert work_off(worker, client, queue, [b"x"]).acked == 1
    [record] = caplog.records
    assert f"the handler of {blocking!r} blocked the event loop" in record.error


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("wrap", [lambda function: function, in_a_thread], ids=["plain", "async"])
def test_what_is_unfinished_at_the_drain_timeout_spends_no_attempt(
    worker, client, queue, wrap, count
):
    began, finish = [], threading.Event()
    client.configure(queue, max_attempts=1)
    client.publish_many(queue, [b"x"] * count)
    worker.drain_timeout = 0.05
    worker.handler(queue, concurrency=count)(wrap(lambda each: (began.append(1), finish.wait(30))))
    with running(worker):
        eventually(lambda: len(began) == count)
    finish.set()
    stats = client.stats(queue)
    assert (stats.ready, stats.retried, stats.dead) == (count, 0, 0)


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
