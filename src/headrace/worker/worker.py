"""The public `Worker`: registering handlers and hooks, and running them from start to stop."""

import _thread
import asyncio
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager, nullcontext
from contextvars import Context, copy_context
from typing import Any, TypeVar

from headrace.client import background_loop
from headrace.client.async_client import connect_async
from headrace.client.values import Duration, seconds
from headrace.errors import HeadraceError, InvalidArgument
from headrace.worker.attempt import Around, Attempt
from headrace.worker.crash_suspects import Suspects
from headrace.worker.handler import Handler
from headrace.worker.handler_pool import HandlerPool
from headrace.worker.process import Process, signals_handled_by
from headrace.worker.stuck_handlers import MAX_STUCK, Stuck, StuckHandlers

_MIN_SHUTDOWN_SECONDS = 10.0  # For the `on_shutdown` functions, however short the drain timeout.
_DJANGO_SWITCH = "DJANGO_ALLOW_ASYNC_UNSAFE"
_SWITCHED_BY_US = "during a worker's hook"

F = TypeVar("F", bound=Callable[..., Any])
G = TypeVar("G", bound=Callable[[Any], Iterator[object]])


class Worker:
    """Run it with `headrace worker module:name`, or call `run`."""

    def __init__(
        self,
        url: str | None = None,
        *,
        concurrency: int = 1,
        drain_timeout: Duration = 30,
        label: str = "",
    ) -> None:
        """`concurrency` applies to each handler that does not name its own."""
        self.url = url
        self.concurrency = concurrency
        self.drain_timeout = drain_timeout
        self.label = label
        self._handlers: dict[str, Handler] = {}
        self._startup: list[Callable[[], Any]] = []
        self._shutdown: list[Callable[[], Any]] = []
        self._around: list[Around] = []
        self._pools: list[HandlerPool] = []
        self._stop_requested = False
        self._wake: Callable[[], object] = lambda: None
        self._error: BaseException | None = None

    def handler(
        self,
        queue: str,
        *,
        concurrency: int | None = None,
        prefetch: int | None = None,
        timeout: Duration | None = 1800,
        lease: Duration | None = None,
    ) -> Callable[[F], F]:
        """Call a plain or async function with each message of a queue.

        The message is acked when it returns and nacked when it raises, unless it has settled the
        message itself. The lease is renewed until then, or until `timeout`, which is a nack too.
        """
        if not isinstance(queue, str):
            raise InvalidArgument('name the queue, as in @worker.handler("orders")')

        def register(function: F) -> F:
            if queue in self._handlers:
                raise InvalidArgument(f"queue {queue!r} already has a handler")
            limit = None if timeout is None else seconds(timeout, "timeout")
            self._handlers[queue] = Handler(queue, function, concurrency, prefetch, limit, lease)
            return function

        return register

    def on_startup(self, function: F) -> F:
        """Call a plain or async function before the first message."""
        self._startup.append(function)
        return function

    def on_shutdown(self, function: F) -> F:
        """Call a plain or async function after the last message."""
        self._shutdown.append(function)
        return function

    def around_message(self, generator: G) -> G:
        """Wrap every handler in a generator that takes the message and yields once."""
        yields: bool = inspect.isgeneratorfunction(generator)
        if not yields:
            raise InvalidArgument("around_message takes a plain (not async) function that yields")
        self._around.append(contextmanager(generator))
        return generator

    def run(self) -> None:
        """Work until `stop`, SIGTERM, SIGINT or SIGHUP. Then finish the messages in hand."""
        self._check_can_run()
        process, drain_timeout = Process(), seconds(self.drain_timeout, "drain_timeout")
        is_main = threading.current_thread() is threading.main_thread()

        def end(status: int = 0) -> None:
            if is_main:
                process.end(status, drain_timeout)
            self.stop()

        with signals_handled_by(end) if is_main else nullcontext():
            work = self._run(process.allow, give_up=lambda: end(1))
            process.run(work, survive_exits=lambda: self._has_used_loop)

    async def run_async(self) -> None:
        """`run` on the current event loop, leaving signals and the process alone."""
        self._check_can_run()
        await self._run(lambda seconds: None, self.stop)

    def stop(self) -> None:
        """Safe from any thread, and from a handler."""
        self._stop_requested = True
        for pool in self._pools:
            pool.begin_no_more()
        self._wake()

    def _check_can_run(self) -> None:
        if not self._handlers:
            raise InvalidArgument(
                'the worker has no handler; add one with @worker.handler("queue")'
            )
        if not inspect.isbuiltin(_thread.start_new_thread):
            raise HeadraceError(
                "a worker cannot run under green threads, where one handler could stall the rest "
                "and its timeout; leave out monkey.patch_all(), or consume with client.subscribe"
            )

    async def _run(self, allow: Callable[[float], None], give_up: Callable[[], None]) -> None:
        def fail(error: BaseException) -> None:
            self._error = error
            (give_up if isinstance(error, Stuck) else self.stop)()

        stopping = asyncio.Event()
        self._wake = lambda: background_loop.loop().call_soon_threadsafe(stopping.set)
        self._error = None
        try:
            if not self._stop_requested:
                await self._work(stopping, StuckHandlers(self._attempts, fail), allow)
            if self._error:
                raise self._error
        finally:
            self._pools, self._stop_requested, self._wake = [], False, lambda: None

    async def _work(
        self, stopping: asyncio.Event, stuck_handlers: StuckHandlers, allow: Callable[[float], None]
    ) -> None:
        drain_timeout = seconds(self.drain_timeout, "drain_timeout")
        async with AsyncExitStack() as stack:
            _size_default_executor(self._total_concurrency())  # First, since connecting may use it.
            client = await stack.enter_async_context(connect_async(self.url, label=self.label))
            pools = self._pools = [
                HandlerPool(handler, self.concurrency, self._around, client, stuck_handlers)
                for handler in self._handlers.values()
            ]
            await _call_all(self._startup)
            stack.push_async_callback(_call_all, self._shutdown)
            stack.callback(allow, max(drain_timeout, _MIN_SHUTDOWN_SECONDS))
            stack.callback(stuck_handlers.close)
            serving = background_loop.submit(
                _serve(pools, stuck_handlers, copy_context(), stopping, drain_timeout)
            )
            serving.add_done_callback(lambda _: allow(0))  # The loop may be blocked.
            await self._wait_for(serving)

    async def _wait_for(self, serving: Future[None]) -> None:
        """If the wait is cancelled, the worker still drains."""
        drained = asyncio.wrap_future(serving)
        try:
            await asyncio.wait([drained])
        finally:
            self.stop()
            await asyncio.shield(drained)

    @property
    def _has_used_loop(self) -> bool:
        return any(pool.invoker.uses_loop for pool in self._pools)

    def _total_concurrency(self) -> int:
        return sum(max(1, each.concurrency or self.concurrency) for each in self._handlers.values())

    def _attempts(self) -> list[Attempt]:
        return [attempt for pool in self._pools for attempt in pool.attempts()]


async def _serve(
    pools: list[HandlerPool],
    stuck_handlers: StuckHandlers,
    context: Context,
    stopping: asyncio.Event,
    drain_timeout: float,
) -> None:
    """This runs on the background loop, so that a handler cannot hold up the drain."""
    suspects, isolating = Suspects(pools), None
    measuring = asyncio.create_task(stuck_handlers.measure_blocking())
    try:
        for pool in pools:
            await pool.start(context)
        isolating = asyncio.create_task(suspects.run())
        await stopping.wait()
    finally:
        if isolating:
            isolating.cancel()
        await asyncio.gather(*[pool.drain(drain_timeout) for pool in pools])
        measuring.cancel()


def _size_default_executor(concurrency: int) -> None:
    """Let every handler be in `asyncio.to_thread` at once. An executor in use is left alone."""
    loop = asyncio.get_running_loop()
    if getattr(loop, "_default_executor", "unknown") is None:
        loop.set_default_executor(ThreadPoolExecutor(concurrency + MAX_STUCK, "asyncio"))


async def _call_all(hooks: list[Callable[[], Any]]) -> None:
    for hook in hooks:
        with _allowing_djangos_database():
            result = hook()
        if inspect.isawaitable(result):
            await result


@contextmanager
def _allowing_djangos_database() -> Iterator[None]:
    """Django refuses blocking calls on an event loop, but a plain hook is meant to block it.

    The hook cannot move to a thread, since it may need the running loop or set a signal handler.
    """
    has_django = "django" in sys.modules or importlib.util.find_spec("django")
    if has_django:
        os.environ.setdefault(_DJANGO_SWITCH, _SWITCHED_BY_US)
    try:
        yield
    finally:
        if os.environ.get(_DJANGO_SWITCH) == _SWITCHED_BY_US:  # Any other value is the app's own.
            os.environ.pop(_DJANGO_SWITCH, None)
