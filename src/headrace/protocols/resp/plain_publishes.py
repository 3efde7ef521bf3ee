"""A short cut for a busy publisher, whose every read is whole `PUBLISH` commands for one queue."""

_NAMES = (b"PUBLISH", b"publish")
_CRLF = b"\r\n"


def is_plain_publish(words: list[bytes]) -> bool:
    return len(words) == 3 and words[0] in _NAMES and words[1].isascii()


class PlainPublishes:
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
        bodies = []
        for piece in data[len(self._head) : -2].split(self._joint):
            length, has_break, body = piece.partition(_CRLF)
            if not has_break or length != b"%d" % len(body):
                return []
            bodies.append(body)
        return bodies
