"""Single publishes from all connections, gathered so that they are stored as batches."""

from collections.abc import Callable, Sequence

import msgspec

from headrace.core import publishing
from headrace.core.publishing import Options
from headrace.core.state import State
from headrace.errors import HeadraceError

Refused = Callable[[int, HeadraceError], None]
"""Told the index of a body that was not stored, and why."""


class Parcel(msgspec.Struct):
    """Bodies from one sender. None has a dedup id, so stored together their ids are one run."""

    bodies: list[bytes]
    refused: Refused
    options: Options | None = None
    serial: int = 0  # Of its last body, once stored.


class Intake:
    def __init__(self, state: State) -> None:
        self.size_bytes = 0
        self._state = state
        self._waiting: dict[str, list[Parcel]] = {}

    def add(self, queue: str, parcel: Parcel) -> None:
        self._waiting.setdefault(queue, []).append(parcel)
        self.size_bytes += sum(map(len, parcel.bodies))

    def flush(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting, self.size_bytes = self._waiting, {}, 0
        for queue, parcels in waiting.items():
            try:
                self._publish(queue, parcels)
            except HeadraceError:
                # A batch is all or nothing, but these were never one: each has its own fate.
                for parcel in parcels:
                    self._publish_singly(queue, parcel)

    def _publish(self, queue: str, parcels: list[Parcel]) -> None:
        bodies: list[bytes] = []
        for parcel in parcels:
            bodies += parcel.bodies
        options: Sequence[Options] = ()
        if any(parcel.options for parcel in parcels):
            options = [each.options or publishing.PLAIN for each in parcels for _ in each.bodies]
        [(serial, _, _)] = publishing.publish(self._state, queue, bodies, options)
        for parcel in parcels:
            serial += len(parcel.bodies)
            parcel.serial = serial - 1

    def _publish_singly(self, queue: str, parcel: Parcel) -> None:
        options = [parcel.options] if parcel.options else []
        for index, body in enumerate(parcel.bodies):
            try:
                [(parcel.serial, _, _)] = publishing.publish(self._state, queue, [body], options)
            except HeadraceError as error:
                parcel.refused(index, error)
