"""A subscriber's way to the bytes of an item, which only it can then change."""

import os
import time

from shmtensor._items import arena_layout, janitor
from shmtensor._items.arena_layout import ID_IN_NOTE, MARKS, RETIRED, SHAPE
from shmtensor._items.items import HEAD
from shmtensor._items.receiver import Use, use_type
from shmtensor._items.stream.shared import SharedStream
from shmtensor._items.stream.stream_layout import GENERATION, HELD
from shmtensor._os import locks
from shmtensor._segments.mapping import MappedSegment
from shmtensor._session.holds import Ticket
from shmtensor._tree.devices import aligned
from shmtensor._units import KIB
from shmtensor.errors import NotFoundError

# A slot of at most this size is copied. That is quicker than a mapping, of which Linux allows a
# process only some tens of thousands.
_SMALL = 32 * KIB


class SubscribersArena:
    """A producer's arena, in which we have a lease."""

    def __init__(self, ticket: Ticket) -> None:
        self._hold, reply, handles = ticket.claim(0)
        self._file = handles[0]
        self._size = reply.sizes[0]
        self._slot_size, count = SHAPE.unpack(os.pread(self._file.fd, SHAPE.size, 0))
        self._first_slot = aligned(MARKS + count)
        self.last_used = time.monotonic()

    def is_retired(self) -> bool:
        return any(os.pread(self._file.fd, 1, RETIRED))

    def open(self, slot: int, generation: int) -> Use | None:
        """The slot's bytes, or None if it has been freed since it had this generation."""
        self.last_used = time.monotonic()
        offset = self._first_slot + slot * self._slot_size
        if not HEAD.size < self._slot_size <= self._size - offset:
            return None  # the note or the arena's shape is damaged
        use = self._copy(offset) if self._slot_size <= _SMALL else self._map(slot, offset)
        locks.fence()
        now = os.pread(self._file.fd, GENERATION.size, offset + self._slot_size - GENERATION.size)
        return use if now == GENERATION.pack(generation) else None

    def _copy(self, offset: int) -> Use:
        use = use_type(self._slot_size)()
        os.preadv(self._file.fd, [use], offset)
        return use

    def _map(self, slot: int, offset: int) -> Use:
        with locks.reopen(self._file.fd) as file:  # the mapping keeps the lock
            locks.try_lock(file.fd, HELD + slot, shared=True)
            mapping = MappedSegment.of(file.fd, self._size, "copy_on_write")
        mapping.reused = True
        mapping.set_hold(self._hold, 0)
        use = use_type(self._slot_size).from_address(mapping.address + offset)
        use.mapping = mapping
        return use


class Arenas:
    """The arenas that a process has lately read, so that it need not ask the daemon each time."""

    def __init__(self, shared: SharedStream) -> None:
        self._shared = shared
        self.by_key: dict[bytes, SubscribersArena] = {}

    def open(self, place: bytes, generation: int) -> Use | None:
        """The bytes of the item that a note names, or None if it is no longer there."""
        key = place[:ID_IN_NOTE]
        arena = self.by_key.get(key) or self._claim(key)
        return arena and arena.open(int.from_bytes(place[ID_IN_NOTE:]), generation)

    def _claim(self, key: bytes) -> SubscribersArena | None:
        shared = self._shared
        if not shared.is_kept():
            shared.require_alive()
        self.tidy(time.monotonic() - janitor.IDLE)
        arena_id = arena_layout.id_of(shared.hold.version_id, key)
        try:
            arena = SubscribersArena(Ticket(shared.hold.connection, arena_id))
        except NotFoundError:
            return None
        self.by_key[key] = arena
        janitor.watch(self)
        return arena

    def tidy(self, unused_since: float) -> bool:
        """For the janitor: forget the arenas that are idle, or that their writer has given up."""
        for key, arena in self.by_key.copy().items():
            if arena.last_used < unused_since or arena.is_retired():
                self.by_key.pop(key, None)
        return bool(self.by_key)
