"""A producer's slots: where they come from, and when they are given back."""

import math
import time
from collections.abc import Callable, Container

from shmtensor._items import arena_layout, janitor, slots
from shmtensor._items.arena_layout import ID_IN_NOTE, QUEUED
from shmtensor._items.queue import queue_layout
from shmtensor._items.queue.queue_layout import ARENAS, ARENAS_MADE, LISTED_ARENAS
from shmtensor._items.queue.shared import Shared
from shmtensor._items.slots import Slot, WritersArena
from shmtensor._wire.commands import GetStats
from shmtensor.errors import OutOfSpaceError

# Seconds in which every process gives up its idle arenas, and the daemon then frees them.
_GIVING_WAY = janitor.IDLE + 2 * janitor.ROUND + 1
_PAUSE = 0.05  # seconds between two requests in that time
_MOST_ASKED_FOR = 16  # arenas of other producers, before we make one
_KEY_BITS = 8 * ID_IN_NOTE


class QueuePool(slots.Pool):
    """It takes over the arenas of producers that have gone, so many brief ones need only a few."""

    def __init__(self, shared: Shared, send: Callable[[Slot], bool]) -> None:
        """`send` writes a slot's note to the pipe."""
        super().__init__(shared.hold.connection, shared.hold.version_id)
        self._shared = shared
        self._send = send
        self._refused_at = -math.inf

    def take(self, nbytes: int) -> Slot:
        """If there is no room, idle slots give way first: ours at once, and others' in a while."""
        began = time.monotonic()
        # A producer that has just been refused has waited already.
        deadline = began if began - self._refused_at < janitor.ROUND else began + _GIVING_WAY
        while True:
            try:
                return super().take(nbytes)
            except OutOfSpaceError as error:
                slot = self._take_larger(nbytes)
                if slot:
                    return slot
                janitor.tidy_now()
                if time.monotonic() > deadline or self._can_never_fit(nbytes):
                    self._refused_at = time.monotonic()
                    raise OutOfSpaceError(
                        f"no room for another item: {error}; or give the {self._shared.kind} a "
                        "max_bytes, or keep fewer of its items"
                    ) from None
            finally:
                janitor.watch(self)
            time.sleep(_PAUSE)

    def _take_larger(self, nbytes: int) -> Slot | None:
        """A free slot that would be too large if there were room, in an arena that must stay."""
        for arena in sorted(self.arenas, key=lambda arena: arena.slot_size):
            slot = arena.take() if nbytes <= arena.slot_size and not arena.is_empty() else None
            if slot:
                return slot
        return None

    def _can_never_fit(self, nbytes: int) -> bool:
        return nbytes > self._connection.call(GetStats()).reply.stats.max_bytes

    def tidy(self, unused_since: float) -> bool:
        """For the janitor: take back the slots of the dead, and give up arenas that are idle."""
        self.free_abandoned()
        for arena in self.arenas.copy():
            if arena.last_used < unused_since and arena.is_empty():
                self.give_up(arena)
        return bool(self.arenas)

    # Finding an arena

    def _another_arena(self, nbytes: int) -> WritersArena:
        in_use = self._count_slots(nbytes)
        for key in self._listed(nbytes)[:_MOST_ASKED_FOR]:
            arena_id = arena_layout.id_of(self._shared.hold.version_id, key)
            arena = WritersArena.take_over(self._connection, arena_id)
            if arena and arena.smallest <= nbytes <= arena.slot_size:
                self._free_abandoned_in(arena)
                if arena_layout.FREE in arena.marks():
                    return arena
                in_use += arena.count
        size = slots.slot_size(nbytes)
        self._give_up_smaller(size)
        arena = self._new_arena(size, in_use)
        self._list(arena)
        return arena

    def _give_up_smaller(self, size: int) -> None:
        """Slots of this size serve smaller items too, so items that grow leave no trail."""
        for arena in self.arenas.copy():
            if slots.smallest_in(size) <= arena.slot_size < size and arena.is_empty():
                self.give_up(arena)

    def _list(self, arena: WritersArena) -> None:
        """An entry is only a hint, so it does no harm if two producers write the same one."""
        words = self._shared.words
        made = words[ARENAS_MADE]
        entry = _size_code(arena.slot_size) << _KEY_BITS | int.from_bytes(arena.key)
        words[ARENAS + made % LISTED_ARENAS] = entry
        words[ARENAS_MADE] = (made + 1) & queue_layout.WORD_MASK

    def _listed(self, nbytes: int) -> list[bytes]:
        """The keys of other producers' arenas whose slots may suit this size, the newest first."""
        words = self._shared.words
        made = words[ARENAS_MADE]
        suitable = range(_size_code(nbytes), _size_code(2 * slots.slot_size(nbytes)) + 1)
        ours = {arena.key for arena in self.arenas}
        keys = []
        for number in reversed(range(max(made - LISTED_ARENAS, 0), made)):
            code, key = divmod(words[ARENAS + number % LISTED_ARENAS], 1 << _KEY_BITS)
            if code in suitable:
                keys.append(key.to_bytes(ID_IN_NOTE))
        return [key for key in keys if key not in ours]

    # Slots that no consumer will free

    def _is_abandoned(self, arena: WritersArena, mark: int) -> bool:
        if mark == QUEUED:
            return self._shared.header.is_drained(self._shared.notes.fd)
        return super()._is_abandoned(arena, mark)

    def _spared(self, arena: WritersArena, mark: int) -> Container[int]:
        header = self._shared.header
        notes = header.notes_in_hands() if mark == QUEUED else header.flagged_notes()
        return queue_layout.slots_in(notes, arena.key)

    def _take_back(self, slot: Slot, mark: int) -> None:
        """A consumer of release 0.1.0 may have read the note, been refused, and exited."""
        if mark == QUEUED and self._shared.header.is_old:
            self._send(slot)
        else:
            super()._take_back(slot, mark)


def _size_code(nbytes: int) -> int:
    """A small number that grows with the size."""
    return int(64 * math.log2(nbytes))
