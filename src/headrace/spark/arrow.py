"""Wrapping a broker's batch as an Arrow batch, on the same buffers, with no work for each row."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.wire.batch import Batch, Column
from headrace.wire.block import Block, Part

Batches = Iterator[pa.RecordBatch]

_INSTANT = pa.timestamp("us", "UTC")
SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("queue", pa.string()),
        ("key", pa.string()),
        ("value", pa.binary()),
        ("headers", pa.map_(pa.string(), pa.string())),
        ("priority", pa.int32()),
        ("attempt", pa.int32()),
        ("redrives", pa.int32()),
        ("published_at", _INSTANT),
        ("claimed_at", _INSTANT),
    ]
)

_ID_BYTES = 25


def to_arrow(batch: Batch, claimed_at_ms: int | None) -> pa.RecordBatch:
    count, content = len(batch), batch.content
    id_spans = np.frombuffer(batch.id_spans, np.int64).reshape(-1, 6)
    _, lengths, serials, boot_ids, published_at_ms, redrives = id_spans.T
    firsts = np.cumsum(lengths) - lengths
    spent = batch.columns.get(Column.ATTEMPTS_SPENT)
    columns = [
        _ids(np.repeat(serials - firsts, lengths) + np.arange(count), np.repeat(boot_ids, lengths)),
        pa.repeat(batch.queue, count),
        _keys(content, count),
        _strings(pa.binary(), content, Part.BODY_LENGTHS),
        _headers(content, count),
        np.frombuffer(batch.priorities, np.uint8).astype(np.int32),
        np.asarray(spent, np.int32) + 1 if spent else np.ones(count, np.int32),
        np.repeat(redrives, lengths).astype(np.int32),
        pa.array(np.repeat(published_at_ms * 1000, lengths), _INSTANT),
        pa.repeat(pa.scalar(claimed_at_ms and claimed_at_ms * 1000, _INSTANT), count),
    ]
    return pa.RecordBatch.from_arrays(columns, schema=SCHEMA)


def _ids(serials: NDArray[np.int64], boot_ids: NDArray[np.int64]) -> pa.Array:
    digits = np.column_stack([serials, boot_ids]).astype(">i8").tobytes().hex().encode()
    wide = np.frombuffer(digits, np.uint8).reshape(-1, 32)
    text = np.full((len(wide), _ID_BYTES), ord("-"), np.uint8)
    text[:, :12], text[:, 13:] = wide[:, 4:16], wide[:, 20:]
    offsets = np.arange(len(text) + 1, dtype=np.int32) * _ID_BYTES
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.string(), len(text), buffers)


def _offsets(content: Block, lengths: Part) -> NDArray[np.int32]:
    counts = np.frombuffer(content.parts[lengths], np.int32)
    offsets = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def _strings(kind: pa.DataType, content: Block, lengths: Part, valid: object = None) -> pa.Array:
    offsets = _offsets(content, lengths)
    buffers = [valid, pa.py_buffer(offsets), pa.py_buffer(content.parts[lengths + 1])]
    return pa.Array.from_buffers(kind, len(offsets) - 1, buffers)


def _keys(content: Block, count: int) -> pa.Array:
    if not content.parts[Part.KEY_LENGTHS]:
        return pa.nulls(count, pa.string())
    present = np.frombuffer(content.parts[Part.KEY_LENGTHS], np.int32) > 0
    valid = pa.py_buffer(np.packbits(present, bitorder="little"))
    return _strings(pa.string(), content, Part.KEY_LENGTHS, valid)


def _headers(content: Block, count: int) -> pa.Array:
    any_headers = bool(content.parts[Part.HEADER_COUNTS])
    offsets = (
        _offsets(content, Part.HEADER_COUNTS) if any_headers else np.zeros(count + 1, np.int32)
    )
    names = _strings(pa.string(), content, Part.NAME_LENGTHS)
    return pa.MapArray.from_arrays(
        offsets, names, _strings(pa.string(), content, Part.VALUE_LENGTHS)
    )
