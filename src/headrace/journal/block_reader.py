"""Reading blocks back by address: checked, and cached within a fixed budget."""

from collections import OrderedDict

from headrace.errors import Damaged
from headrace.journal.frame_builder import BLOCK_HEADER, block_checksum
from headrace.journal.store import Source, Unreadable
from headrace.wire.block import Block

_CACHE_BYTES = 16 * 2**20
_ENTRY_BYTES = 2500  # What a decoded block costs beyond its data.
_FIRST_READ_BYTES = 4096
_MAX_FIRST_READ_BYTES = 2**19


class BlockReader:
    """Raises `Damaged` if a block fails its checksum, and `Unreadable` if it cannot be read."""

    def __init__(self, store: Source) -> None:
        self._store = store
        self._cache: OrderedDict[int, tuple[Block, int]] = OrderedDict()
        self._cached_bytes = 0
        self._likely_bytes = _FIRST_READ_BYTES  # A block is often as large as the one before.

    def cached(self, address: int) -> Block | None:
        if entry := self._cache.get(address):
            self._cache.move_to_end(address)
            return entry[0]
        return None

    async def get(self, address: int, wanted: int = 0) -> Block:
        """`wanted` is how many of its messages the caller needs. If all, it is not cached."""
        if (cached := self.cached(address)) is not None:
            return cached
        data = await self.read(address)
        block, cost = Block.decode(data), len(data) + _ENTRY_BYTES
        is_used_up = len(block) == wanted > 1
        if address not in self._cache and cost < _CACHE_BYTES // 8 and not is_used_up:
            self._cache[address] = block, cost
            self._cached_bytes += cost
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1][1]
        return block

    async def read(self, address: int) -> memoryview:
        """Read a block's bytes from the store, and never from the cache."""
        try:
            data = await self._store.read(address, self._likely_bytes)
            length, checksum = BLOCK_HEADER.unpack_from(data.ljust(BLOCK_HEADER.size, b"\xff"))
            end = BLOCK_HEADER.size + length
            if end > len(data):
                data = await self._store.read(address, end)
            elif len(data) > 2 * max(end, _FIRST_READ_BYTES):
                data = data[:end]  # Or the block would keep all of it alive.
            self._likely_bytes = min(max(end, _FIRST_READ_BYTES), _MAX_FIRST_READ_BYTES)
        except OSError as error:
            where = self._store.describe(address)
            raise Unreadable(f"cannot read {where}: {error.strerror}; try again") from error
        body = memoryview(data)[BLOCK_HEADER.size : end]
        if not body or len(body) != length or block_checksum(body, address) != checksum:
            raise Damaged(f"the journal is damaged in {self._store.describe(address)}")
        return body
