"""Slots: reusable places for an item or a batch, which one process fills and another reads.

An *arena* is one segment of equal slots, owned by the daemon as an unnamed version. Through the
marks at its start, which `arena_layout` lays out, the two sides take turns with no message. The
writer marks a slot as QUEUED. The reader marks it with its own seat, and then as FREE when the last
view of it dies.

This is the writer's side, and `receiver` is the reader's. An arena has one writing process at a
time. Within that process, a slot belongs to whoever has its `Slot`.
"""

import collections
import contextlib
import mmap
import os
import time
from collections.abc import Container
from typing import Any, Self

import numpy as np

from shmtensor._entries.draft import Draft
from shmtensor._entries.terms import terms_of
from shmtensor._items import arena_layout, claims
from shmtensor._items.arena_layout import FREE, MARKS, QUEUED, RETIRED, SHAPE, WRITERS_SEAT
from shmtensor._os import libc, locks
from shmtensor._os.handles import Handle
from shmtensor._os.memory import array_interface
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._segments.mapping import HUGE_PAGE, MappedSegment
from shmtensor._session import forks
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Hold, Ticket
from shmtensor._tree.devices import aligned
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor._units import KIB, MIB
from shmtensor._wire.commands import GetStats
from shmtensor._wire.limits import new_id
from shmtensor.errors import (
    DaemonUnavailableError,
    InvalidRequestError,
    NotFoundError,
    OutOfSpaceError,
)

_SMALLEST_SLOT = 512
_SMALLEST_ARENA = 32 * KIB
_MAX_RESTARTS = 8  # of the daemon while we make one arena; our request may be what crashes it


class Arena:
    """An arena as either side has it mapped."""

    def __init__(self, fd: int, size: int, hold: Hold) -> None:
        self.id = hold.version_id
        self.key = arena_layout.key_of(self.id)
        self.mapping = MappedSegment(size)
        self.mapping.map(fd, "shared")
        self.mapping.set_hold(hold, 0)
        self.mapping.reused = True
        self.flags = np.asarray(self.mapping).data  # all of its bytes
        shape: tuple[int, int] = SHAPE.unpack_from(self.flags)
        self.slot_size, self.count = shape
        self.first_slot = aligned(MARKS + self.count)  # as an offset
        self.last_used = time.monotonic()
        # Gives a copy of the slots' marks, which other processes may change at any time.
        self.marks = self.flags[MARKS : MARKS + self.count].tobytes


class Slot:
    """A writer's claim on a slot. While it lives the slot is not free, whatever its mark says.

    `np.asarray` of it gives the slot's bytes, and keeps it alive.
    """

    __slots__ = ("__weakref__", "arena", "number", "offset")

    def __init__(self, arena: "WritersArena", number: int) -> None:
        self.arena = arena
        self.number = number
        self.offset = arena.first_slot + number * arena.slot_size

    @property
    def address(self) -> int:
        return self.arena.mapping.address + self.offset

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return array_interface(self.address, self.arena.slot_size)

    def mark(self, mark: int) -> None:
        self.arena.flags[MARKS + self.number] = mark

    def is_marked(self, mark: int) -> bool:
        return self.arena.flags[MARKS + self.number] == mark


class WritersArena(Arena):
    """An arena whose slots this process fills."""

    def __init__(self, file: Handle, size: int, hold: Hold) -> None:
        """`file` is an opening of our own, which has the writer's seat."""
        super().__init__(file.fd, size, hold)
        self.file = file
        self.is_inherited = False
        self.smallest = smallest_in(self.slot_size)
        # The slots that were reserved at a fork. A child may write to them, so none is used again.
        self.forked: set[int] = set()
        self.reserved: set[int] = set()  # the slots that the user is filling in place
        self._lines: dict[int, claims.Line] = collections.defaultdict(list)
        _written.add(self)

    @classmethod
    def create(cls, connection: Connection, queue: str | None, slot_size: int, count: int) -> Self:
        """`queue` is the id of the queue that it is for, or None if it is for batches."""
        size = aligned(MARKS + count) + slot_size * count
        size += -size % HUGE_PAGE if size > 8 * HUGE_PAGE else 0
        metadata = {"purpose": "a queue's items" if queue else "DataLoader batches", "slots": count}
        # Never `file_system`: /dev/shm is often tiny in a container.
        terms = terms_of(None, metadata, "file_descriptor", may_be_unnamed=True)
        terms.part_of = queue
        arena_id = arena_layout.id_of(queue, arena_layout.key_of(new_id())) if queue else ""
        with Draft(connection, terms, arena_id).begin(writable=True) as draft:
            (writer,) = draft.allocate([size])
            writer.fill()
            os.pwrite(writer.handle.fd, SHAPE.pack(slot_size, count), 0)
            writer.seal(writable=True)
            file = locks.reopen(writer.handle.fd)
            locks.try_lock(file.fd, WRITERS_SEAT)
            arena = cls(file, size, draft.hold)
            manifest = Manifest.of_views(0, [Layout.contiguous("uint8", [size])])
            manifest.place(0, manifest.add_storage(0, 0, size), 0)
            draft.commit(manifest, stay_leased=True)
        return arena

    @classmethod
    def take_over(cls, connection: Connection, arena_id: str) -> Self | None:
        """The arena with this id, if it still exists and its writer has gone."""
        try:
            hold, reply, handles = Ticket(connection, arena_id).claim(0)
        except NotFoundError:
            return None
        file = locks.reopen(handles[0].fd)
        if not locks.try_lock(file.fd, WRITERS_SEAT):
            return None
        arena = cls(file, reply.sizes[0], hold)
        arena.flags[RETIRED] = 0
        return arena

    def claim(self, number: int, mark: int) -> Slot | None:
        """The slot, if it has this mark and nothing else in this process has claimed it."""
        line = self._lines[number]
        if line or number in self.forked:
            return None
        slot = Slot(self, number)
        # Look at the mark only now. Until the claim, another put could have filled the slot.
        if claims.claim(line, slot) and self.flags[MARKS + number] == mark:
            return slot
        return None

    def take(self) -> Slot | None:
        """The first free slot, if any. That is the likeliest to be in the CPU's cache."""
        marks = self.marks()
        number = marks.find(FREE)
        while number >= 0:
            slot = self.claim(number, FREE)
            if slot:
                self.last_used = time.monotonic()
                return slot
            number = marks.find(FREE, number + 1)
        return None

    def is_empty(self) -> bool:
        return not (any(self.marks()) or any(self._lines.values()))

    def leave_to_the_parent(self) -> None:
        """In a forked child: make all of it private, but for the pages of the reserved slots."""
        self.is_inherited = True
        with self.file as with_the_seat:
            try:
                source = locks.reopen(with_the_seat.fd)
            except OutOfSpaceError:
                source = with_the_seat
            self.mapping.map(source.fd, "copy_on_write")
            for number in self.reserved & self.forked:
                # This mapping keeps the seat, so no other producer takes the arena over either.
                self._share(Slot(self, number))
            source.close()

    def _share(self, slot: Slot) -> None:
        before = slot.offset % mmap.PAGESIZE
        libc.mmap(
            slot.address - before,
            before + self.slot_size,
            mmap.PROT_READ | mmap.PROT_WRITE,
            mmap.MAP_SHARED | libc.MAP_FIXED,
            self.file.fd,
            slot.offset - before,
        )


class Pool:
    """A writer's arenas. It never waits for a slot, so a reader that keeps all cannot stall it."""

    def __init__(self, connection: Connection, queue: str | None = None) -> None:
        self._connection = connection
        self._queue = queue
        self.arenas: list[WritersArena] = []  # the oldest come first, and are used first
        _pools.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """An arena has one writer, so a copy of the pool starts with none."""
        return Pool, (self._connection, self._queue)

    def take_free(self, nbytes: int) -> Slot | None:
        """A slot of at least this size, if there is one. It stays free unless it is marked."""
        for arena in self.arenas:
            if arena.smallest <= nbytes <= arena.slot_size:
                slot = arena.take()
                if slot:
                    return slot
        return None

    def take(self, nbytes: int) -> Slot:
        """As `take_free`, but it asks the daemon for another arena if need be."""
        while True:
            pid = os.getpid()
            slot = None
            try:
                slot = self._take_or_grow(nbytes)
            except (OSError, ValueError):
                if pid == os.getpid():
                    raise
            # If a signal handler has forked, the child has closed the files that were in use, and
            # any new arena is the parent's.
            if pid != os.getpid():
                self.arenas.clear()
            elif slot:
                return slot

    def _take_or_grow(self, nbytes: int) -> Slot | None:
        slot = self.take_free(nbytes)
        if not slot:
            self.free_abandoned()
            slot = self.take_free(nbytes)
        if not slot:
            arena = self._another_arena(nbytes)
            self.arenas.append(arena)
            slot = arena.take()
        return slot

    def give_up(self, arena: WritersArena) -> None:
        """Its readers then let go of it too, as soon as they hold none of its slots."""
        with contextlib.suppress(ValueError):
            self.arenas.remove(arena)
        arena.flags[RETIRED] = 1

    def free_abandoned(self) -> None:
        """Free the slots that no one else will, such as those whose reader has died."""
        for arena in self.arenas.copy():
            self._free_abandoned_in(arena)

    def _free_abandoned_in(self, arena: WritersArena) -> None:
        for mark in set(arena.marks()) - {FREE}:
            if self._is_abandoned(arena, mark):
                self._free_all_with(arena, mark)

    def _free_all_with(self, arena: WritersArena, mark: int) -> None:
        numbers = [number for number, each in enumerate(arena.marks()) if each == mark]
        claimed = [arena.claim(number, mark) for number in numbers]
        # Ask again, now that none of them can be filled anew. The verdict holds for those that have
        # the mark both before it and after.
        if self._is_abandoned(arena, mark):
            spared = self._spared(arena, mark)
            for slot in claimed:
                if slot and slot.number not in spared and slot.is_marked(mark):
                    self._take_back(slot, mark)

    # A subclass may know more about what its marks mean, and where to find an arena.

    def _is_abandoned(self, arena: WritersArena, mark: int) -> bool:
        """Whether the slots with this mark have no one left to free them."""
        return mark != QUEUED and not locks.is_locked(arena.file.fd, mark, 1)

    def _spared(self, arena: WritersArena, mark: int) -> Container[int]:
        """The slots that are an exception to that."""
        return ()

    def _take_back(self, slot: Slot, mark: int) -> None:
        slot.mark(FREE)

    def _another_arena(self, nbytes: int) -> WritersArena:
        return self._new_arena(slot_size(nbytes), self._count_slots(nbytes))

    def _count_slots(self, nbytes: int) -> int:
        return sum(each.count for each in self.arenas if each.smallest <= nbytes <= each.slot_size)

    def _new_arena(self, size: int, in_use: int) -> WritersArena:
        """It has a quarter as many slots as are `in_use`, or fewer if there is no room for those.

        So a reader that keeps n items needs only about log(n) mappings.
        """
        count = max(1, in_use // 4, min(8, MIB // size), _SMALLEST_ARENA // size)
        count = min(count, arena_layout.MAX_SLOTS)
        restarts = 0
        while True:
            try:
                return WritersArena.create(self._connection, self._queue, size, count)
            except OutOfSpaceError:
                if count == 1:
                    raise
                count //= 2
            # A restart loses an unfinished version. And if a signal handler has forked, the other
            # process may have begun one under the id that we had chosen.
            except (DaemonUnavailableError, InvalidRequestError):
                restarts += 1
                if restarts > _MAX_RESTARTS:
                    raise
                self._connection.call(GetStats())  # raises, unless a daemon is back


def slot_size(nbytes: int) -> int:
    """Rounded up by at most an eighth, so that a slightly larger item fits the same slots."""
    size = max(nbytes, _SMALLEST_SLOT)
    return size + -size % (1 << (size.bit_length() - 4))


def smallest_in(size: int) -> int:
    """The fewest bytes that are worth a slot of this size."""
    return size // 2 if size > 2 * _SMALLEST_SLOT else 0


_pools: WeakRegistry[Pool] = WeakRegistry()
_written: WeakRegistry[WritersArena] = WeakRegistry()


@forks.before
def _note_reserved_slots() -> None:
    for arena in _written:
        arena.forked |= arena.reserved


@forks.in_child
def _leave_arenas_to_the_parent() -> None:
    for pool in _pools:
        pool.arenas.clear()
    # What is left has a view, or is in use by the code that a signal handler has forked from.
    for arena in _written:
        if not arena.is_inherited:
            arena.leave_to_the_parent()
