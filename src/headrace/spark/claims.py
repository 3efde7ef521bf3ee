"""A reader's side of claims: the driver makes and acks them, and executors fetch their slices."""

import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.client.blocking_client import Client
from headrace.client.protocol import Command, Word
from headrace.client.values import format_duration
from headrace.spark.slices import fetch

_REJECTS_PER_CALL = 2000


class Progress(NamedTuple):
    """The last claim that a reader has dealt with. A checkpoint holds this."""

    epoch: int = 0
    number: int = 0


class Claim(NamedTuple):
    queue: str
    reader: str
    epoch: int
    number: int
    size: int
    claimed_at_ms: int

    @property
    def progress(self) -> Progress:
        return Progress(self.epoch, self.number)

    def fetch(self, url: str, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        return fetch(url, ["HR.READ_CLAIM", *self[:4]], start, stop, self.claimed_at_ms)

    def fetch_numbered(self, url: str, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        """With each message's `place` in the claim."""
        for batch in self.fetch(url, start, stop):
            yield batch.append_column("place", pa.array(np.arange(start, start + len(batch))))
            start += len(batch)


class Reader:
    """One live query's hold on a reader name. It lasts as long as the client's connection."""

    def __init__(self, client: Client, queue: str, name: str) -> None:
        self.queue = queue
        self.name = name
        self._client = client
        self._instance = secrets.token_hex(8)

    def advance(
        self,
        done: Progress,
        max_messages: int | None = None,
        max_bytes: int | None = None,
        before: int | None = None,
        wait: float = 0,
    ) -> Claim | None:
        """Ack `done`. Returns the claim after it: the one already open, or else a new one."""
        words: list[Word] = ["HR.CLAIM", self.queue, self.name, *done, self._instance]
        for option, value in (("MAX", max_messages), ("MAX_BYTES", max_bytes), ("BEFORE", before)):
            words += [] if value is None else [option, value]
        reply = self._client._call(
            Command([*words, "WAIT", format_duration(wait, "wait")], wait=wait)
        )
        if reply is None:
            return None
        fields = (reply[name] for name in (b"epoch", b"number", b"count", b"claimed_at_ms"))
        return Claim(self.queue, self.name, *fields)

    def reject(self, claim: Claim, reasons: Sequence[tuple[str, str]]) -> None:
        """Say which ids go to the dead-letter queue at the ack, in place of any said before."""
        for start in range(0, max(len(reasons), 1), _REJECTS_PER_CALL):
            words: list[Word] = ["HR.REJECT_CLAIMED", *claim[:4], *([] if start else ["REPLACE"])]
            words += [word for pair in reasons[start : start + _REJECTS_PER_CALL] for word in pair]
            self._client._call(Command(words))
