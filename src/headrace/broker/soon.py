"""Results that come at once, unless the work is long or a cluster has to ask a shard."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

Soon: TypeAlias = T | asyncio.Future[T]
"""A plain result must wait for the session's sync before it leaves. A future's is durable."""

_running: set[asyncio.Task[Any]] = set()  # The event loop alone does not keep a task alive.


def start(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """It runs to its end even if nobody keeps the task."""
    _running.add(task := asyncio.create_task(work))
    task.add_done_callback(_running.remove)
    return task


async def outcome(result: Soon[T]) -> T:
    """For a result that does not leave the broker."""
    return await result if isinstance(result, asyncio.Future) else result


def fulfil(answer: asyncio.Future[T], result: T) -> bool:
    """Returns False if it was too late."""
    if answer.done():
        return False
    answer.set_result(result)
    return True


def fail(answer: asyncio.Future[Any], cause: BaseException) -> None:
    if not answer.done():
        answer.set_exception(cause)
        answer.exception()  # Nobody need be waiting any more.


def relay(work: asyncio.Future[T]) -> asyncio.Future[T]:
    """Its outcome, in a future that can be cancelled or ignored without touching the work."""
    answer: asyncio.Future[T] = work.get_loop().create_future()
    work.add_done_callback(partial(pass_on, answer))
    return answer


def pass_on(answer: asyncio.Future[T], done: asyncio.Future[T]) -> None:
    if done.cancelled():
        answer.cancel()
    elif error := done.exception():
        fail(answer, error)
    else:
        fulfil(answer, done.result())
