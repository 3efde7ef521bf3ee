"""Recent dedup ids, packed: 40 bytes each, in buckets that are searched as bytes."""

import struct
from hashlib import blake2b

_ENTRY = struct.Struct("<16sqqq")  # Digest, expiry, and the serial and boot id of the first id.
BUCKETS = 2**14


def digest(queue: int, dedup_id: str) -> bytes:
    return blake2b(dedup_id.encode(), digest_size=16, salt=queue.to_bytes(8, "little")).digest()


def entry(digest: bytes, expires_at_ms: int, serial: int, boot_id: int) -> bytes:
    return _ENTRY.pack(digest, expires_at_ms, serial, boot_id)


class DedupIds:
    """The dedup ids of all queues. A digest is salted with its queue's generation."""

    def __init__(self) -> None:
        # Immutable values, so that a snapshot needs only a shallow copy.
        self.buckets: dict[int, bytes] = {}
        self.count = 0
        self._swept = 0

    def add(self, entries: bytes) -> None:
        for offset in range(0, len(entries), _ENTRY.size):
            packed = entries[offset : offset + _ENTRY.size]
            bucket = _bucket(packed)
            self.buckets[bucket] = self.buckets.get(bucket, b"") + packed
            self.count += 1

    def adopt(self, entries: bytes) -> None:
        """Add a whole bucket from a snapshot."""
        self.buckets[_bucket(entries)] = entries
        self.count += len(entries) // _ENTRY.size

    def find(self, digest: bytes, now_ms: int) -> tuple[int, int] | None:
        """The id that was first published under this digest, if its window is still open."""
        entries = self.buckets.get(_bucket(digest), b"")
        offset = entries.rfind(digest)
        if offset < 0 or offset % _ENTRY.size:
            return None
        _, expires_at_ms, serial, boot_id = _ENTRY.unpack_from(entries, offset)
        return (serial, boot_id) if expires_at_ms > now_ms else None

    def sweep(self, now_ms: int, buckets: int) -> None:
        """Forget the expired ids in the next few buckets. `find` ignores them anyway."""
        for _ in range(buckets if self.count else 0):
            self._swept = (self._swept + 1) % BUCKETS
            entries = self.buckets.get(self._swept)
            if not entries or min(memoryview(entries).cast("q")[2::5]) > now_ms:
                continue
            kept = [_ENTRY.pack(*each) for each in _ENTRY.iter_unpack(entries) if each[1] > now_ms]
            self.count -= len(entries) // _ENTRY.size - len(kept)
            self.buckets[self._swept] = b"".join(kept)
            if not kept:
                del self.buckets[self._swept]

    def check_invariants(self) -> None:
        size_bytes = sum(map(len, self.buckets.values()))
        assert size_bytes == self.count * _ENTRY.size, "the dedup ids are miscounted"


def _bucket(digest: bytes) -> int:
    return (digest[0] << 8 | digest[1]) % BUCKETS
