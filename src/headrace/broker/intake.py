"""Single publishes from all connections, gathered so that they are stored as batches."""

from collections.abc import Callable

from headrace.core import publishing
from headrace.core.state import State
from headrace.errors import HeadraceError

Refused = Callable[[int, HeadraceError], None]
"""Told the index of a body that was not stored, and why."""


class Intake:
    def __init__(self, state: State) -> None:
        self.size_bytes = 0
        self._state = state
        self._waiting: dict[str, list[tuple[list[bytes], Refused]]] = {}

    def add(self, queue: str, bodies: list[bytes], refused: Refused) -> None:
        self._waiting.setdefault(queue, []).append((bodies, refused))
        self.size_bytes += sum(map(len, bodies))

    def flush(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting, self.size_bytes = self._waiting, {}, 0
        for queue, senders in waiting.items():
            try:
                everything = [body for bodies, _ in senders for body in bodies]
                publishing.publish(self._state, queue, everything)
            except HeadraceError:
                # A batch is all or nothing, but these were never one: each has its own fate.
                for bodies, refused in senders:
                    self._publish_singly(queue, bodies, refused)

    def _publish_singly(self, queue: str, bodies: list[bytes], refused: Refused) -> None:
        for index, body in enumerate(bodies):
            try:
                publishing.publish(self._state, queue, [body])
            except HeadraceError as error:
                refused(index, error)
