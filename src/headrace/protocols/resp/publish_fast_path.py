"""A short cut for a busy publisher, whose every read is whole `PUBLISH` commands for one queue."""

from itertools import repeat

_NAMES = (b"PUBLISH", b"publish")
_CRLF = b"\r\n"


def is_plain_publish(words: list[bytes]) -> bool:
    return len(words) == 3 and words[0] in _NAMES and words[1].isascii()


class PublishFastPath:
    """Splits a read into bodies, if every command in it begins like the example."""

    def __init__(self, example: list[bytes], max_bytes: int) -> None:
        name, queue, _ = example
        self.queue = queue.decode()
        self._head = b"*3\r\n$7\r\n%b\r\n$%d\r\n%b\r\n$" % (name, len(queue), queue)
        self._joint = _CRLF + self._head
        self._max_bytes = max_bytes

    def bodies_in(self, data: bytes) -> list[bytes]:
        """Empty, unless all is like the example. Each cut is a guess that a length must prove."""
        if len(data) > self._max_bytes or not data.startswith(self._head) or data[-2:] != _CRLF:
            return []
        pieces = data[len(self._head) : -2].split(self._joint)
        if len(pieces) == 1:
            length, has_break, body = pieces[0].partition(_CRLF)
            return [body] if has_break and length == b"%d" % len(body) else []
        # All the lengths are spelled and compared at once, which beats a step for each.
        lengths, breaks, bodies = zip(*map(bytes.partition, pieces, repeat(_CRLF)), strict=True)
        spelled = b"%d\r\n" * len(bodies) % tuple(map(len, bodies))
        return list(bodies) if all(breaks) and _CRLF.join(lengths) + _CRLF == spelled else []
