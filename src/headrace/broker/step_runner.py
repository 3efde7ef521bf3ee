"""Running a long rule a part at a time, with a turn of the event loop after each part.

The rule stays atomic. Its group is not sealed until it has ended, and the scheduler begins no other
request meanwhile. Whatever applies a rule without asking the scheduler finishes this one first.
"""

import asyncio
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.broker.futures import MaybeFuture, try_set_exception, try_set_result
from headrace.core.state import State
from headrace.core.steps import Steps
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.broker.engine import Engine

T = TypeVar("T")


class StepRunner:
    """Has at most one rule under way."""

    def __init__(self, engine: "Engine") -> None:
        self.paused: tuple[Steps[Any], asyncio.Future[Any]] | None = None
        self._engine = engine

    def run(self, steps: Steps[T]) -> MaybeFuture[T]:
        """A rule that ends within one turn's work gives its result at once."""
        result: MaybeFuture[T] = self._engine.apply(self._begin, steps)
        return result

    def finish(self) -> None:
        while self.paused:
            self._resume()

    def _begin(self, _: State, steps: Steps[Any]) -> Any:
        try:
            self._engine.scheduler.advance(steps)
        except StopIteration as end:
            return end.value
        loop = asyncio.get_running_loop()
        self.paused = steps, (answer := loop.create_future())
        self._engine.committer.postponed = loop.create_future()
        self._engine.scheduler.run_exclusively(self._resume)
        return answer

    def _resume(self) -> bool:
        """Returns whether the rule has ended."""
        if not self.paused:
            return True
        (steps, answer), committer = self.paused, self._engine.committer
        try:
            self._engine.scheduler.advance(steps)
        except StopIteration as end:
            committer.after_sync(partial(try_set_result, answer, end.value))
        except HeadraceError as refusal:
            committer.after_sync(partial(try_set_exception, answer, refusal))
        except Exception as error:
            self._engine.abandon(error)
        else:
            return False
        assert committer.postponed
        try_set_result(committer.postponed, None)
        self.paused = committer.postponed = None
        return True
