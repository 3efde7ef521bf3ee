"""Handlers for queues, and the process that runs them."""

import asyncio
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Any, TypeVar

from headrace.client.async_client import connect_async
from headrace.client.blocking_client import connect
from headrace.client.crew import Around, Crew, Handler
from headrace.client.values import Duration, seconds
from headrace.errors import InvalidArgument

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
        self._crews: list[Crew] = []
        self._stop_requested = False
        self._wake: Callable[[], object] = lambda: None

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
        """Work until `stop`, SIGTERM or SIGINT. Then finish the messages in hand."""

        async def with_signals() -> None:
            if threading.current_thread() is threading.main_thread():
                loop = asyncio.get_running_loop()
                for number in (signal.SIGTERM, signal.SIGINT):
                    loop.add_signal_handler(number, self._on_signal, number)
            await self.run_async()

        asyncio.run(with_signals())

    async def run_async(self) -> None:
        """`run` on the current event loop, leaving signals alone."""
        if not self._handlers:
            raise InvalidArgument(
                'the worker has no handler; add one with @worker.handler("queue")'
            )
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        self._wake = lambda: loop.call_soon_threadsafe(stopping.set)
        try:
            if not self._stop_requested:
                await self._work(stopping)
        finally:
            self._crews, self._stop_requested, self._wake = [], False, lambda: None

    def stop(self) -> None:
        """Safe from any thread, and from a handler."""
        self._stop_requested = True
        for crew in self._crews:
            crew.begin_no_more()
        self._wake()

    async def _work(self, stopping: asyncio.Event) -> None:
        async with AsyncExitStack() as stack:
            async_client = await stack.enter_async_context(
                connect_async(self.url, label=self.label)
            )
            client = stack.enter_context(connect(self.url, label=self.label))
            crews = self._crews = [
                Crew(handler, self.concurrency, self._around, client, async_client, self.stop)
                for handler in self._handlers.values()
            ]
            await _call_all(self._startup)
            stack.push_async_callback(_call_all, self._shutdown)
            try:
                for crew in crews:
                    await crew.start()
                await stopping.wait()
            finally:
                timeout = seconds(self.drain_timeout, "drain_timeout")
                await asyncio.gather(*[crew.drain(timeout) for crew in crews])

    def _on_signal(self, number: int) -> None:
        if self._stop_requested:  # A second signal ends the process at once.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.stop()


async def _call_all(hooks: list[Callable[[], Any]]) -> None:
    for hook in hooks:
        if inspect.isawaitable(result := hook()):
            await result
