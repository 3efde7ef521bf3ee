"""Running a long rule a part at a time, with a turn of the event loop after each part.

The rule stays atomic. Its group is not sealed until it has ended, and the scheduler begins no other
request meanwhile. Whatever applies a rule without asking the scheduler finishes this one first.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from headrace.broker.committer import Committer
from headrace.broker.futures import try_set_exception, try_set_result
from headrace.broker.scheduler import Scheduler
from headrace.core.state import State
from headrace.core.steps import Steps
from headrace.errors import HeadraceError


class StepRunner:
    """Has at most one rule under way."""

    def __init__(
        self, scheduler: Scheduler, committer: Committer, abandon: Callable[[Exception], None]
    ) -> None:
        """`abandon` is told if a rule fails when it is half done."""
        self.paused: tuple[Steps[Any], asyncio.Future[Any]] | None = None
        self._scheduler = scheduler
        self._committer = committer
        self._abandon = abandon

    def begin(self, _: State, steps: Steps[Any]) -> Any:
        """Do the first turn's work. Returns the result, or else a future that is durable."""
        try:
            self._scheduler.advance(steps)
        except StopIteration as end:
            return end.value
        loop = asyncio.get_running_loop()
        self.paused = steps, (answer := loop.create_future())
        self._committer.postponed = loop.create_future()
        self._scheduler.run_exclusively(self._resume)
        return answer

    def finish(self) -> None:
        while self.paused:
            self._resume()

    def _resume(self) -> bool:
        """Returns whether the rule has ended."""
        if not self.paused:
            return True
        (steps, answer), committer = self.paused, self._committer
        try:
            self._scheduler.advance(steps)
        except StopIteration as end:
            committer.after_sync(partial(try_set_result, answer, end.value))
        except HeadraceError as refusal:
            committer.after_sync(partial(try_set_exception, answer, refusal))
        except Exception as error:
            self._abandon(error)
        else:
            return False
        assert committer.postponed
        try_set_result(committer.postponed, None)
        self.paused = committer.postponed = None
        return True
