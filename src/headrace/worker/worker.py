"""What a `Worker` is without tasks: registering handlers and hooks, and running them."""

import _thread
import asyncio
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import (
    AsyncExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
    nullcontext,
)
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from headrace.client import background_loop
from headrace.client.async_client import AsyncClient, connect_async
from headrace.client.blocking_client import Client
from headrace.client.values import Duration, seconds
from headrace.errors import HeadraceError, InvalidArgument
from headrace.worker import hooks, tracing
from headrace.worker.attempt import Around, Attempt
from headrace.worker.crash_suspects import Suspects
from headrace.worker.handler import Handler
from headrace.worker.handler_pool import HandlerPool
from headrace.worker.health import Health
from headrace.worker.process import Process, signals_handled_by
from headrace.worker.stuck_handlers import MAX_STUCK, Stuck, StuckHandlers

if TYPE_CHECKING:  # It needs msgspec, and `import headrace` must work on Spark's executors.
    from headrace.worker.children.fork_server import ForkServer

_MIN_SHUTDOWN_SECONDS = 10.0  # For the `on_shutdown` functions, however short the drain timeout.

F = TypeVar("F", bound=Callable[..., Any])
G = TypeVar("G", bound=Callable[[Any], Iterator[object]])


class _Plan(NamedTuple):
    """What one run of a worker serves."""

    handlers: list[Handler]
    fork_server: "ForkServer | None"


class BaseWorker:
    """The public `Worker` adds tasks to this, through `_all_handlers` and `_prepared`."""

    _has_other_work = False  # Whether it is worth running even with no handler.

    def __init__(
        self,
        url: str | None = None,
        *,
        concurrency: int = 1,
        drain_timeout: Duration = 30,
        label: str = "",
        queues: Iterable[str] | str | None = None,
        health_addr: str | None = None,
    ) -> None:
        """`concurrency` applies to each handler that does not name its own.

        With `queues`, a list or text like `"a,b"`, only their handlers run. With `health_addr`,
        the worker serves `/healthz`, `/readyz` and `/metrics` there.
        """
        self.url = url
        self.concurrency = concurrency
        self.drain_timeout = drain_timeout
        self.label = label
        self.queues = queues
        self.health_addr = health_addr
        self._is_child = False
        self._handlers: dict[str, Handler] = {}
        self._startup: list[hooks.Hook] = []
        self._shutdown: list[hooks.Hook] = []
        self._around: list[Around] = []
        self._pools: list[HandlerPool] = []
        self._stop_requested = False
        self._wake: Callable[[], object] = lambda: None
        self._error: BaseException | None = None

    @property
    def url(self) -> str | None:
        return self._url

    @url.setter
    def url(self, url: str | None) -> None:
        self._url = url
        self._client: Client | None = None
        self._async_client: AsyncClient | None = None

    @property
    def client(self) -> Client:
        """A client of the worker's broker, for any thread or process. It connects when used."""
        if self._client is None:
            self._client = Client(self.url, label=self.label)
        return self._client

    @property
    def async_client(self) -> AsyncClient:
        """The same for async code, on any event loop."""
        if self._async_client is None:
            self._async_client = AsyncClient(self.url, label=self.label)
        return self._async_client

    @property
    def is_child(self) -> bool:
        """Whether this is one of the processes that a handler's `processes` asked for."""
        return self._is_child

    def handler(
        self,
        queue: str,
        *,
        concurrency: int | None = None,
        prefetch: int | None = None,
        timeout: Duration | None = 1800,
        lease: Duration | None = None,
        processes: int | None = None,
        max_messages_per_process: int | None = None,
        batch: int | None = None,
        linger: Duration = 0,
    ) -> Callable[[F], F]:
        """Call a plain or async function with each message of a queue.

        The message is acked when it returns and nacked when it raises, unless it has settled the
        message itself. The lease is renewed until then, or until `timeout`, which is a nack too.

        With `processes`, it runs in that many children, and one that crashes or times out is
        replaced. With `batch`, it is given a list of up to that many messages, the first of which
        has waited at most `linger` for the others.
        """
        if not isinstance(queue, str):
            raise InvalidArgument('name the queue, as in @worker.handler("orders")')

        def register(function: F) -> F:
            if queue in self._handlers:
                raise InvalidArgument(f"queue {queue!r} already has a handler")
            limit = None if timeout is None else seconds(timeout, "timeout")
            self._handlers[queue] = Handler(
                queue,
                function,
                concurrency,
                prefetch,
                limit,
                lease,
                processes=processes,
                max_messages_per_process=max_messages_per_process,
                batch=batch,
                linger=seconds(linger, "linger"),
            )
            return function

        return register

    def on_startup(self, function: F) -> F:
        """Call a plain or async function before the first message, here and in each child."""
        self._startup.append(function)
        return function

    def on_shutdown(self, function: F) -> F:
        """Call a plain or async function after the last message, here and in each child."""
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
        process, drain_timeout = Process(), seconds(self.drain_timeout, "drain_timeout")
        is_main = threading.current_thread() is threading.main_thread()

        def end(status: int = 0) -> None:
            if is_main:
                process.end(status, drain_timeout)
            self.stop()

        with self._planned() as plan, signals_handled_by(end) if is_main else nullcontext():
            work = self._run(plan, process.allow, give_up=lambda: end(1))
            process.run(work, survive_exits=lambda: self._has_used_loop)

    async def run_async(self) -> None:
        """`run` on the current event loop, leaving signals and the process alone."""
        with self._planned() as plan:
            await self._run(plan, lambda seconds: None, self.stop)

    def stop(self) -> None:
        """Safe from any thread, and from a handler."""
        self._stop_requested = True
        for pool in self._pools:
            pool.begin_no_more()
        self._wake()

    def _all_handlers(self) -> dict[str, Handler]:
        """By queue."""
        return self._handlers

    @asynccontextmanager
    async def _prepared(self, client: AsyncClient, queues: list[str]) -> AsyncIterator[None]:
        """Entered after the `on_startup` functions, and left after the last message."""
        yield

    @contextmanager
    def _planned(self) -> Iterator[_Plan]:
        """Enter it before any thread is started, since it may fork."""
        self._check_can_run()
        handlers = _select(self._all_handlers(), self.queues)
        forked = [each for each in handlers if each.processes]
        with closing(self._fork_server(forked)) if forked else nullcontext() as fork_server:
            yield _Plan(handlers, fork_server)

    def _fork_server(self, handlers: list[Handler]) -> "ForkServer":
        from headrace.worker.children.fork_server import ForkServer, Inheritance
        from headrace.worker.children.handler_host import Application, HandlerHost

        def be_child(handler: Handler, given: Inheritance) -> None:
            self._is_child = True
            HandlerHost(handler, application, given).run()

        application = Application(
            self._startup,
            self._shutdown,
            self._generators_for,
            client=lambda: self.client,
            is_stopping=lambda: self._stop_requested,
        )
        return ForkServer({each.queue: partial(be_child, each) for each in handlers})

    def _generators_for(self, given: Any) -> list[Around]:
        return tracing.around(given) + self._around

    def _check_can_run(self) -> None:
        if not (self._all_handlers() or self._has_other_work):
            raise InvalidArgument(
                'the worker has no handler; add one with @worker.handler("queue")'
            )
        if not inspect.isbuiltin(_thread.start_new_thread):
            raise HeadraceError(
                "a worker cannot run under green threads, where one handler could stall the rest "
                "and its timeout; leave out monkey.patch_all(), or consume with client.subscribe"
            )

    async def _run(
        self, plan: _Plan, allow: Callable[[float], None], give_up: Callable[[], None]
    ) -> None:
        def fail(error: BaseException) -> None:
            self._error = error
            (give_up if isinstance(error, Stuck) else self.stop)()

        stopping = asyncio.Event()
        self._wake = lambda: background_loop.loop().call_soon_threadsafe(stopping.set)
        self._error = None
        try:
            if not self._stop_requested:
                await self._work(plan, stopping, StuckHandlers(self._attempts, fail), allow)
            if self._error:
                raise self._error
        finally:
            self._pools, self._stop_requested, self._wake = [], False, lambda: None

    async def _work(
        self,
        plan: _Plan,
        stopping: asyncio.Event,
        stuck_handlers: StuckHandlers,
        allow: Callable[[float], None],
    ) -> None:
        drain_timeout = seconds(self.drain_timeout, "drain_timeout")
        shutdown_seconds = max(drain_timeout, _MIN_SHUTDOWN_SECONDS)
        concurrency = sum(max(1, each.concurrency or self.concurrency) for each in plan.handlers)

        def pool_for(handler: Handler) -> HandlerPool:
            common = (handler, self.concurrency, client, stuck_handlers)
            if not (handler.processes and plan.fork_server):
                return HandlerPool(*common, self._generators_for)
            from headrace.worker.children.pool import ChildPool

            return ChildPool(*common, plan.fork_server, shutdown_seconds, self.stop)

        async with AsyncExitStack() as stack:
            _size_default_executor(concurrency)  # First, since connecting may use it.
            client = await stack.enter_async_context(connect_async(self.url, label=self.label))
            pools = self._pools = [pool_for(handler) for handler in plan.handlers]
            health = self._serve_health(stack, pools)
            await hooks.call_all(self._startup)
            stack.push_async_callback(hooks.call_all, self._shutdown)
            stack.callback(allow, shutdown_seconds)
            if plan.fork_server:
                stack.push_async_callback(_until_children_exit, pools)
                stack.callback(allow, shutdown_seconds + _MIN_SHUTDOWN_SECONDS)
            stack.callback(stuck_handlers.close)
            await stack.enter_async_context(self._prepared(client, [each.queue for each in pools]))
            serving = background_loop.submit(
                _serve(pools, copy_context(), stuck_handlers, health, stopping, drain_timeout)
            )
            serving.add_done_callback(lambda _: allow(0))  # The loop may be blocked.
            await self._wait_for(serving)

    def _serve_health(self, stack: AsyncExitStack, pools: list[HandlerPool]) -> Health | None:
        if self.health_addr is None:
            return None
        from headrace.worker import health_server, metrics  # Only now, since they load libraries.

        health = Health(pools, is_stopping=lambda: self._stop_requested)
        stack.enter_context(health_server.serving(self.health_addr, health, metrics.Metrics(pools)))
        return health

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

    def _attempts(self) -> list[Attempt]:
        return [attempt for pool in self._pools for attempt in pool.attempts()]


def _select(handlers: dict[str, Handler], queues: Iterable[str] | str | None) -> list[Handler]:
    if queues is None:
        return list(handlers.values())
    given = queues.split(",") if isinstance(queues, str) else queues
    names = dict.fromkeys(filter(None, map(str.strip, given)))
    known = f"the worker's queues are {', '.join(sorted(handlers)) or 'none'}"
    if not names:
        raise InvalidArgument(f"queues names no queue; {known}")
    if unknown := [name for name in names if name not in handlers]:
        raise InvalidArgument(f"nothing handles {', '.join(map(repr, unknown))}; {known}")
    return [handlers[name] for name in names]


async def _serve(
    pools: list[HandlerPool],
    context: Context,
    stuck_handlers: StuckHandlers,
    health: Health | None,
    stopping: asyncio.Event,
    drain_timeout: float,
) -> None:
    """This runs on the background loop, so that a handler cannot hold up the drain."""
    suspects = Suspects(pools)
    watchers: list[asyncio.Task[Any]] = []
    measuring = asyncio.create_task(stuck_handlers.measure_blocking())
    try:
        for pool in pools:
            await pool.start(context)
        watchers.append(asyncio.create_task(suspects.run()))
        if health:
            watchers.append(asyncio.create_task(health.watch()))
        await stopping.wait()
    finally:
        for watcher in watchers:
            watcher.cancel()
        await asyncio.gather(*[pool.drain(drain_timeout) for pool in pools])
        measuring.cancel()


async def _until_children_exit(pools: list[HandlerPool]) -> None:
    waits = [each.until_children_exit() for each in pools]
    await asyncio.gather(*map(asyncio.wrap_future, map(background_loop.submit, waits)))


def _size_default_executor(concurrency: int) -> None:
    """Let every handler be in `asyncio.to_thread` at once. An executor in use is left alone."""
    loop = asyncio.get_running_loop()
    if getattr(loop, "_default_executor", "unknown") is None:
        loop.set_default_executor(ThreadPoolExecutor(concurrency + MAX_STUCK, "asyncio"))
