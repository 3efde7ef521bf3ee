"""A priority queue whose entries can be changed and withdrawn."""

from collections.abc import Hashable, Iterator
from heapq import heapify, heappop, heappush
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

NEVER = 2**62


class KeyedHeap(Generic[K]):
    """Gives the key of lowest rank first and, among equals, the one ranked longest ago."""

    __slots__ = ("_entries", "_heap", "_turn")

    def __init__(self) -> None:
        self._entries: dict[K, tuple[int, int, K]] = {}
        self._heap: list[tuple[int, int, K]] = []  # May also hold superseded entries.
        self._turn = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[K]:
        return iter(self._entries)

    def rank(self, key: K) -> int:
        entry = self._entries.get(key)
        return entry[0] if entry else NEVER

    def set(self, key: K, rank: int) -> None:
        if rank == NEVER:
            self.discard(key)
            return
        self._turn += 1
        entry = self._entries[key] = (rank, self._turn, key)
        heappush(self._heap, entry)
        self._shed()

    def lower(self, key: K, rank: int) -> None:
        if rank < self.rank(key):
            self.set(key, rank)

    def discard(self, key: K) -> None:
        if self._entries.pop(key, None):
            self._shed()

    def lowest(self) -> int:
        heap = self._heap
        while heap and self._entries.get(heap[0][2]) is not heap[0]:
            heappop(heap)
        return heap[0][0] if heap else NEVER

    def pop(self) -> K:
        self.lowest()
        key = heappop(self._heap)[2]
        del self._entries[key]
        return key

    def _shed(self) -> None:
        if len(self._heap) > 2 * len(self._entries):
            self._heap = list(self._entries.values())
            heapify(self._heap)
