"""A DataLoader worker's slots, which it must choose before it knows how large its batch is."""

import weakref
from collections import deque

import numpy as np

from shmtensor._items import slots
from shmtensor._items.arena_layout import QUEUED
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._session import forks
from shmtensor._session.connection import Connection
from shmtensor._tree.leaves import Buffer
from shmtensor.errors import OutOfSpaceError

_MIN_SLOT = 4096
_RECENT_BATCHES = 32  # the largest of which sets the size of a slot
_IDLE_BATCHES = 64  # after which a worker gives up an arena that it has not needed


class BatchPool:
    """A pool whose slots follow the size of recent batches. Its time is counted in batches."""

    def __init__(self, connection: Connection) -> None:
        self._pool = slots.Pool(connection)
        self._recent: deque[int] = deque(maxlen=_RECENT_BATCHES)
        self._clock = 0  # counts batches
        self._last_used: dict[str, int] = {}  # by arena
        # Arenas that are given up. We keep their leases while a batch in one is on its way.
        self._leaving: set[slots.WritersArena] = set()

    def take(self, nbytes: int) -> slots.Slot:
        """A slot of at least this size. It first gives up the arenas that are of no more use."""
        self._clock += 1
        if self._clock % _IDLE_BATCHES == 0:
            self._pool.free_abandoned()  # the slots that the trainer held when it forked
        size = slots.slot_size(max(nbytes, *self._recent, _MIN_SLOT))
        self._give_up_spent(size)
        while True:
            try:
                slot = self._pool.take(size)
            except OutOfSpaceError as error:
                raise OutOfSpaceError(
                    f"no room for another batch: {error}; or keep fewer batches, clone() the parts "
                    "that you keep, or lower prefetch_factor"
                ) from None
            _taken.add(slot)
            if slot.arena in self._pool.arenas:  # or a nested call has just given it up
                self._last_used[slot.arena.id] = self._clock
                return slot

    def _give_up_spent(self, size: int) -> None:
        for arena in self._pool.arenas.copy():
            if self._is_spent(arena, size):
                self._leaving.add(arena)
                self._last_used.pop(arena.id, None)
        for arena in self._leaving.copy():
            self._pool.give_up(arena)
            if arena.is_inherited or not _has_batch_on_its_way(arena):
                self._leaving.discard(arena)

    def take_like_the_last(self) -> slots.Slot | None:
        """A slot as large as recent batches needed, or None if there were none or there is no room.

        The batch does not exist yet and may need less, so a lack of room is not yet an error.
        """
        try:
            return self.take(0) if self._recent else None
        except OutOfSpaceError:
            self._recent.clear()
            return None

    def expect(self, nbytes: int) -> None:
        """A batch has taken this much, so the next may."""
        self._recent.append(nbytes)

    def _is_spent(self, arena: slots.WritersArena, size: int) -> bool:
        """Whether to give the arena up, now that slots of this size are wanted."""
        if not size <= arena.slot_size <= 2 * size:
            return True
        is_idle = self._clock - self._last_used.get(arena.id, 0) > _IDLE_BATCHES
        return is_idle and arena.is_empty()


def _has_batch_on_its_way(arena: slots.WritersArena) -> bool:
    """One that has arrived does not count, since the trainer has a lease for what it holds."""
    # In this order, since a slot is marked before its claim ends.
    return any(slot.arena is arena for slot in _taken) or QUEUED in arena.marks()


_taken: WeakRegistry[slots.Slot] = WeakRegistry()
_at_fork = weakref.WeakKeyDictionary[slots.Slot, Buffer]()


@forks.before
def _copy_batches_for_the_child() -> None:
    """The child's mapping is private, but would still show what this worker writes later."""
    for slot in _taken:
        _at_fork[slot] = np.array(slot)


@forks.in_child
def _restore_batches() -> None:
    while _at_fork:
        slot, contents = _at_fork.popitem()
        np.asarray(slot)[:] = contents
