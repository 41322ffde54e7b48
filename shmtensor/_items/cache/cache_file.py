"""One process's use of a cache's file. Values are appended to the log, and then put in the index.

A value that is *set* always takes its key. One that was built on a miss only *fills* it: it is
dropped if the key was set, removed or cleared during the build, since it may be the older one.
"""

from __future__ import annotations

import hashlib
import mmap
import time
from collections.abc import Sequence
from typing import NamedTuple

from shmtensor._items import items
from shmtensor._items.cache import cache_layout, cache_sizing
from shmtensor._items.cache.cache_growth import Growth
from shmtensor._items.cache.cache_index import NOWHERE, Index
from shmtensor._items.cache.cache_layout import DROPPED, LEVELS, REMOVAL_MARKS, SET_MARKS
from shmtensor._items.cache.cache_locks import Own
from shmtensor._items.cache.cache_log import Log
from shmtensor._items.items import Copy
from shmtensor._os import locks
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._session import forks
from shmtensor._session.holds import Grant

_new_hash = hashlib.blake2b(digest_size=8).copy  # twice as fast as its constructor


class Miss(NamedTuple):
    """How a key stood before its value was built."""

    key: bytes
    digest: bytes
    mark: int  # which of the marks is the key's
    removal: int  # what its mark of removals held
    position: int


class CacheFile:
    """A mapped cache. Keys and values are only bytes here."""

    def __init__(self, grant: Grant) -> None:
        self.hold = grant.hold
        (self.handle,) = grant.handles
        fd = self.handle.fd
        with cache_sizing.Sizer(fd) as sizer:
            memory = mmap.mmap(fd, cache_sizing.log_start(fd, sizer.header))
        self.header = memoryview(memory).cast("Q")
        self.index = Index(memory)
        self._growth = Growth(grant.hold, fd, self.header)
        self.log = Log(fd, self.header, self._growth)
        self._own: Own | None = None
        _files.add(self)

    def _open_own(self) -> Own:
        own = Own(self.handle.fd)
        self._own = own
        return own

    # Reading

    def read(self, key: bytes) -> Copy | None:
        """A copy of the key's item. This counts as a hit or a miss."""
        hashed = _new_hash()
        hashed.update(key)
        position = self.index.position(hashed.digest())
        found = None if position == NOWHERE else self.log.read(position, key)
        own = self._own or self._open_own()
        self.header[own.row + 1 if found is None else own.row] += 1
        return found

    def look(self, key: bytes, digest: bytes) -> tuple[Copy | None, Miss]:
        """As `read`, for a caller that may go on to fill the key, and that does the counting."""
        mark = _mark_of(digest)
        removal = self.header[REMOVAL_MARKS[mark]]
        position = self.index.position(digest)
        found = None if position == NOWHERE else self.log.read(position, key)
        return found, tuple.__new__(Miss, (key, digest, mark, removal, position))

    def tally(self, hits: int, misses: int) -> None:
        own = self._own or self._open_own()
        self.header[own.row] += hits
        self.header[own.row + 1] += misses

    def has(self, key: bytes) -> bool:
        return self.index.position(digest_of(key)) >= self.log.oldest()

    def count(self) -> int:
        return self.index.count(self.log.oldest())

    @property
    def nbytes(self) -> int:
        """The bytes in use, of the index and of the log."""
        return cache_layout.level_start(self.header[LEVELS]) + self.log.nbytes

    # Writing

    def clear(self) -> None:
        self._growth.clear()

    def remove(self, key: bytes) -> None:
        digest = digest_of(key)
        self._move_and_mark(digest, NOWHERE, REMOVAL_MARKS)

    def set(self, key: bytes, item: items.Item) -> bool:
        """Returns False if the cache is too full for it."""
        forks.notice()
        own = self._own or self._open_own()
        (position,) = self.log.append([(key, item)], own)
        if position == NOWHERE:
            return False
        digest = digest_of(key)
        is_final = False
        while True:
            with own.lock:
                try:
                    is_added = self._add(own, digest, position, self.log.oldest(), is_final)
                finally:
                    own.unlock()
            if is_added:
                self._move_and_mark(digest, position, SET_MARKS)
            if is_added or is_final:
                return is_added
            is_final = not self._growth.grow_index()

    def _move_and_mark(self, digest: bytes, position: int, marks: list[int]) -> None:
        """A fill may have looked at the key just before, and be about to write its place.

        If it does so before our second move, that undoes it. If later, it sees the new mark.
        """
        self.index.move(digest, position)
        locks.fence()
        self.header[marks[_mark_of(digest)]] = time.monotonic_ns()
        locks.fence()
        self.index.move(digest, position)

    def fill(self, misses: Sequence[Miss], values: Sequence[items.Item], since: int) -> bool:
        """Store what was built. The log ended at `since` before the keys were looked for.

        Returns False if the cache is too full for some of them.
        """
        forks.notice()
        if self._has_lost(since):
            return True
        own = self._own or self._open_own()
        pairs = [(miss.key, item) for miss, item in zip(misses, values, strict=True)]
        positions = self.log.append(pairs, own)
        left = [each for each in zip(misses, positions, strict=True) if each[1] != NOWHERE]
        # A clear that comes after this check also takes the positions that we have now.
        if self.log.shape().floor > since:
            return True
        is_final = False
        while left:
            oldest = self.log.oldest()
            with own.lock:
                try:
                    left = [each for each in left if not self._fill(own, *each, oldest, is_final)]
                finally:
                    own.unlock()
            if is_final:
                break
            is_final = bool(left) and not self._growth.grow_index()
        return not left and NOWHERE not in positions

    def _has_lost(self, since: int) -> bool:
        """Whether it was cleared since then, or may have dropped a value that was set."""
        return self.log.oldest() > since or self.header[DROPPED] > since

    def _fill(self, own: Own, miss: Miss, position: int, oldest: int, is_final: bool) -> bool:
        """Returns False if the index has no place for it."""
        header = self.header
        _, digest, mark, removal, seen = miss
        last_set = header[SET_MARKS[mark]]
        found = self.index.position(digest)
        if header[REMOVAL_MARKS[mark]] != removal or found not in (seen, NOWHERE):
            return True
        if not self._add(own, digest, position, oldest, is_final):
            return False
        locks.fence()
        if header[SET_MARKS[mark]] != last_set or header[REMOVAL_MARKS[mark]] != removal:
            self._move_and_mark(digest, NOWHERE, REMOVAL_MARKS)  # we may have hidden a newer value
        return True

    def _add(self, own: Own, digest: bytes, position: int, oldest: int, is_final: bool) -> bool:
        """If the index `is_final`, a cache that evicts gives up the oldest key in the way."""
        if is_final and self.log.evicts:
            oldest = max(self.index.oldest_rival(digest) + 1, oldest)
            self.header[DROPPED] = max(self.header[DROPPED], oldest)
        return self.index.add(own.file.fd, digest, position, oldest)

    def take_values_of(self, other: CacheFile) -> None:
        """Copy another cache's values, oldest first, to the keys that have none here."""
        for position in other.index.positions(other.log.oldest()):
            key = other.log.key_at(position)
            since = self.log.end()
            ours, miss = self.look(key, digest_of(key))
            theirs = other.log.read(position, key)
            if ours is None and theirs is not None:
                self.fill([miss], [items.Item.stored(theirs)], since)


def digest_of(key: bytes) -> bytes:
    hashed = _new_hash()
    hashed.update(key)
    return hashed.digest()


def _mark_of(digest: bytes) -> int:
    return int.from_bytes(digest) % len(SET_MARKS)


_files: WeakRegistry[CacheFile] = WeakRegistry()


@forks.in_child
def _leave_the_parents_locks() -> None:
    for file in _files:
        file._own = None
