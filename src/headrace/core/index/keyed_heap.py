"""A priority queue whose entries can be changed and withdrawn."""

from collections.abc import Hashable, Iterator
from heapq import heapify, heappop, heappush
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

NEVER = 2**62


class KeyedHeap(Generic[K]):
    """Gives the key of lowest rank first and, among equals, the one ranked longest ago."""

    __slots__ = ("_entries", "_heap", "_turn", "lowest")

    def __init__(self) -> None:
        self._entries: dict[K, tuple[int, int, K]] = {}
        self._heap: list[tuple[int, int, K]] = []  # Below its top are also superseded entries.
        self._turn = 0
        self.lowest = NEVER  # Of all ranks.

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
        supersedes = key in self._entries
        entry = self._entries[key] = (rank, self._turn, key)
        heappush(self._heap, entry)
        if supersedes:
            self._shed()
        elif rank < self.lowest:
            self.lowest = rank

    def lower(self, key: K, rank: int) -> None:
        if rank < self.rank(key):
            self.set(key, rank)

    def discard(self, key: K) -> None:
        if self._entries.pop(key, None):
            self._shed()

    def pop(self) -> K:
        key = heappop(self._heap)[2]
        del self._entries[key]
        self._shed()
        return key

    def _shed(self) -> None:
        """Drop superseded entries from the top, or all of them once they are the majority."""
        heap, entries = self._heap, self._entries
        if len(heap) > 2 * len(entries):
            heap[:] = entries.values()
            heapify(heap)
        while heap and entries.get(heap[0][2]) is not heap[0]:
            heappop(heap)
        self.lowest = heap[0][0] if heap else NEVER
