"""The outcome of each producer's latest request, so that a retry is answered and not repeated.

A producer has one request outstanding at a time; a client that wants more uses more producers.
"""

from collections import OrderedDict

import msgspec

from headrace.errors import OutcomeUnknown

WINDOW_MS = 600_000
_MAX_BYTES = 32 * 2**20
_OVERHEAD_BYTES = 300
_TRANSIT_MS = 60_000  # A retry may be this much older than its sender could say.


class RequestId(msgspec.Struct, frozen=True, gc=False):
    producer: bytes
    sequence: int
    age_ms: int  # Since it was first sent; 0 unless this is a retry.


class Outcome(msgspec.Struct, frozen=True, gc=False):
    sequence: int
    result: bytes
    at_ms: int  # Monotonic, so that a step of the wall clock forgets nothing.


class Outcomes:
    def __init__(self) -> None:
        self.latest: OrderedDict[bytes, Outcome] = OrderedDict()
        self.crowded_out_ms: int | None = None  # The newest outcome that went for lack of room.
        self._size_bytes = 0

    def find(self, request: RequestId, now_ms: int) -> bytes | None:
        """The result of a request that was carried out, or None if it surely was not."""
        known = self.latest.get(request.producer)
        if known and known.sequence == request.sequence:
            return known.result
        if known and known.sequence > request.sequence:
            raise OutcomeUnknown("this producer has since made a later request")
        if request.age_ms and not known:
            first_sent_ms = now_ms - request.age_ms - _TRANSIT_MS
            if first_sent_ms <= max(now_ms - WINDOW_MS, self.crowded_out_ms or first_sent_ms - 1):
                raise OutcomeUnknown("the broker no longer remembers requests as old as this one")
        return None

    def add(self, producer: bytes, outcome: Outcome) -> None:
        self._forget(producer)
        self.latest[producer] = outcome
        self._size_bytes += len(outcome.result) + _OVERHEAD_BYTES
        while self._size_bytes > _MAX_BYTES:
            oldest = next(iter(self.latest))
            self.crowded_out_ms = self.latest[oldest].at_ms
            self._forget(oldest)

    def sweep(self, now_ms: int) -> None:
        while self.latest:
            producer, outcome = next(iter(self.latest.items()))
            if outcome.at_ms > now_ms - WINDOW_MS:
                break
            self._forget(producer)
        if self.crowded_out_ms is not None and self.crowded_out_ms <= now_ms - WINDOW_MS:
            self.crowded_out_ms = None

    def _forget(self, producer: bytes) -> None:
        if outcome := self.latest.pop(producer, None):
            self._size_bytes -= len(outcome.result) + _OVERHEAD_BYTES
