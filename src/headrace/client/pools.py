"""Running operations: each borrows a lane, which is a producer and its connections."""

import asyncio
import os
import time
from collections import deque
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

from headrace.client.async_connection import AsyncConnection
from headrace.client.connection import Connection
from headrace.client.directory import Directory
from headrace.client.protocol import Attempts, Command, Endpoint, Operation, Producer
from headrace.errors import HeadraceError, Unavailable
from headrace.wire.address import Address

T = TypeVar("T")
C = TypeVar("C", Connection, AsyncConnection)

_MAX_ASYNC_CALLS = 64  # In flight at once, long polls aside. The rest wait their turn.


class _Lane(Producer, Generic[C]):
    def __init__(self) -> None:
        super().__init__()
        self.connections: dict[Address, C] = {}

    def at_hand(self, directory: Directory, command: Command) -> C | None:
        address = directory.best(command.words)
        connection = self.connections.get(address) if address else None
        return connection if connection and connection.usable and not directory.is_stale else None


class _Lanes(Generic[C]):
    """Needs no lock, which a fork could leave held: a deque's ends are atomic."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._idle: deque[_Lane[C]] = deque()
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._drop_idle()

    def check_open(self) -> None:
        if self._closed:
            raise HeadraceError("this client is closed")

    def _borrow(self) -> _Lane[C]:
        self.check_open()
        try:
            return self._idle.pop()
        except IndexError:
            return _Lane()

    def _give_back(self, lane: _Lane[C]) -> None:
        self._idle.append(lane)
        if self._closed:
            self._drop_idle()

    def _drop_idle(self) -> None:
        lanes, self._idle = self._idle, deque()
        for lane in list(lanes):
            for connection in lane.connections.values():
                connection.close()

    def _pause_after(
        self, failure: OSError | HeadraceError, connection: C | None, attempts: Attempts
    ) -> float:
        if connection and isinstance(failure, OSError | Unavailable):
            self.endpoint.directory.shun(connection.address)
        return attempts.pause_after(failure)


class Pool(_Lanes[Connection]):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._pid = os.getpid()

    def connect(self) -> None:
        lane = self._borrow()
        try:
            Connection.reach(self.endpoint, [], lane.connections)
        finally:
            self._give_back(lane)

    def run(self, operation: Operation[T]) -> T:
        try:
            command = next(operation)
            while True:
                command = _resume(operation, self._execute(command))
        except StopIteration as finished:
            result: T = finished.value
            return result

    def _execute(self, command: Command) -> Any:
        if self._pid != os.getpid():  # A fork shares neither sockets nor producers.
            self._drop_idle()
            self._pid = os.getpid()
        lane = self._borrow()
        attempts = Attempts(self.endpoint, lane, command)
        try:
            while True:
                connection = lane.at_hand(self.endpoint.directory, command)
                try:
                    if connection is None:
                        connection = Connection.reach(
                            self.endpoint, command.words, lane.connections
                        )
                    request = attempts.request(connection.max_request)
                    return _unless_unavailable(connection.call(request, command.wait))
                except (OSError, HeadraceError) as failure:
                    time.sleep(self._pause_after(failure, connection, attempts))
        finally:
            self._give_back(lane)


class AsyncPool(_Lanes[AsyncConnection]):
    """For one event loop."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._turns = asyncio.Semaphore(_MAX_ASYNC_CALLS)

    async def connect(self) -> None:
        lane = self._borrow()
        try:
            await AsyncConnection.reach(self.endpoint, [], lane.connections)
        finally:
            self._give_back(lane)

    async def run(self, operation: Operation[T]) -> T:
        try:
            command = next(operation)
            while True:
                async with nullcontext() if command.wait else self._turns:
                    reply = await self._execute(command)
                command = _resume(operation, reply)
        except StopIteration as finished:
            result: T = finished.value
            return result

    async def _execute(self, command: Command) -> Any:
        lane = self._borrow()
        attempts = Attempts(self.endpoint, lane, command)
        try:
            while True:
                connection = lane.at_hand(self.endpoint.directory, command)
                try:
                    if connection is None:
                        where = self.endpoint, command.words, lane.connections
                        connection = await AsyncConnection.reach(*where)
                    request = attempts.request(connection.max_request)
                    return _unless_unavailable(await connection.call(request, command.wait))
                except (OSError, HeadraceError) as failure:
                    await asyncio.sleep(self._pause_after(failure, connection, attempts))
        finally:
            self._give_back(lane)


def _unless_unavailable(reply: Any) -> Any:
    if isinstance(reply, Unavailable):
        raise reply
    return reply


def _resume(operation: Operation[T], reply: Any) -> Command:
    return operation.throw(reply) if isinstance(reply, Exception) else operation.send(reply)
