"""Which queues a routing key reaches: a trie of the patterns that they are bound by.

A pattern is literal words with gaps between them. A gap is a whole run of wildcards, of which only
two things matter: how many words it must skip, and whether it may skip more.

A search visits a node at most once. It carries one bit for each place in the key at which the path
to that node can end, so an edge costs a few operations on an integer, however long the key.
"""

from collections import defaultdict
from itertools import groupby
from typing import Any

import msgspec

from headrace.core.steps import Steps, sort
from headrace.errors import InvalidArgument
from headrace.wire.names import check_name


def check_pattern(pattern: str) -> None:
    check_name(pattern, "a pattern")
    for word in pattern.split("."):
        if len(word) > 1 and ("*" in word or "#" in word):
            raise InvalidArgument(f"in {pattern!r}, * and # must be whole words, between dots")


_Gap = tuple[int, bool]  # The number of `*`, and whether there is a `#`.


class _Node(msgspec.Struct, gc=False):
    """A trie has no cycles, and a large one would make every full collection long."""

    words: dict[str, "_Node"] = {}
    gaps: dict[_Gap, "_Node"] = {}
    queues: dict[str, int] = {}  # With how many of each one's patterns end here.

    def edges_like(self, edge: str | _Gap) -> dict[Any, "_Node"]:
        return self.words if isinstance(edge, str) else self.gaps


class TopicTrie:
    def __init__(self) -> None:
        self._root = _Node()

    def bind(self, queue: str, pattern: str) -> None:
        node = self._root
        for edge in _edges(pattern):
            node = node.edges_like(edge).setdefault(edge, _Node())
        node.queues[queue] = node.queues.get(queue, 0) + 1

    def unbind(self, queue: str, pattern: str) -> None:
        edges, path = _edges(pattern), [self._root]
        for edge in edges:
            path.append(path[-1].edges_like(edge)[edge])
        node = path.pop()
        if others := node.queues.pop(queue) - 1:
            node.queues[queue] = others
        while edges and not (node.queues or node.words or node.gaps):
            node, edge = path.pop(), edges.pop()
            del node.edges_like(edge)[edge]

    def route(self, routing_key: str) -> Steps[list[str]]:
        """Bindings may change between steps. One that stays throughout is always found."""
        words = routing_key.split(".")
        places: dict[str, int] = defaultdict(int)  # Bit n is set if the word is at place n.
        for place, word in enumerate(words):
            places[word] |= 1 << place
        end = 1 << len(words)
        found: dict[str, int] = {}
        unvisited = [(self._root, 1)]
        while unvisited:
            node, reached = unvisited.pop()
            if reached & end:
                found |= node.queues
            shared = node.words.keys() & places.keys()
            for word in shared:
                if beyond := (reached & places[word]) << 1:
                    unvisited.append((node.words[word], beyond))
            for (skipped, may_skip_more), child in node.gaps.items():
                starts = reached | -reached if may_skip_more else reached  # All from the first on.
                if beyond := (starts << skipped) & (2 * end - 1):
                    unvisited.append((child, beyond))
            yield 1 + (len(shared) + len(node.gaps)) // 4
        return (yield from sort(list(found)))


def _edges(pattern: str) -> list[str | _Gap]:
    edges: list[str | _Gap] = []
    for are_wild, alike in groupby(pattern.split("."), {"*", "#"}.__contains__):
        words = list(alike)
        edges += [(words.count("*"), "#" in words)] if are_wild else words
    return edges
