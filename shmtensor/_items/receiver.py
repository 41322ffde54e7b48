"""A reader's side of the slots that `slots` describes.

A reader maps an arena as shared memory, which makes a write to an item as cheap as any other. A
fork would carry that sharing into the child, so just before one every such mapping is *frozen*: it
is replaced by a copy-on-write one. From then on:

- A write to an item stays in the process that makes it.
- So does the FREE mark of a view that dies. The slots that were held at the fork keep their seat,
  until the mapping is gone from every process. The seat's lock then ends, which frees them.
- Later items are read through a new mapping, with a new seat.
"""

import ctypes
import functools
import operator
import os
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shmtensor._items import janitor
from shmtensor._items.arena_layout import FREE, LAST_SEAT, MARKS, QUEUED, RETIRED, key_of
from shmtensor._items.regions import RawMapping
from shmtensor._items.slots import Arena
from shmtensor._os import locks
from shmtensor._os.finalizer import Finalized
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._session import forks
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Ticket
from shmtensor._tree.leaves import Buffer

# A slot's bytes, as a ctypes array that is also `Finalized`. Every view of its item keeps it alive.
Use = Any


@functools.lru_cache(256)
def use_type(size: int) -> Any:
    """Its `from_address` gives a `Use`. NumPy views one far sooner than an array interface."""
    return type("Use", (ctypes.c_char * size, Finalized), {})


class ReadersArena(Arena):
    """A writer's arena, in which we have a lease and a seat."""

    def __init__(self, connection: Connection, arena_id: str) -> None:
        hold, reply, handles = Ticket(connection, arena_id).claim(0)
        with locks.reopen(handles[0].fd) as file:  # the mappings keep the lock
            super().__init__(file.fd, reply.sizes[0], hold)
            # `freeze` needs this. It is made now, so that the arena takes up no fd.
            self._private = RawMapping(file.fd, reply.sizes[0], is_private=True)
            self.seat = self._take_seat(file.fd)
        self.is_frozen = False
        self._use_at = use_type(self.slot_size).from_address
        self._set_flag = self.flags.__setitem__
        _mapped.add(self)

    def _take_seat(self, fd: int) -> int:
        # A seat that is still among the marks is a dead reader's, and the writer must see that.
        marks = self.marks()
        for seat in range(QUEUED + 1, LAST_SEAT):
            if seat not in marks and locks.try_lock(fd, seat):
                return seat
        locks.try_lock(fd, LAST_SEAT, shared=True)
        return LAST_SEAT

    def view(self, slot: int) -> Use:
        """The slot's bytes. Call `hold` before they go to the user."""
        if slot >= self.count:
            raise IndexError(f"an arena of {self.count} slots has no slot {slot}")
        use = self._use_at(self.mapping.address + self.first_slot + slot * self.slot_size)
        use.arena = self
        return use

    def hold(self, slot: int, use: Use) -> bool:
        """Keep the slot from its writer until `use` dies.

        Returns False if a fork has come in between. Then start again, from `Receiver.claim`, and
        keep `use` alive until that has worked: the slot may have this seat already.
        """
        self.flags[MARKS + slot] = self.seat
        if self.is_frozen:
            return False
        free = partial(self._set_flag, MARKS + slot, FREE)
        if locks.KEEPS_ORDER:
            use.finalize = free
        else:
            use.finalize_with([*locks.fence_steps(), free])
        self.last_used = time.monotonic()
        return True

    def freeze(self) -> None:
        if not self.is_frozen:
            self.is_frozen = True
            self._private.move_to(self.mapping.address)


class Receiver:
    """It keeps its writers' arenas mapped between items."""

    def __init__(self, connection: Connection, *, forgets: bool = False) -> None:
        """If it `forgets`, it lets go by itself of the arenas that have been idle for a while."""
        self._connection = connection
        self._forgets = forgets
        self.arenas: dict[bytes, ReadersArena] = {}  # by key
        self._viewed = weakref.WeakValueDictionary[str, ReadersArena]()  # also after `forget`
        _receivers.add(self)

    def claim(self, arena_id: str) -> ReadersArena:
        """The arena with this id. If it is not mapped yet, this asks the daemon."""
        arena = self._viewed.get(arena_id)
        while arena is None or arena.is_frozen:
            arena = self._map(arena_id)
        self.arenas[arena.key] = arena
        if self._forgets:
            janitor.watch(self)
        return arena

    def _map(self, arena_id: str) -> ReadersArena:
        for other in self.arenas.copy().values():
            if other.flags[RETIRED]:
                self.forget(other.id)
        pid = os.getpid()
        arena = ReadersArena(self._connection, arena_id)
        # Another thread may be about to fork, having frozen all but this one. Let it finish first.
        steps: list[Callable[[], object]] = [forks.lock.acquire, forks.lock.release]
        deque(map(operator.call, steps), 0)
        if pid != os.getpid():  # a signal handler has forked, and the seat is the parent's
            arena.freeze()
        self._viewed[arena_id] = arena
        return arena

    def open(self, arena_id: str, slot: int) -> Buffer:
        """The slot's bytes. The slot is the writer's again when the last view of them dies."""
        uses = []
        while True:
            arena = self.claim(arena_id)
            uses.append(arena.view(slot))
            if arena.hold(slot, uses[-1]):
                return np.frombuffer(uses[-1], np.uint8)

    def forget(self, arena_id: str) -> None:
        """The arena is unmapped when the last view of it dies."""
        self.arenas.pop(key_of(arena_id), None)

    def tidy(self, unused_since: float) -> bool:
        """For the janitor: forget the arenas that are idle, or that their writer has given up."""
        for arena in self.arenas.copy().values():
            if arena.last_used < unused_since or arena.flags[RETIRED]:
                self.forget(arena.id)
        return bool(self.arenas)


_receivers: WeakRegistry[Receiver] = WeakRegistry()
_mapped: WeakRegistry[ReadersArena] = WeakRegistry()


@forks.before
@forks.in_child  # for a fork from C, which has no `before`
def _freeze_arenas() -> None:
    for receiver in _receivers:
        receiver.arenas.clear()
    for arena in _mapped:
        arena.freeze()
