"""The event loop, on a thread or greenlet of its own, that keeps subscriptions alive."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from headrace.client.connection import AsyncConnection

T = TypeVar("T")

connections: set[AsyncConnection] = set()
"""Those whose closing tells the broker that this process has gone."""

pid = os.getpid()
"""Kept up to date across forks. It spares a system call for each message."""

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_inherited: list[object] = []


def loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            if _is_under_gevent():
                _start_under_gevent(_loop)
            else:
                threading.Thread(target=_loop.run_forever, name="headrace", daemon=True).start()
        return _loop


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, loop())


def start_thread(work: Callable[[], T]) -> Future[T]:
    """A daemon thread, so that a stuck handler cannot keep the process from exiting."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="headrace-worker", daemon=True).start()
    return outcome


def in_thread(work: Callable[..., T], /, *args: Any, **kwargs: Any) -> asyncio.Future[T]:
    """Like `asyncio.to_thread`, without the executor, which handlers may have filled."""
    call = partial(copy_context().run, work, *args, **kwargs)
    try:
        return asyncio.wrap_future(start_thread(call))
    except RuntimeError:  # The process has no thread to spare, or is exiting.
        done = asyncio.get_running_loop().create_future()
        done.set_result(call())
        return done


def _forget_parent() -> None:
    """A child must not hold its parent's subscriptions open, nor touch their shared poller."""
    global _lock, _loop, pid
    pid = os.getpid()
    if connections:
        placeholder = os.open(os.devnull, os.O_RDWR)
        for connection in connections:
            if connection.usable:
                os.dup2(placeholder, connection.descriptor, inheritable=False)
        os.close(placeholder)
    _inherited.extend([_loop, *connections])  # So that their finalizers do not run here.
    connections.clear()
    _lock, _loop = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_parent)


def _is_under_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def _start_under_gevent(loop: asyncio.AbstractEventLoop) -> None:
    """Run the loop on a greenlet, which shares one thread of the system with all the others.

    asyncio keeps one running loop for each such thread, so the application would take ours for its
    own, and could start none. Ours is therefore the running loop only while its greenlet runs.
    """
    gevent, greenlet = sys.modules["gevent"], sys.modules["greenlet"]
    applications_loop = None

    def run() -> None:
        loop.call_soon(sys.set_asyncgen_hooks, *sys.get_asyncgen_hooks())  # These are shared too.
        asyncio._set_running_loop(None)
        loop.run_forever()

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        nonlocal applications_loop
        origin, target = greenlets
        if target is ours:
            applications_loop = asyncio._get_running_loop()
            asyncio._set_running_loop(loop)
        elif origin is ours:
            asyncio._set_running_loop(applications_loop)
        if earlier:
            earlier(event, greenlets)

    ours = gevent.spawn(run)
    earlier = greenlet.settrace(on_switch)
    # Unlike a thread, a greenlet would live on in a child, and take its parent's messages.
    os.register_at_fork(after_in_child=lambda: ours.kill(block=False))
