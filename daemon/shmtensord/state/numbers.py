"""The last version number of each name, deleted ones too, in 20 bytes for each.

A name is known only by a 64-bit digest. If two names had the same one, they would share a counter,
and the numbers of each would still rise.
"""

import functools
import hashlib
import struct
from collections.abc import Callable, Iterator

from shmtensord.state.model import Key

MAX_NAMES = 1_000_000

_ITEM = struct.Struct("<8sQI")  # a digest, its number, and its row in the stored table
_BUCKETS = 1024
FLOOR = bytes(8)  # stands in for a digest in row 0, whose number is the floor

OnChange = Callable[[int, bytes, int], object]  # takes a row, and its new digest and number


@functools.lru_cache(8)  # a commit looks its name up several times
def _digest(key: Key) -> bytes:
    return hashlib.sha256(f"{key.owner} {key.name}".encode()).digest()[:8]


class LastNumbers:
    """Past `MAX_NAMES`, each new name takes the row of one that has long been unused.

    The highest number that was forgotten in this way is the *floor*. Any name without a row counts
    as having reached the floor, so no name's numbers ever fall.
    """

    def __init__(self) -> None:
        # Python's own objects would take ten times the memory of these packed items.
        self._buckets = [bytearray() for _ in range(_BUCKETS)]
        self._floor = 0
        self.num_rows = 1  # with the floor's

    def last(self, key: Key, current: int | None = None) -> int:
        """For a name with no row, the number of its `current` version is better than the floor."""
        _, bucket, at = self._find(key)
        return (current or self._floor) if at < 0 else _ITEM.unpack_from(bucket, at)[1]

    def __contains__(self, key: Key) -> bool:
        return self._find(key)[2] >= 0

    def raise_to(self, key: Key, number: int, on_change: OnChange = lambda *_: None) -> None:
        """`on_change` is called before each change, and prevents it by raising."""
        digest, bucket, at = self._find(key)
        if number > (self._floor if at < 0 else _ITEM.unpack_from(bucket, at)[1]):
            self._set(digest, bucket, at, number, on_change)

    def merge(self, digest: bytes, number: int) -> None:
        """Take in a row of another table, unless ours is as high."""
        if digest == FLOOR:
            self._floor = max(self._floor, number)
            return
        _, bucket, at = self._locate(digest)
        if at < 0 or number > _ITEM.unpack_from(bucket, at)[1]:
            self._set(digest, bucket, at, number, lambda *_: None)

    def _set(
        self, digest: bytes, bucket: bytearray, at: int, number: int, on_change: OnChange
    ) -> None:
        if at < 0 and self.num_rows > MAX_NAMES and bucket:
            at = 0  # a bucket's first item is the one that has gone longest without a change
            floor = max(self._floor, _ITEM.unpack_from(bucket)[1])
            on_change(0, FLOOR, floor)
            self._floor = floor
        row = self.num_rows if at < 0 else _ITEM.unpack_from(bucket, at)[2]
        on_change(row, digest, number)
        if at >= 0:
            del bucket[at : at + _ITEM.size]
        self.load(row, digest, number)

    def load(self, row: int, digest: bytes, number: int) -> None:
        """Take in a row that is not here yet."""
        if not row:
            self._floor = number
            return
        self._bucket(digest).extend(_ITEM.pack(digest, number, row))
        if row >= self.num_rows:
            self.num_rows = row + 1

    def rows(self) -> Iterator[tuple[int, bytes, int]]:
        """In no order, each as `load` takes it."""
        yield 0, FLOOR, self._floor
        for bucket in self._buckets:
            yield from ((row, digest, number) for digest, number, row in _ITEM.iter_unpack(bucket))

    def _bucket(self, digest: bytes) -> bytearray:
        return self._buckets[(digest[0] << 8 | digest[1]) % _BUCKETS]

    def _find(self, key: Key) -> tuple[bytes, bytearray, int]:
        """A name's digest, its bucket, and its offset there, which is -1 if it has no row."""
        return self._locate(_digest(key))

    def _locate(self, digest: bytes) -> tuple[bytes, bytearray, int]:
        bucket = self._bucket(digest)
        at = bucket.find(digest)
        while at > 0 and at % _ITEM.size:  # the same bytes, by chance, in the middle of an item
            at = bucket.find(digest, at + 1)
        return digest, bucket, at
