"""A cache's log of values. This package's docstring tells why the order of the steps is safe."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shmtensor._items import items
from shmtensor._items.cache import cache_layout, cache_sizing
from shmtensor._items.cache.cache_growth import Growth
from shmtensor._items.cache.cache_index import NOWHERE
from shmtensor._items.cache.cache_layout import (
    BASE,
    EVICTS,
    FLOOR,
    IS_CRAMPED,
    IS_GROWN,
    LOG_SIZE,
    OLD_RING,
    SERIAL,
    Shape,
)
from shmtensor._items.cache.cache_locks import WritersOpening, in_the_way, order_accesses
from shmtensor._items.items import Copy
from shmtensor._os import libc, locks
from shmtensor._segments.mapping import HUGE_PAGE, MappedSegment
from shmtensor._tree.leaves import Buffer
from shmtensor._units import KIB, MIB
from shmtensor.errors import OutOfSpaceError

Pair = tuple[bytes, items.Item]  # a key, which states its own length, and its value

_MOST_TRIES = 16  # for a range that no one has locked
_MOMENT = 0.25  # seconds for which we wait while the log's shape is being changed
_CLOSED = Shape(serial=-1, floor=1 << 63, base=1 << 63, old_ring=0)  # it has no values
_LARGE = MIB  # from this size on, other threads may run while a value is copied
_SHORT = 4 * KIB  # a record below this size is quicker to join to its head than to copy by itself
_HEAD = items.HEAD.size
_read_head = items.HEAD.unpack_from


class _Mapped(NamedTuple):
    view: memoryview
    array: Buffer
    address: int
    mapping: MappedSegment


class Log:
    """Each value is an item, followed by its key."""

    def __init__(self, fd: int, header: memoryview, growth: Growth) -> None:
        self._fd = fd
        self._header = header
        self._growth = growth
        self._start = cache_sizing.log_start(fd, header)
        self.evicts = bool(header[EVICTS])
        self._shape = _CLOSED
        self._waited_for = 0  # the last odd SERIAL that did not pass in a moment
        self.mapped = self._map()

    def _map(self) -> _Mapped:
        """Map as much as `max_bytes` allows now. Threads may go on using the earlier mapping."""
        most = max(cache_layout.max_bytes(self._header), self._header[LOG_SIZE])
        mapping = MappedSegment(self._start + cache_layout.in_huge_pages(most))
        mapping.map(self._fd, "shared")
        array = np.asarray(mapping)[self._start :]
        mapped = _Mapped(array.data, array, mapping.address + self._start, mapping)
        self.mapped = mapped
        return mapped

    def divert(self, mapping: MappedSegment) -> None:
        """In a forked child: send the rest of a copy nowhere, as only the parent has its lock."""
        mapping.map(self._fd, "copy_on_write")
        self._map()

    def shape(self) -> Shape:
        header = self._header
        shape = self._shape
        if header[SERIAL] == shape.serial:
            return shape
        deadline = time.monotonic() + _MOMENT
        while True:
            serial = header[SERIAL]
            locks.fence()
            shape = Shape(serial, header[FLOOR], header[BASE], header[OLD_RING])
            locks.fence()
            if serial % 2 == 0 and header[SERIAL] == serial:
                self._shape = shape
                return shape
            if serial % 2 and (serial == self._waited_for or time.monotonic() > deadline):
                self._waited_for = serial
                return _CLOSED
            time.sleep(0.0005)

    def end(self) -> int:
        return os.lseek(self._fd, 0, os.SEEK_CUR)

    def _take(self, nbytes: int) -> int:
        """Take the next `nbytes` of the log, atomically, and return their position."""
        return os.lseek(self._fd, nbytes, os.SEEK_CUR) - nbytes

    def oldest(self) -> int:
        """The first position that is not gone."""
        while True:
            shape = self.shape()
            oldest = self._oldest(shape)
            if shape is _CLOSED or self._header[SERIAL] == shape.serial:
                return oldest

    def _oldest(self, shape: Shape) -> int:
        if not (self.evicts and self._header[IS_GROWN]):
            return shape.floor
        lapped = self.end() - self._header[LOG_SIZE]
        return lapped if lapped > shape.base else shape.floor

    @property
    def nbytes(self) -> int:
        return max(min(self.end() - self.shape().base, self._header[LOG_SIZE]), 0)

    # Reading

    def read(self, position: int, key: bytes) -> Copy | None:
        """A copy of the item at a position, if it is this key's.

        Most hits take the first branch, which does the work of `_read` with fewer calls.
        """
        header = self._header
        serial, _, base, _ = self._shape
        view = self.mapped.view
        offset = position - base
        has_wrapped = self.evicts and header[IS_GROWN]
        if 0 <= offset <= len(view) - _HEAD and offset < header[LOG_SIZE] and not has_wrapped:
            # The address depends on the position, so no CPU reads the value too early.
            size = _read_head(view, offset)[1]
            if size < _LARGE:
                copy = bytearray(view[offset : offset + size + len(key)])
                order_accesses()
                has_wrapped = self.evicts and header[IS_GROWN]
                if not has_wrapped and header[SERIAL] == serial and copy[size:] == key:
                    return copy
        while True:
            shape = self.shape()
            found = self._read(shape, position, key)
            if shape is _CLOSED or header[SERIAL] == shape.serial:
                return found

    def _read(self, shape: Shape, position: int, key: bytes) -> Copy | None:
        """Copy first, and then check that no writer took the range in the meantime."""
        if position < shape.floor:
            return None
        ring = shape.old_ring if position < shape.base else self._header[LOG_SIZE]
        if not ring:
            return None
        view, array, _, _ = self._mapped_to(ring)
        offset = (position - shape.base) % ring
        size = _read_head(view, offset)[1] if offset + _HEAD <= ring else ring
        stop = offset + size + len(key)
        copy: Copy
        if stop - offset > ring:  # it is another value's bytes
            return None
        if stop > ring:
            copy = np.concatenate([array[offset:ring], array[: stop - ring]])
        elif size < _LARGE:
            copy = bytearray(view[offset:stop])
        else:
            copy = array[offset:stop].copy()
        order_accesses()
        is_whole = position >= self._oldest(shape)
        return copy if is_whole and bytes(copy[size:]) == key else None

    def _mapped_to(self, size: int) -> _Mapped:
        mapped = self.mapped
        return mapped if size <= len(mapped.view) else self._map()

    def view(self) -> memoryview:
        """All of the log. Unless it evicts, each value stays where it is until a clear."""
        size = self._header[LOG_SIZE]
        return self._mapped_to(size).view[:size]

    def key_at(self, position: int) -> bytes:
        """The key of the value at a position. It is right only if `read` then finds it there."""
        ring = self._header[LOG_SIZE] or 1
        view = self._mapped_to(ring).view
        offset = (position - self.shape().base) % ring

        def after_item(nbytes: int) -> bytes:
            spans = _spans(offset + _read_head(view, offset)[1], min(nbytes, ring), ring)
            return b"".join([view[at : at + length] for at, length in spans])

        start, colon, _ = after_item(4096).partition(b":")
        has_length = start[:1] != b"i" and start[1:].isdigit()
        return after_item(len(start) + len(colon) + (int(start[1:]) if has_length else 0))

    # Writing

    def could_hold(self, size: int) -> bool:
        """Whether so many bytes would fit if the log were empty, and as large as it may grow."""
        return size <= self._header[LOG_SIZE] or size <= cache_layout.largest_log(self._header)

    def append_many(self, pairs: Sequence[Pair], opening: WritersOpening) -> list[int]:
        """As `append`, but it stores as many as there is room for, and returns each position."""
        sizes = [size_of(key, item) for key, item in pairs]
        total = sum(sizes)
        if self.could_hold(4 * total):  # or else the batch might wipe out a whole ring
            position = self._append(pairs, sizes, total, opening)
            if position != NOWHERE:
                return list(itertools.accumulate(sizes[:-1], initial=position))
        return [self.append(key, item, opening) for key, item in pairs]

    def append(self, key: bytes, item: items.Item, opening: WritersOpening) -> int:
        """Returns the value's position, or NOWHERE if there is no room for it.

        Otherwise its range stays locked, until the caller ends that and the index's locks at once.
        """
        size = size_of(key, item)
        return self._append([(key, item)], [size], size, opening)

    def _append(
        self, pairs: Sequence[Pair], sizes: list[int], total: int, opening: WritersOpening
    ) -> int:
        """Store the values in one range, and return its position."""
        header = self._header
        for _ in range(_MOST_TRIES):
            shape = self.shape()
            if shape is _CLOSED:
                self._growth.repair()
                continue
            # A value that will not fit must not use up the room that smaller ones could have.
            has_room = self._make_room(shape, self.end(), total)
            if has_room and header[SERIAL] == shape.serial:
                position = self._take(total)
                has_room = self._reaches(shape, position - shape.base + total)
                if has_room and self._write(shape, position, pairs, sizes, opening):
                    return position
            if not has_room and header[SERIAL] == shape.serial:
                break
        return NOWHERE

    def _make_room(self, shape: Shape, position: int, size: int) -> bool:
        """Whether so many bytes can go at this position. The log is grown if need be."""
        header = self._header
        used = position - shape.base
        ring = header[LOG_SIZE]
        if used + size <= ring:
            return True
        if not self.could_hold(size):
            return False
        if header[IS_CRAMPED] and ring:
            ends_a_lap = (used - 1) % ring + size >= ring
            self._growth.offer_to_grow_log(size, is_urgent=ends_a_lap)
        return self._reaches(shape, used + size) and size <= header[LOG_SIZE]

    def _reaches(self, shape: Shape, needed: int) -> bool:
        """Whether the log, in this shape, can hold a value that ends so far from its base."""
        header = self._header
        while needed > header[LOG_SIZE] and not header[IS_GROWN]:
            if header[SERIAL] != shape.serial:
                return False
            self._growth.grow_log(needed)
        if needed <= header[LOG_SIZE]:
            return True
        locks.fence()  # the size is final only if we read it after the flag
        return header[SERIAL] == shape.serial and (self.evicts or needed <= header[LOG_SIZE])

    def _write(
        self,
        shape: Shape,
        position: int,
        pairs: Sequence[Pair],
        sizes: list[int],
        opening: WritersOpening,
    ) -> bool:
        """Returns False if another writer has part of the range, or the range is ours no longer."""
        header = self._header
        ring = header[LOG_SIZE]
        total = sum(sizes)
        offset = position - shape.base
        if total > ring:  # it has been cleared
            return False
        mapped = self._mapped_to(ring)
        is_written = False
        try:
            opening.filling = mapped.mapping
            for at, length in _spans(offset, total, ring):
                if not locks.try_lock(opening.file.fd, self._start + at, length):
                    self._pass_over(opening, self._start + at, length)
                    return False
            if position < self._oldest(shape) or header[SERIAL] != shape.serial:
                return False
            if offset < ring and (offset - 1) // HUGE_PAGE != (offset + total - 1) // HUGE_PAGE:
                self._allocate(mapped, offset, offset + total, ring)
            for (key, item), size in zip(pairs, sizes, strict=True):
                _copy(mapped, offset % ring, key, item, ring)
                offset += size
            order_accesses()  # the values must be whole before the index names them
            is_written = header[SERIAL] == shape.serial and mapped is self.mapped  # see `divert`
        finally:
            opening.filling = None
            if not is_written:
                opening.unlock()
        return is_written

    def _pass_over(self, opening: WritersOpening, start: int, length: int) -> None:
        """Take the rest of the locked range that these bytes of the file run into."""
        rest = in_the_way(opening.file.fd, start, length).stop - (start + length)
        if rest > 0:
            self._take(rest + -rest % _HEAD)

    def _allocate(self, mapped: _Mapped, start: int, end: int, ring: int) -> None:
        """The writer whose range enters a new huge page gets that page for all who follow."""
        for low in range(start + -start % HUGE_PAGE, min(end, ring), HUGE_PAGE):
            size = min(HUGE_PAGE, ring - low)
            try:
                # As in `HostWriter`: only a range that has a page already can be collapsed.
                os.posix_fallocate(self._fd, self._start + low, 1)
                if size == HUGE_PAGE:
                    libc.madvise(mapped.address + low, size, libc.MADV_COLLAPSE)
                os.posix_fallocate(self._fd, self._start + low, size)
            except OSError as error:
                raise OutOfSpaceError(f"no memory for the cache: {error.strerror}") from None


def size_of(key: bytes, item: items.Item) -> int:
    """What a value and its key take in the log."""
    size = item.size + len(key)
    return size + -size % _HEAD  # so that the ring never ends in a head


def _spans(offset: int, size: int, ring: int) -> list[tuple[int, int]]:
    """A range's offset and size in the log, or its two parts' if the ring ends in it."""
    offset %= ring
    first = ring - offset
    return [(offset, size)] if first >= size else [(offset, first), (0, size - first)]


def _copy(mapped: _Mapped, offset: int, key: bytes, item: items.Item, ring: int) -> None:
    view = mapped.view
    stop = offset + item.size
    end = stop + len(key)
    if end <= ring and not item.pieces and item.size < _SHORT:
        view[offset:end] = items.HEAD.pack(item.end, item.size) + item.record + key
    elif end <= ring:
        item.write(view[offset:stop], mapped.address + offset)
        view[stop:end] = key
    else:
        data = item.copy().tobytes() + key
        first = ring - offset
        view[offset:ring] = data[:first]
        view[: len(data) - first] = data[first:]
