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

    def get_now(self, address: int, wanted: int = 0) -> Block | None:
        """Like `get`, but None if that might wait or raise."""
        if entry := self._cache.get(address):
            self._cache.move_to_end(address)
            return entry[0]
        data = self._store.read_now(address, self._likely_bytes)
        if data and len(data) < (end := _end_of(data)) <= _MAX_FIRST_READ_BYTES:
            data = self._store.read_now(address, end)
        body = self._checked(address, data) if data else None
        return self._decode(address, body, wanted) if body else None

    async def get(self, address: int, wanted: int = 0) -> Block:
        """`wanted` is how many of its messages the caller needs. If all, it is not cached."""
        if entry := self._cache.get(address):
            self._cache.move_to_end(address)
            return entry[0]
        return self._decode(address, await self.read(address), wanted)

    async def read(self, address: int) -> memoryview:
        """Read a block's bytes from the store, and never from the cache."""
        try:
            data = await self._store.read(address, self._likely_bytes)
            if (end := _end_of(data)) > len(data):
                data = await self._store.read(address, end)
        except OSError as error:
            where = self._store.describe(address)
            raise Unreadable(f"cannot read {where}: {error.strerror}; try again") from error
        if body := self._checked(address, data):
            return body
        raise Damaged(f"the journal is damaged in {self._store.describe(address)}")

    def _checked(self, address: int, data: bytes | bytearray) -> memoryview | None:
        """The block with which the data begins, if it is whole and intact."""
        if (end := _end_of(data)) > len(data):
            return None
        if len(data) > 2 * max(end, _FIRST_READ_BYTES):
            data = data[:end]  # Or the block would keep all of it alive.
        self._likely_bytes = min(max(end, _FIRST_READ_BYTES), _MAX_FIRST_READ_BYTES)
        body = memoryview(data)[BLOCK_HEADER.size : end]
        return body if block_checksum(body, address) == BLOCK_HEADER.unpack_from(data)[1] else None

    def _decode(self, address: int, body: memoryview, wanted: int) -> Block:
        block, cost = Block.decode(body), len(body) + _ENTRY_BYTES
        is_used_up = len(block) == wanted > 1
        if address not in self._cache and cost < _CACHE_BYTES // 8 and not is_used_up:
            self._cache[address] = block, cost
            self._cached_bytes += cost
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1][1]
        return block


def _end_of(data: bytes | bytearray) -> int:
    """How long the block with which the data begins says that it is, with its header."""
    return BLOCK_HEADER.size + int.from_bytes(data[:4], "little")
