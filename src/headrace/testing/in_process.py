"""Listing and running a worker's jobs inside a unit test."""

import asyncio
import math
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from headrace.client.message import AsyncMessage, LeasedMessage, StoredMessage
from headrace.client.values import Duration, seconds
from headrace.errors import HeadraceError
from headrace.tasks.job import Job
from headrace.tasks.outbox import Relay
from headrace.tasks.task import Task
from headrace.tasks.worker import Worker
from headrace.worker.failure_log import Failure
from headrace.worker.handler import Handler
from headrace.worker.retries import Retries
from headrace.worker.task_headers import TASK_HEADER, job_id_of

_LEASE = "1d"  # Nothing renews it, and a test may stop in a debugger.
_MAX_RUNS = 10_000


@dataclass(frozen=True, slots=True)
class WaitingJob:
    """A job that is ready or delayed."""

    job: Job[Any]
    task: Task[..., Any]
    arguments: dict[str, Any]
    key: str | None
    priority: int
    due_at: datetime | None


class InProcess:
    """While it is entered, the worker's tasks and clients use an empty broker in this process.

    Nothing runs until `drain`, which calls each task or handler on the test's own thread.
    """

    def __init__(self, worker: Worker, *, relay: object = None) -> None:
        """`relay` is the test's database, as `Worker.relay` takes it.

        The worker's own relays are left alone, since they would move real jobs to this broker.
        """
        self._worker = worker
        self._relay = None if relay is None else Relay(relay)

    def __enter__(self) -> Self:
        from headrace.testing.embedded_broker import EmbeddedBroker  # It loads the server's code.

        worker = self._worker
        with ExitStack() as stack:
            self._broker = broker = EmbeddedBroker()
            stack.callback(broker.close)
            stack.enter_context(worker._using_clients(broker.client, broker.async_client))
            self._client = broker.client
            self._client._run(worker._configure_queues(worker._all_handlers()))
            self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
            stack.callback(self._runner.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def waiting(self, task: Task[..., Any] | None = None) -> list[WaitingJob]:
        """The jobs of this task, or of all, in the order in which they were published."""
        self._flush_outbox()
        messages = [each for queue in self._worker._tasks for each in self._waiting_on(queue)]
        found = []
        for message in sorted(messages, key=lambda each: each.id):
            own = self._worker._tasks[message.queue].get(message.headers.get(TASK_HEADER, ""))
            if own and (task is None or task._definition is own._definition):
                job = own.job(job_id_of(message))
                arguments = own._definition.signature.decode_arguments(message.body)
                found.append(
                    WaitingJob(job, own, arguments, message.key, message.priority, message.due_at)
                )
        return found

    def drain(self, within: Duration | None = None, *, raises: bool = True) -> None:
        """Run jobs, and those that they enqueue, until none is left. Delays take no time.

        With `within`, the broker's clock moves on by just so much, and later jobs stay waiting.
        What a task raises is raised here. With `raises=False` it is retried as in a worker.
        """
        for handler, messages in self._deliveries(within):
            with self._attempt(handler, messages, raises) as given:
                rest = handler.function(given)
                while isinstance(rest, Coroutine):
                    rest = self._runner.run(rest, context=copy_context())

    async def adrain(self, within: Duration | None = None, *, raises: bool = True) -> None:
        """`drain` for an async test, on whose event loop the async tasks then run."""
        for handler, messages in self._deliveries(within):
            with self._attempt(handler, messages, raises) as given:
                rest = handler.function(given)
                while isinstance(rest, Coroutine):
                    rest = await rest

    def _deliveries(self, within: Duration | None) -> Iterator[tuple[Handler, list[Any]]]:
        handlers = self._worker._all_handlers().values()
        seconds_left, runs = math.inf if within is None else seconds(within, "within"), 0
        while runs < _MAX_RUNS:
            self._flush_outbox()
            earlier_runs = runs
            for handler in handlers:
                if messages := self._client.receive(handler.queue, handler.batch or 1, 0, _LEASE):
                    runs += 1
                    yield handler, messages
            if runs == earlier_runs:
                if not seconds_left or (within is None and not self._has_jobs_to_come()):
                    return
                if (skipped := self._broker.skip_to_next_alarm(seconds_left)) is None:
                    return
                seconds_left = max(0, seconds_left - skipped)
        raise HeadraceError(
            f"jobs still come after {_MAX_RUNS:,} runs; if one enqueues itself, pass within="
        )

    @contextmanager
    def _attempt(self, handler: Handler, messages: list[Any], raises: bool) -> Iterator[Any]:
        given = messages if handler.batch else messages[0]
        if handler.is_async and handler.queue not in self._worker._tasks:
            for message in messages:
                message.__class__ = AsyncMessage
                message._delivery.client = self._broker.async_client
        try:
            with ExitStack() as stack:
                for around in self._worker._generators_for(given):
                    stack.enter_context(around(given))
                yield given
        except Exception as error:
            text = Failure(error, is_excused=False).nack_text
            for message in _unsettled(messages):
                retries = handler.retries_for(message) if handler.retries_for else Retries()
                verb, *options = retries.after_failure(message, text)
                self._client._run(verb(message, *options))
            if raises:
                raise
        else:
            self._client.ack(_unsettled(messages))

    def _flush_outbox(self) -> None:
        if self._relay:
            self._relay.flush(self._client)

    def _has_jobs_to_come(self) -> bool:
        queues = map(self._client.stats, self._worker._all_handlers())
        return any(not each.paused and each.ready + each.delayed for each in queues)

    def _waiting_on(self, queue: str) -> Iterator[StoredMessage]:
        for state in ("ready", "delayed"):
            cursor: str | None = "0"
            while cursor:
                page = self._client.browse(queue, state, cursor=cursor)
                yield from page.messages
                cursor = page.cursor


def _unsettled(messages: list[LeasedMessage]) -> list[LeasedMessage]:
    return [each for each in messages if not each._settled]
