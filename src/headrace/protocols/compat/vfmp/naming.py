"""VFMP's names for things: dead-letter topics, and correlation ids."""

import re
import uuid
from collections.abc import Mapping

from headrace.wire.names import DEAD_LETTER_SUFFIX

CORRELATION_HEADER = "correlation-id"

_DEAD_LETTER_PREFIX = "DEADLETTER/"
_NAMESPACE = uuid.UUID("5d1b0c52-7f0e-4f5a-9a55-2c3e8b6a41d7")  # A change would change the ids.
_DASHED = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_UUID = re.compile(rf"(?:urn:uuid:)?{_DASHED}|\{{{_DASHED}\}}|[0-9a-f]{{32}}")


def queue_of(topic: str) -> str:
    if topic.startswith(_DEAD_LETTER_PREFIX):
        return topic.removeprefix(_DEAD_LETTER_PREFIX) + DEAD_LETTER_SUFFIX
    return topic


def parse_uuid(text: str) -> str | None:
    """In its usual spelling, from any that VFMP takes."""
    return str(uuid.UUID(text.lower())) if _UUID.fullmatch(text.lower()) else None


def correlation_id(message_id: str, headers: Mapping[str, str]) -> str:
    """The publisher's, or else one that follows from the id, and so costs nothing to keep."""
    given = parse_uuid(headers.get(CORRELATION_HEADER, ""))
    return given or str(uuid.uuid5(_NAMESPACE, message_id))
