"""A reader's side of claims: the driver makes and acks them, and executors fetch their slices."""

import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from headrace.client.blocking_client import Client
from headrace.client.protocol import Command, Endpoint, Word
from headrace.client.values import spell
from headrace.spark.arrow import to_arrow
from headrace.wire.batch import Batch

RETRY_SECONDS = 120  # Long enough for a broker to restart.

_REJECTS_PER_CALL = 2000
_ROWS_PER_SLICE = 10_000  # Fewer are not worth a task of their own.


def patient_client(url: str) -> Client:
    """For a task, which may begin while the broker is away: even its first connection waits."""
    return Client(Endpoint.of(url, timeout=10, retry_for=RETRY_SECONDS, label=""))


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
        with patient_client(url) as client:
            while start < stop:
                words: list[Word] = ["HR.READ_CLAIM", *self[:4], start, stop - start, "PACKED"]
                batch = Batch.decode(client._call(Command(words)))
                yield to_arrow(batch, self.claimed_at_ms)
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
        reply = self._client._call(Command([*words, "WAIT", spell(wait, "wait")], wait=wait))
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


def split(size: int, at_least: int | None, cores: int) -> list[tuple[int, int]]:
    """Divide rows evenly among tasks."""
    parts = min(size, max(at_least or 1, min(cores, size // _ROWS_PER_SLICE)))
    return [(size * part // parts, size * (part + 1) // parts) for part in range(parts)]
