"""The pools of connections on which operations run, with each command retried as needed."""

import asyncio
import math
import os
import time
from collections import deque
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

from headrace.client.connection import AsyncConnection, Connection
from headrace.client.protocol import Attempts, Command, Endpoint, Operation, Producer, resume
from headrace.client.routing import RoutingTable
from headrace.errors import HeadraceError, OutcomeUnknown, Unavailable
from headrace.wire.address import Address

T = TypeVar("T")
C = TypeVar("C", Connection, AsyncConnection)

_MAX_ASYNC_CALLS = 64  # In flight at once, long polls aside. The rest wait their turn.
_MAX_IDLE_SLOTS = _MAX_ASYNC_CALLS  # So that a burst of waits does not keep the broker's places.


class _PoolSlot(Producer, Generic[C]):
    """What one command borrows: a producer's numbering, and a connection to each broker used."""

    def __init__(self) -> None:
        super().__init__()
        self.connections: dict[Address, C] = {}

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()

    def ready_connection(self, routing: RoutingTable, command: Command) -> C | None:
        address = routing.best(command.words)
        connection = self.connections.get(address) if address else None
        return connection if connection and connection.usable and not routing.is_stale else None


class _PoolSlots(Generic[C]):
    """The idle slots of a pool. It has no lock, which a fork could leave held."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._idle: deque[_PoolSlot[C]] = deque()  # Its ends are atomic.
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._drop_idle()

    def check_open(self) -> None:
        if self._closed:
            raise HeadraceError("this client is closed")

    def _borrow(self) -> _PoolSlot[C]:
        self.check_open()
        try:
            return self._idle.pop()
        except IndexError:
            return _PoolSlot()

    def _give_back(self, slot: _PoolSlot[C]) -> None:
        if len(self._idle) < _MAX_IDLE_SLOTS:
            self._idle.append(slot)
        else:
            slot.close()
        if self._closed:
            self._drop_idle()

    def _drop_idle(self) -> None:
        slots, self._idle = self._idle, deque()
        for slot in list(slots):
            slot.close()

    def _pause_after(
        self, failure: OSError | HeadraceError, connection: C | None, attempts: Attempts
    ) -> float:
        if connection and isinstance(failure, OSError | Unavailable):
            self.endpoint.routing.mark_down(connection.address)
        return attempts.pause_after(failure)


class Pool(_PoolSlots[Connection]):
    """Runs operations for any number of threads."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._pid = os.getpid()

    def connect(self) -> None:
        slot = self._borrow()
        try:
            Connection.reach(self.endpoint, [], slot.connections)
        finally:
            self._give_back(slot)

    def run(self, operation: Operation[T]) -> T:
        reply = None
        while True:
            try:
                command = resume(operation, reply)
            except StopIteration as finished:  # From anywhere else, it is a fault and no result.
                result: T = finished.value
                return result
            reply = self._execute(command)

    def _execute(self, command: Command) -> Any:
        if self._pid != os.getpid():  # A fork shares neither sockets nor producers.
            self._drop_idle()
            self._pid = os.getpid()
        slot = self._borrow()
        attempts, follow_up = Attempts(self.endpoint, slot, command), command.follow_up
        try:
            while True:
                connection = slot.ready_connection(self.endpoint.routing, command)
                try:
                    if connection is None:
                        connection = Connection.reach(
                            self.endpoint, command.words, slot.connections
                        )
                    request = attempts.request(connection.max_request)
                    reply = connection.call(request, command.wait, follow_up)
                    if isinstance(reply, Unavailable):
                        raise reply
                    return reply
                except (OSError, HeadraceError) as failure:
                    follow_up = None
                    time.sleep(self._pause_after(failure, connection, attempts))
        finally:
            self._give_back(slot)


class AsyncPool(_PoolSlots[AsyncConnection]):
    """Runs operations for the tasks of one event loop."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._call_limit = asyncio.Semaphore(_MAX_ASYNC_CALLS)
        self._gave_up_at = -math.inf  # When a command last ran out of retries.

    async def connect(self) -> None:
        slot = self._borrow()
        try:
            await AsyncConnection.reach(self.endpoint, [], slot.connections)
        finally:
            self._give_back(slot)

    async def run(self, operation: Operation[T]) -> T:
        try:
            command = next(operation)
            while True:
                called_at = time.monotonic()
                async with nullcontext() if command.wait else self._call_limit:
                    reply = await self._execute(command, called_at)
                command = resume(operation, reply)
        except StopIteration as finished:
            result: T = finished.value
            return result

    async def _execute(self, command: Command, called_at: float) -> Any:
        slot = self._borrow()
        attempts, follow_up = Attempts(self.endpoint, slot, command), command.follow_up
        try:
            if self._gave_up_at > called_at:
                attempts.count_wait(called_at)
            while True:
                connection = slot.ready_connection(self.endpoint.routing, command)
                try:
                    if connection is None:
                        where = self.endpoint, command.words, slot.connections
                        connection = await AsyncConnection.reach(*where)
                    request = attempts.request(connection.max_request)
                    reply = await connection.call(request, command.wait, follow_up)
                    if isinstance(reply, Unavailable):
                        raise reply
                    return reply
                except (OSError, HeadraceError) as failure:
                    follow_up = None
                    await asyncio.sleep(self._pause_after(failure, connection, attempts))
        except (Unavailable, OutcomeUnknown):
            self._gave_up_at = time.monotonic()
            raise
        finally:
            self._give_back(slot)
