"""Joining what the index knows of messages with their content in the journal."""

import asyncio
from array import array
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from headrace.broker.clock import Clock
from headrace.broker.loop_scheduler import TimeSlicer
from headrace.core.index.run import PRIORITY_OF, Origin, Run
from headrace.journal.block_reader import BlockReader
from headrace.wire.batch import ID_SPAN, Batch, Column
from headrace.wire.block import Block

T = TypeVar("T")


class MessageLoader:
    """Reads batches, and tracks the reads so that compaction drops nothing that one needs."""

    def __init__(self, blocks: BlockReader, clock: Clock) -> None:
        self.blocks = blocks
        self._clock = clock
        self._reads: set[asyncio.Task[Any]] = set()

    def start(self, read: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Run work that holds addresses. Call it in the step in which they were looked up."""
        task = asyncio.get_running_loop().create_task(read)
        self._reads.add(task)
        task.add_done_callback(self._reads.discard)
        return task

    async def finish_reads(self) -> None:
        """After this, nobody holds an address that was looked up before the call."""
        if self._reads:
            await asyncio.wait(list(self._reads))

    def cancel_reads(self) -> None:
        for task in self._reads:
            task.cancel()

    async def content(self, origin: Origin, count: int) -> Block:
        block = await self.blocks.get(origin.address, count)
        block = block.cut(origin.slot, origin.slot + count)
        if origin.note:
            block = block.with_headers((await self.blocks.get(origin.note)).headers(0))
        return block

    async def contents(self, pieces: Sequence[tuple[Origin, int]]) -> list[Block]:
        slicer, blocks = TimeSlicer(self._clock), []
        for piece in pieces:
            await slicer.pace()
            blocks.append(await self.content(*piece))
        return blocks

    async def batch(self, queue: str, runs: Sequence[Run]) -> Batch:
        pieces = [(origin, count) for origin, count, _ in whole_pieces(runs)]
        return assemble(queue, runs, await self.contents(pieces))


def whole_pieces(runs: Sequence[Run]) -> list[tuple[Origin, int, list[Run]]]:
    """Rejoin runs that a page's end divided, so that their block is used whole, without a copy."""
    pieces: list[tuple[Origin, int, list[Run]]] = []
    for run in runs:
        if pieces and run.follows(pieces[-1][2][-1]):
            origin, count, alike = pieces.pop()
            pieces.append((origin, count + len(run.codes), [*alike, run]))
        else:
            pieces.append((run.origin, len(run.codes), [run]))
    return pieces


def assemble(
    queue: str, runs: Sequence[Run], contents: Sequence[Block], lease: int = 0, lease_ms: int = 0
) -> Batch:
    id_spans, codes = bytearray(), bytearray()
    for run in runs:
        serial, boot_id, at_ms, _, _, _, redrives = run.origin
        id_spans += ID_SPAN.pack(run.position, len(run.codes), serial, boot_id, at_ms, redrives)
        codes += run.codes
    columns, content = _join_columns(runs), Block.join(contents)
    return Batch(queue, lease, lease_ms, id_spans, codes.translate(PRIORITY_OF), columns, content)


def _join_columns(runs: Sequence[Run]) -> "dict[Column, array[int]]":
    if len(runs) == 1:
        return runs[0].public_columns
    of_runs = [run.public_columns for run in runs]
    joined = {which: array(which.typecode) for each in of_runs for which in each}
    for which, column in joined.items():
        for run, each in zip(runs, of_runs, strict=True):
            column += each.get(which) or which.zeros(len(run))
    return joined
