"""What may name a queue, a reader or a topic, and how a dead-letter queue is named."""

import re

from headrace.errors import InvalidArgument

DEAD_LETTER_SUFFIX = ".dlq"
MAX_NAME_BYTES = 200

_FORBIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def check_name(name: str, what: str) -> None:
    if _FORBIDDEN.search(name):
        raise InvalidArgument(f"{what} {name!r:.80} contains a control character")
    if not 1 <= (length := len(name.encode())) <= MAX_NAME_BYTES:
        raise InvalidArgument(f"{what} must be 1 to {MAX_NAME_BYTES} bytes long, not {length}")


def check_queue_name(name: str) -> None:
    check_name(source_name(name), "a queue name")


def source_name(name: str) -> str:
    """The queue whose dead letters go to this one, or else the name itself."""
    return name.removesuffix(DEAD_LETTER_SUFFIX)


def dead_letter_name(name: str) -> str:
    """The dead-letter queue of a pair, given either."""
    return source_name(name) + DEAD_LETTER_SUFFIX


def with_dead_letters(name: str) -> tuple[str, str]:
    """A queue and its dead-letter queue, given either."""
    return source_name(name), dead_letter_name(name)


def is_dead_letter_queue(name: str) -> bool:
    return name.endswith(DEAD_LETTER_SUFFIX)
