"""Results that a broker on its own has at once, and a cluster's only after asking a shard."""

import asyncio
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

Soon: TypeAlias = T | asyncio.Future[T]
"""A plain result must wait for the session's sync before it leaves. A future's is durable."""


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

    def pass_on(_: object) -> None:
        if work.cancelled():
            answer.cancel()
        elif error := work.exception():
            fail(answer, error)
        else:
            fulfil(answer, work.result())

    work.add_done_callback(pass_on)
    return answer
