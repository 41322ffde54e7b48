"""Slots: reusable places for an item or a batch, which one process fills and another reads.

An *arena* is one segment of equal slots, owned by the daemon as an unnamed version. Through the
marks at its start, which `arena_layout` lays out, the two sides take turns with no message:

- The writer marks a slot as QUEUED. The reader marks it with its own seat, and then as FREE when
  the last view of it dies.
- The reader sets RETIRED if it forks with a view alive, since the child keeps that view too.
"""

import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shmtensor._entries.draft import Draft
from shmtensor._entries.terms import terms_of
from shmtensor._items import arena_layout, janitor
from shmtensor._items.arena_layout import FREE, LAST_SEAT, MARKS, QUEUED, RETIRED, SHAPE
from shmtensor._os import locks
from shmtensor._os.finalizer import Finalized
from shmtensor._os.memory import array_interface
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._segments.mapping import HUGE_PAGE, MappedSegment
from shmtensor._session import forks
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Hold, Ticket
from shmtensor._tree.devices import aligned
from shmtensor._tree.leaves import Buffer
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor._units import KIB, MIB
from shmtensor._wire.commands import GetStats
from shmtensor._wire.limits import new_id
from shmtensor.errors import DaemonUnavailableError

IDLE = 2.0  # seconds after which an arena that has not been needed may be given up

_SMALLEST_SLOT = 512
_SMALLEST_ARENA = 32 * KIB
_MAX_RESTARTS = 8  # of the daemon while we make one arena; our request may be what crashes it


class Arena:
    """An arena as either side has it mapped."""

    def __init__(self, fd: int, size: int, hold: Hold) -> None:
        self.id = hold.version_id
        self.mapping = MappedSegment(size)
        self.mapping.map(fd, "shared")
        self.mapping.set_hold(hold, 0)
        self.mapping.reused = True
        self.flags = np.asarray(self.mapping).data
        shape: tuple[int, int] = SHAPE.unpack_from(self.flags)
        self.slot_size, self.count = shape
        self.first_slot = self.mapping.address + aligned(MARKS + self.count)
        self.last_used = time.monotonic()
        # Its name in a queue's notes.
        self.key = bytes.fromhex(self.id[-2 * arena_layout.ID_IN_NOTE :])

    def marks(self) -> bytes:
        """A copy of the slots' marks, which other processes may change at any time."""
        return bytes(self.flags[MARKS : MARKS + self.count])


class Use(Finalized):
    """One item's time in a slot. Every view of the item keeps this alive."""

    def __init__(self, arena: Arena, number: int) -> None:
        self.arena = arena
        self.number = number
        self.address = arena.first_slot + number * arena.slot_size

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return array_interface(self.address, self.arena.slot_size)

    @property
    def view(self) -> memoryview:
        """Unlike `np.asarray(self)`, this does not keep the slot in use."""
        return self.arena.flags[self.address - self.arena.mapping.address :]


class Slot(Use):
    """The writer's side of that. While it lives, the slot is not free, whatever its mark says."""

    def mark(self, mark: int) -> None:
        self.arena.flags[MARKS + self.number] = mark


class WritersArena(Arena):
    """A new arena. Only the process that made it ever fills its slots."""

    def __init__(self, connection: Connection, queue: str | None, slot_size: int, count: int):
        """`queue` is the id of the queue that it is for, or None if it is for batches."""
        size = aligned(MARKS + count) + slot_size * count
        size += -size % HUGE_PAGE if size > 8 * HUGE_PAGE else 0
        metadata = {"purpose": "a queue's items" if queue else "DataLoader batches", "slots": count}
        # Never `file_system`: /dev/shm is often tiny in a container.
        terms = terms_of(None, metadata, "file_descriptor", may_be_unnamed=True)
        terms.part_of = queue
        # Its id differs from its queue's only in the last digits, so a note need hold only those.
        digits = 2 * arena_layout.ID_IN_NOTE
        arena_id = queue[:-digits] + new_id()[-digits:] if queue else ""
        with Draft(connection, terms, arena_id).begin(writable=True) as draft:
            (writer,) = draft.allocate([size])
            writer.fill()
            SHAPE.pack_into(np.asarray(writer.mapping).data, 0, slot_size, count)
            writer.seal(writable=True)
            self._file = locks.reopen(writer.handle.fd)
            locks.try_lock(self._file.fd, arena_layout.WRITERS_SEAT)
            super().__init__(self._file.fd, size, draft.hold)
            manifest = Manifest.of_views(0, [Layout.contiguous("uint8", [size])])
            manifest.place(0, manifest.add_storage(0, 0, size), 0)
            draft.commit(manifest, stay_leased=True)
        self.uses: dict[int, weakref.ref[Slot]] = {}

    def is_viewed(self, slot: int) -> bool:
        """Whether the writer itself still uses the slot."""
        return slot in self.uses and self.uses[slot]() is not None

    def take(self) -> Slot | None:
        """The first free slot, if any. Call it with `forks.lock` held."""
        marks = self.marks()
        slot = -1
        while True:
            slot = marks.find(FREE, slot + 1)
            if slot < 0:
                return None
            # Another thread may have queued the slot and dropped its view since we read the marks.
            if self.is_viewed(slot) or self.flags[MARKS + slot] != FREE:
                continue
            # Read the flag after the mark. A reader sets it before it forks, so if a child of the
            # reader freed this slot, we are sure to see the flag.
            locks.fence()
            if self.flags[RETIRED]:
                return None
            use = Slot(self, slot)
            self.uses[slot] = weakref.ref(use)
            self.last_used = time.monotonic()
            return use

    def free_abandoned(self, is_drained: Callable[[], bool]) -> None:
        """Free the slots whose reader has died, and those whose note was lost."""
        viewed = {slot for slot in self.uses if self.is_viewed(slot)}
        self.uses = {slot: self.uses[slot] for slot in viewed}
        before = self.marks()
        for mark in set(before) - {FREE}:
            if mark == QUEUED:
                is_abandoned = is_drained()
            else:
                is_abandoned = not locks.is_locked(self._file.fd, mark, 1)
            if not is_abandoned:
                continue
            # That verdict holds only for the slots that had the mark both before it and after.
            for slot, (old, new) in enumerate(zip(before, self.marks(), strict=True)):
                if old == new == mark and slot not in viewed:
                    self.flags[MARKS + slot] = FREE


class Pool:
    """A writer's side. It never waits for a slot, so a reader that keeps all cannot stall it."""

    def __init__(self, connection: Connection, queue: str | None = None) -> None:
        self._connection = connection
        self._queue = queue
        self.arenas: list[WritersArena] = []  # the oldest come first, and are used first
        _sides.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """An arena has one writer, so a copy of the pool starts with none."""
        return Pool, (self._connection, self._queue)

    def take_free(self, nbytes: int) -> Slot | None:
        """A slot of at least this size, if there is one. It stays free unless it is marked."""
        size = slot_size(nbytes)
        with forks.lock:
            for arena in self.arenas:
                if size <= arena.slot_size <= 2 * size:
                    slot = arena.take()
                    if slot:
                        return slot
        return None

    def take(self, nbytes: int) -> Slot:
        """As `take_free`, but it asks the daemon for another arena if need be."""
        while True:
            slot = self.take_free(nbytes)
            if slot:
                return slot
            arena = self._new_arena(slot_size(nbytes))
            with forks.lock:
                self.arenas.append(arena)

    def _new_arena(self, size: int) -> WritersArena:
        # A new arena has a quarter as many slots as all the others together. So a reader that
        # keeps n items needs only about log(n) fds and mappings.
        alike = sum(arena.count for arena in self.arenas if size <= arena.slot_size <= 2 * size)
        count = max(1, alike // 4, min(8, MIB // size), _SMALLEST_ARENA // size)
        make = partial(
            WritersArena, self._connection, self._queue, size, min(count, arena_layout.MAX_SLOTS)
        )
        for _ in range(_MAX_RESTARTS):
            try:
                return make()
            except DaemonUnavailableError:  # a restart loses an unfinished version
                self._connection.call(GetStats())  # raises, unless a daemon is back
        return make()


def slot_size(nbytes: int) -> int:
    """Rounded up by at most an eighth, so that a slightly larger item fits the same slots."""
    size = max(nbytes, _SMALLEST_SLOT)
    return size + -size % (1 << (size.bit_length() - 4))


class ReadersArena(Arena):
    """Another process's arena, in which we have a lease and a seat."""

    def __init__(self, connection: Connection, arena_id: str) -> None:
        hold, reply, handles = Ticket(connection, arena_id).claim(0)
        with locks.reopen(handles[0].fd) as file:  # the mapping keeps the lock
            super().__init__(file.fd, reply.sizes[0], hold)
            # A seat that is still among the marks is a dead reader's, and the writer must see that.
            seats = sorted(set(range(QUEUED + 1, LAST_SEAT)) - set(self.marks()))
            self.seat = next((seat for seat in seats if locks.try_lock(file.fd, seat)), LAST_SEAT)
            if self.seat == LAST_SEAT:
                locks.try_lock(file.fd, LAST_SEAT, shared=True)
        _mapped.add(self)


class Receiver:
    """A reader's side. It keeps its writers' arenas mapped between items."""

    def __init__(self, connection: Connection, *, forgets: bool = False) -> None:
        """If it `forgets`, it lets go by itself of the arenas that have been idle for a while."""
        self._connection = connection
        self._forgets = forgets
        self.arenas: dict[str, ReadersArena] = {}
        self._viewed = weakref.WeakValueDictionary[str, ReadersArena]()  # also after `forget`
        _sides.add(self)

    def claim(self, arena_id: str) -> ReadersArena:
        """The arena with this id. If it is not mapped yet, this asks the daemon."""
        arena = self.arenas.get(arena_id) or self._viewed.get(arena_id)
        if arena:
            return arena
        return self._viewed.setdefault(arena_id, ReadersArena(self._connection, arena_id))

    def open(self, arena: ReadersArena, slot: int) -> Buffer:
        """The slot's bytes. The slot is the writer's again when the last view of them dies."""
        use = Use(arena, slot)
        free = partial(arena.flags.__setitem__, MARKS + slot, FREE)
        with forks.lock:
            arena.flags[MARKS + slot] = arena.seat
            use.finalize_with([*locks.fence_steps(), free])
            if self._forgets and not self.arenas:
                janitor.watch(self)
            arena.last_used = time.monotonic()
            self.arenas[arena.id] = arena
        return np.asarray(use)

    def forget(self, arena_id: str) -> None:
        """The arena is unmapped when the last view of it dies."""
        self.arenas.pop(arena_id, None)

    def tidy(self, now: float) -> bool:
        """For the janitor: forget the arenas that have been idle."""
        for arena in [*self.arenas.values()]:
            if now - arena.last_used > IDLE:
                self.forget(arena.id)
        return bool(self.arenas)


_sides: WeakRegistry[Pool | Receiver] = WeakRegistry()
_mapped: WeakRegistry[ReadersArena] = WeakRegistry()


@forks.before
def _retire_arenas_in_use() -> None:
    """The child will have our views too, and one mark cannot tell when both are done with them."""
    for arena in _mapped:
        if arena.seat in arena.marks():
            arena.flags[RETIRED] = 1


@forks.in_child
def _unmap_arenas() -> None:
    """Otherwise the child would keep every arena's memory, with no lease to show for it."""
    for side in _sides:
        side.arenas.clear()
        if isinstance(side, Receiver):  # the parent's seats stay the parent's
            side._viewed.clear()
