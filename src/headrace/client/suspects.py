"""Running a message that may have crashed a worker with nothing else in the process.

A worker has a connection for each queue, perhaps to different brokers, so no broker sees all that
it holds. Each is told that its connection is shared, and then blames no message for a crash. It
marks them as suspects instead. Only once a suspect is all that the process holds is its broker told
so, and a crash from then on can dead-letter it.
"""

import asyncio
from typing import NoReturn

from headrace.client.crew import Crew
from headrace.client.subscription import await_parting_async

# Suspects come in runs, and long work that began between two would hold up the second.
_LINGER_SECONDS = 0.25


class Suspects:
    """Make it before the crews start, and run it on the background loop."""

    def __init__(self, crews: list[Crew]) -> None:
        self._crews = crews
        self._arrived = asyncio.Event()
        if len(crews) > 1:
            for crew in crews:
                crew.feed.on_suspect = self._arrived.set

    async def run(self) -> NoReturn:
        while True:
            await self._arrived.wait()
            while crew := next((each for each in self._crews if each.feed.suspect), None):
                await self._run_alone(crew)
                await await_parting_async(crew.feed.resume())
                await asyncio.sleep(_LINGER_SECONDS)
            self._arrived.clear()
            for crew in self._crews:
                crew.feed.resume()

    async def _run_alone(self, crew: Crew) -> None:
        await asyncio.gather(*[await_parting_async(each.feed.pause()) for each in self._crews])
        for each in self._crews:
            await each.until_idle()
        await asyncio.wrap_future(crew.feed.admit_suspect())
        await crew.until_idle()
