"""The process that plays the publishers and consumers of a load test. A broker starts it.

It is given the path of a socket and a queue. It reads plans, writes a report each second, and ends
with its input, so it cannot outlive the broker.
"""

import asyncio
import os
import random
import socket
import struct
import sys
import time
from collections import Counter
from typing import NoReturn

import msgspec
import uvloop

from headrace.client import operations
from headrace.client.connection import AsyncConnection
from headrace.client.message import AsyncMessage
from headrace.client.protocol import Endpoint
from headrace.errors import HeadraceError, QueueFull
from headrace.load_test_messages import (
    LoadClient,
    LoadConsumer,
    LoadPlan,
    LoadPublisher,
    LoadReport,
    LoadSample,
)

_STAMP = struct.Struct("<d")  # A body begins with the time of its publish.
_BATCH_MESSAGES = 500
_BATCH_BYTES = 2**20
_LATENCIES_PER_DELIVERY = 10
_REFUSED_PAUSE_SECONDS = 0.05
_NICENESS = 5  # Real work on this machine comes first.


class _Player:
    """One client. It keeps its counts when its settings change."""

    def __init__(self) -> None:
        self.part: LoadPublisher | LoadConsumer
        self.task: asyncio.Task[None] | None = None
        self.done = self.failed = self.reported = 0

    def stop(self) -> None:
        if self.task:
            self.task.cancel()


class Generator:
    def __init__(self, path: str, queue: str) -> None:
        self._path = path
        self._queue = queue
        self._players: dict[str, _Player] = {}
        self._counts: Counter[str] = Counter()
        self._latencies: list[tuple[float, float]] = []  # With how many messages each stands for.
        self._problem: str | None = None
        self._began = self._reported_at = time.monotonic()

    def follow(self, plan: LoadPlan) -> None:
        parts: list[LoadPublisher | LoadConsumer] = [*plan.publishers, *plan.consumers]
        self._problem = None
        for name in self._players.keys() - {each.name for each in parts}:
            self._players.pop(name).stop()
        for part in parts:
            player = self._players.setdefault(part.name, _Player())
            if not player.task or player.task.done() or player.part != part:
                player.stop()
                player.part, player.task = part, asyncio.create_task(self._play(player))

    def report(self) -> LoadReport:
        now = time.monotonic()
        seconds, self._reported_at = now - self._reported_at, now
        outcomes = ("published", "refused", "acked", "failed")
        published, refused, acked, failed = (self._counts[each] / seconds for each in outcomes)
        self._latencies.sort()
        p50, p99 = (_quantile(self._latencies, share) for share in (0.5, 0.99))
        clients = []
        for name, each in self._players.items():
            rate, each.reported = (each.done - each.reported) / seconds, each.done
            clients.append(LoadClient(name, each.done, rate, each.failed))
        self._counts.clear()
        self._latencies.clear()
        sample = LoadSample(now - self._began, published, refused, acked, failed, p50, p99)
        return LoadReport(sample, clients, self._problem)

    async def _play(self, player: _Player) -> None:
        part, endpoint = player.part, Endpoint.of("localhost", 60, 0, "")
        try:
            _, connection = await asyncio.get_running_loop().create_unix_connection(
                lambda: AsyncConnection(endpoint, *endpoint.location.addresses), self._path
            )
            try:
                await connection.ask(["HELLO", 3, "SETNAME", part.name])
                if isinstance(part, LoadPublisher):
                    await self._publish(player, part, connection)
                else:
                    await self._consume(player, part, connection)
            finally:
                connection.close()
        except (OSError, HeadraceError) as failure:
            self._problem = f"{part.name} stopped: {failure}"

    async def _publish(
        self, player: _Player, part: LoadPublisher, connection: AsyncConnection
    ) -> NoReturn:
        padding, largest = bytes(part.size - _STAMP.size), _BATCH_BYTES // part.size
        due_at = time.monotonic()
        while True:
            await asyncio.sleep(due_at - time.monotonic())
            now = time.monotonic()
            due_at = max(due_at, now - 1)  # It makes up for a stall of a second at most.
            count = min(max(1, int((now - due_at) * part.rate)), _BATCH_MESSAGES, largest)
            due_at += count / part.rate
            bodies = [_STAMP.pack(now) + padding] * count
            try:
                await connection.ask(["HR.PUBLISH_MANY", self._queue, count, *bodies])
                self._tally(player, "published", count)
            except QueueFull:
                self._tally(player, "refused", count)
                await asyncio.sleep(_REFUSED_PAUSE_SECONDS)

    async def _consume(
        self, player: _Player, part: LoadConsumer, connection: AsyncConnection
    ) -> NoReturn:
        deliveries: asyncio.Queue[list[AsyncMessage]] = asyncio.Queue()  # The prefetch bounds it.
        connection.on_push = lambda items: deliveries.put_nowait(self._arrive(items[2]))
        connection.on_lost = lambda: deliveries.put_nowait([])
        await connection.ask(["HR.SUBSCRIBE", self._queue, "PREFETCH", part.prefetch, "PACKED"])
        while messages := await deliveries.get():
            while not deliveries.empty() and connection.usable:
                messages += deliveries.get_nowait()
            for finished in [[each] for each in messages] if part.delay else [messages]:
                await asyncio.sleep(part.delay)
                await self._settle(player, finished, part.failure_share, connection)
        raise ConnectionError("the broker closed the connection")

    def _arrive(self, packed: bytes) -> list[AsyncMessage]:
        """Retries are not timed, or the latency would be that of the backoff."""
        messages, now = AsyncMessage._unpack(packed, None), time.monotonic()
        timed = messages[:: len(messages) // _LATENCIES_PER_DELIVERY + 1]
        self._latencies += [
            (now - _STAMP.unpack_from(each.body)[0], len(messages) / len(timed))
            for each in timed
            if each.attempt == 1 and len(each.body) >= _STAMP.size
        ]
        return messages

    async def _settle(
        self,
        player: _Player,
        messages: list[AsyncMessage],
        failure_share: float,
        connection: AsyncConnection,
    ) -> None:
        good: list[AsyncMessage] = []
        bad: list[AsyncMessage] = []
        for each in messages:
            (bad if random.random() < failure_share else good).append(each)
        lost = await connection.settle(operations.ack(good))
        self._tally(player, "acked", len(good) - len(lost))
        lost = await connection.settle(operations.nack(bad, "failed on purpose, by a load test"))
        self._tally(player, "failed", len(bad) - len(lost))

    def _tally(self, player: _Player, outcome: str, count: int) -> None:
        self._counts[outcome] += count
        if outcome in ("published", "acked"):
            player.done += count
        else:
            player.failed += count


def _quantile(ordered: list[tuple[float, float]], share: float) -> float | None:
    remaining = share * sum(weight for _, weight in ordered)
    for value, weight in ordered:
        if (remaining := remaining - weight) <= 0:
            return value
    return None


async def _main(path: str, queue: str) -> None:
    plans, reports = await asyncio.open_connection(sock=socket.socket(fileno=sys.stdin.fileno()))
    generator = Generator(path, queue)

    async def report_each_second() -> NoReturn:
        while True:
            await asyncio.sleep(1)
            reports.write(msgspec.json.encode(generator.report()) + b"\n")

    reporting = asyncio.create_task(report_each_second())
    try:
        async for line in plans:
            generator.follow(msgspec.json.decode(line, type=LoadPlan))
    except ConnectionError:
        pass
    reporting.cancel()


if __name__ == "__main__":
    os.nice(_NICENESS)
    uvloop.run(_main(*sys.argv[1:]))
