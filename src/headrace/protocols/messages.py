"""A batch as single messages, for the protocols that carry them one by one."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from headrace.core.steps import Steps
from headrace.wire.batch import Batch, Column
from headrace.wire.ids import Receipt, format_id

UNPACK_WORK = 5  # For one message.


class Message(NamedTuple):
    id: str
    receipt: Receipt  # Its lease is 0 unless the message is being delivered.
    body: bytes
    headers: dict[str, str]
    key: str | None
    priority: int
    attempt: int
    deliveries: int
    deferrals: int
    redrives: int
    published_at_ms: int
    due_at_ms: int | None
    expires_at_ms: int | None


def unpack(batch: Batch | None) -> list[Message]:
    return list(iter_messages(batch)) if batch else []


def unpack_in_steps(batch: Batch) -> Steps[list[Message]]:
    messages = []
    for message in iter_messages(batch):
        messages.append(message)
        yield UNPACK_WORK
    return messages


def iter_messages(batch: Batch) -> Iterator[Message]:
    content, indices = batch.content, count()
    for stretch in batch.iter_stretches():
        for offset in range(stretch.length):
            index, position = next(indices), stretch.position + offset
            yield Message(
                format_id(stretch.serial + offset, stretch.writer),
                Receipt(batch.lease, position, position + 1),
                content.body(index),
                content.headers(index),
                content.key(index),
                batch.priorities[index],
                batch.extra(Column.ATTEMPTS_SPENT, index) + 1,
                batch.extra(Column.DELIVERIES, index),
                batch.extra(Column.DEFERRALS, index),
                stretch.redrives,
                stretch.published_at_ms,
                batch.extra(Column.DUE_AT, index) or None,
                batch.extra(Column.EXPIRES_AT, index) or None,
            )
