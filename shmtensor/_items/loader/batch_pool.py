"""A DataLoader worker's slots, which it must choose before it knows how large its batch is."""

from collections import deque

from shmtensor._items import slots
from shmtensor._items.arena_layout import QUEUED
from shmtensor._session.connection import Connection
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
        self.dropped: list[str] = []  # arenas that the trainer has yet to hear of

    def take(self, nbytes: int) -> slots.Slot:
        """A slot of at least this size. It first gives up the arenas that are of no more use."""
        self._clock += 1
        if self._clock % _IDLE_BATCHES == 0:
            self._pool.free_abandoned()  # the slots that the trainer held when it forked
        size = slots.slot_size(max(nbytes, *self._recent, _MIN_SLOT))
        for arena in [arena for arena in self._pool.arenas if self._is_spent(arena, size)]:
            self._pool.give_up(arena)
            self._last_used.pop(arena.id, None)
            self.dropped.append(arena.id)
        try:
            slot = self._pool.take(size)
        except OutOfSpaceError as error:
            raise OutOfSpaceError(
                f"no room for another batch: {error}; or keep fewer batches, clone() the parts "
                "that you keep, or lower prefetch_factor"
            ) from None
        self._last_used[slot.arena.id] = self._clock
        return slot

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

    def _is_spent(self, arena: slots.Arena, size: int) -> bool:
        """Whether to give the arena up, now that slots of this size are wanted."""
        if not size <= arena.slot_size <= 2 * size:
            return QUEUED not in arena.marks()  # the trainer has a lease for what it holds
        is_idle = self._clock - self._last_used.get(arena.id, 0) > _IDLE_BATCHES
        return is_idle and not any(arena.marks())
