"""Running a message that may have crashed a worker with nothing else in the process.

A worker has a connection for each queue, perhaps to different brokers, so no broker sees all that
it holds. Each is told that its connection is shared, and then blames no message for a crash. It
marks them as suspects instead. Only once a suspect is all that the process holds is its broker told
so, and a crash from then on can dead-letter it.
"""

import asyncio
from typing import NoReturn

from headrace.client.subscription import wait_closed_async
from headrace.worker.handler_pool import HandlerPool

# Suspects come in runs, and long work that began between two would hold up the second.
_LINGER_SECONDS = 0.25


class Suspects:
    """Pauses every pool while a suspect runs.

    Make it before the pools start, and run it on the background loop.
    """

    def __init__(self, pools: list[HandlerPool]) -> None:
        self._pools = pools
        self._arrived = asyncio.Event()
        if len(pools) > 1:
            for pool in pools:
                pool.stream.on_suspect = self._arrived.set

    async def run(self) -> NoReturn:
        while True:
            await self._arrived.wait()
            while pool := next((each for each in self._pools if each.stream.suspect), None):
                await self._run_alone(pool)
                await wait_closed_async(pool.stream.resume())
                await asyncio.sleep(_LINGER_SECONDS)
            self._arrived.clear()
            for pool in self._pools:
                pool.stream.resume()

    async def _run_alone(self, pool: HandlerPool) -> None:
        await asyncio.gather(*[wait_closed_async(each.stream.pause()) for each in self._pools])
        for each in self._pools:
            await each.until_idle()
        await asyncio.wrap_future(pool.stream.admit_suspect())
        await pool.until_idle()
