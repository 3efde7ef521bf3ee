"""Copying the content of live messages into new blocks, for compaction and repair."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from headrace.broker.message_loader import MessageLoader
from headrace.core import records
from headrace.core.entities import Queue
from headrace.core.index.run import Run
from headrace.core.rules.publishing import BLOCK_BYTES
from headrace.core.state import Output
from headrace.wire.block import Block

MAX_RUNS = 256  # In one block, since they are all pointed at it in one step.


@dataclass(slots=True)
class Copy:
    """Content that has been written again, and at which the index does not yet point."""

    blocks: dict[int, bytes]  # By their new addresses.
    record: records.Relocated  # Points the messages at them.


async def copy(loader: MessageLoader, queue: Queue, runs: list[Run], output: Output) -> Copy:
    pieces = await loader.contents([(run.origin._replace(note=0), len(run)) for run in runs])
    notes = list({run.origin.note for run in runs} - {0})
    blocks = [Block.join(pieces).encode()]
    blocks += [(await loader.blocks.get(note)).encode() for note in notes]

    addresses = [output.add_block(block) for block in blocks]
    new_notes = dict(zip(notes, addresses[1:], strict=True))
    moves, slot = [], 0
    for run in runs:
        moves.append((*run.range, addresses[0], slot, new_notes.get(run.origin.note, 0)))
        slot += len(run)
    return Copy(
        dict(zip(addresses, blocks, strict=True)), records.Relocated(queue.generation, moves)
    )


def split_into_blocks(runs: Iterable[Run]) -> Iterator[list[Run]]:
    one_block: list[Run] = []
    size_bytes = 0
    for run in runs:
        size_bytes += sum(run.sizes)
        if one_block and (size_bytes > BLOCK_BYTES or len(one_block) == MAX_RUNS):
            yield one_block
            one_block, size_bytes = [], sum(run.sizes)
        one_block.append(run)
    if one_block:
        yield one_block
