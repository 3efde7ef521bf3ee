"""Posting to a URL after each put-job. A hook is a hint: it is never waited for, or retried."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, NoReturn

import structlog

log = structlog.get_logger()

_MAX_OWED = 10_000  # Posts to one hook.
_TIMEOUT_SECONDS = 10
_GRACE_SECONDS = 1


class Hook(NamedTuple):
    """A request to send after each job that is put on one queue."""

    name: str
    queue: str
    url: str  # It may hold a secret, so logs give the name.
    data: str
    headers: Sequence[tuple[str, str]]


class Webhooks:
    """Sends each hook's requests in the background, and drops some if it falls far behind."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self._owed = [(hook, asyncio.Queue[None](_MAX_OWED)) for hook in hooks]

    def notify(self, queue: str) -> None:
        for hook, owed in self._owed:
            if hook.queue == queue and not owed.full():
                owed.put_nowait(None)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(_post_each(hook, owed)) for hook, owed in self._owed]
        try:
            yield
            with suppress(TimeoutError):
                async with asyncio.timeout(_GRACE_SECONDS):
                    for _, owed in self._owed:
                        await owed.join()
        finally:
            for task in tasks:
                task.cancel()


async def _post_each(hook: Hook, owed: "asyncio.Queue[None]") -> NoReturn:
    import httpx  # Few brokers have a hook, and it is slow to import.

    for library in ("httpx", "httpcore"):  # They would log the URL.
        logging.getLogger(library).setLevel(logging.WARNING)
    headers = [(name.encode(), value.encode()) for name, value in hook.headers]
    last_problem = ""
    async with await asyncio.to_thread(httpx.AsyncClient, headers=headers, timeout=None) as client:
        while True:
            await owed.get()
            try:
                async with (
                    asyncio.timeout(_TIMEOUT_SECONDS),
                    client.stream("POST", hook.url, content=hook.data) as reply,  # Left unread.
                ):
                    problem = "" if reply.is_success else f"status {reply.status_code}"
            except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
                problem = type(error).__name__
            if problem and problem != last_problem:
                log.warning("a webhook is failing", webhook=hook.name, cause=problem)
            last_problem = problem
            owed.task_done()
