"""Which queues a routing key reaches: a trie of the patterns that they are bound by."""

from dataclasses import dataclass, field

from headrace.core.names import check_name
from headrace.errors import InvalidArgument


def check_pattern(pattern: str) -> None:
    check_name(pattern, "a pattern")
    for word in pattern.split("."):
        if len(word) > 1 and ("*" in word or "#" in word):
            raise InvalidArgument(f"in {pattern!r}, * and # must be whole words, between dots")


@dataclass(slots=True, eq=False)
class _Node:
    absorbs_words: bool = False
    children: dict[str, "_Node"] = field(default_factory=dict)
    queues: set[str] = field(default_factory=set)


class Topics:
    def __init__(self) -> None:
        self._root = _Node()

    def bind(self, queue: str, pattern: str) -> None:
        node = self._root
        for word in pattern.split("."):
            node = node.children.setdefault(word, _Node(absorbs_words=word == "#"))
        node.queues.add(queue)

    def unbind(self, queue: str, pattern: str) -> None:
        words = pattern.split(".")
        path = [self._root]
        for word in words:
            path.append(path[-1].children[word])
        path[-1].queues.remove(queue)
        while words and not (path[-1].queues or path[-1].children):
            path.pop()
            del path[-1].children[words.pop()]

    def route(self, routing_key: str) -> list[str]:
        # All candidates advance together, so no pattern can cause backtracking.
        nodes = _with_skips({self._root})
        for word in routing_key.split("."):
            reached = {node for node in nodes if node.absorbs_words}
            for node in nodes:
                reached.update(node.children[key] for key in (word, "*") if key in node.children)
            nodes = _with_skips(reached)
        return sorted({queue for node in nodes for queue in node.queues})


def _with_skips(nodes: set[_Node]) -> set[_Node]:
    """Add the nodes that are reached by letting `#` match no word."""
    for node in list(nodes):
        while "#" in node.children:
            node = node.children["#"]
            nodes.add(node)
    return nodes
