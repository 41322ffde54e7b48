"""A stream's slots. Their writer frees them, since no one subscriber knows when all are done."""

from shmtensor._items.arena_layout import FREE, QUEUED
from shmtensor._items.queue.queue_layout import note_of
from shmtensor._items.queue.queue_pool import QueuePool
from shmtensor._items.slots import Slot, WritersArena
from shmtensor._items.stream.shared import SharedStream
from shmtensor._items.stream.stream_layout import GENERATION, HELD
from shmtensor._os import locks
from shmtensor._units import MIB

# Before an item of this size, free slots even if some are free already. Items then go to the first
# few, which stay in the CPU's cache, and the others become idle. Smaller ones are freed in batches.
_LARGE = MIB
_SMALLEST_BATCH = 8
# If subscribers hold many large items, a put looks at only this many of their slots, on average.
_LOOKS_PER_PUT = 16


def generation_of(slot: Slot) -> int:
    generation: int = GENERATION.unpack_from(slot.arena.flags, _generation_at(slot))[0]
    return generation


def _generation_at(slot: Slot) -> int:
    return slot.offset + slot.arena.slot_size - GENERATION.size


class StreamPool(QueuePool):
    """Each slot that it gives has room for its generation, after the bytes that were asked for."""

    _shared: SharedStream
    _kept = 0  # the slots that were in use when we last freed some
    _takes = 0  # since then

    def take_free(self, nbytes: int) -> Slot | None:
        room = nbytes + GENERATION.size
        self._takes += 1
        is_large = nbytes >= _LARGE
        batch = self._kept // _LOOKS_PER_PUT if is_large else max(self._kept, _SMALLEST_BATCH)
        slot = None if self._takes > batch else super().take_free(room)
        if slot is None:
            self.free_abandoned()
            slot = super().take_free(room)
        return slot

    def _take_larger(self, nbytes: int) -> Slot | None:
        return super()._take_larger(nbytes + GENERATION.size)

    def _another_arena(self, nbytes: int) -> WritersArena:
        return super()._another_arena(nbytes + GENERATION.size)

    def free_abandoned(self) -> None:
        self._free_in(self.arenas.copy())
        self._shared.trim_log()

    def _free_abandoned_in(self, arena: WritersArena) -> None:
        self._free_in([arena])

    def _free_in(self, arenas: list[WritersArena]) -> None:
        log = self._shared.log
        end = log.end()
        needed = log.places(log.first_needed(end), end)
        kept = 0
        for arena in arenas:
            for number, mark in enumerate(arena.marks()):
                if mark != QUEUED:
                    continue
                place = note_of(arena.key, number)
                if place in needed or not self._free(arena, number, place, end):
                    kept += 1
        self._kept = kept
        self._takes = 0

    def _free(self, arena: WritersArena, number: int, place: bytes, end: int) -> bool:
        """Free a slot that was not needed when the log had this end, unless it is in use.

        Slots are claimed one at a time, or another thread would find none and make an arena.
        """
        slot = arena.claim(number, QUEUED)
        log = self._shared.log
        if slot is None or place in log.places(end, log.end()):
            return False
        GENERATION.pack_into(arena.flags, _generation_at(slot), generation_of(slot) + 1)
        locks.fence()
        if _is_held(arena, number):
            return False
        slot.mark(FREE)
        return True


def _is_held(arena: WritersArena, number: int) -> bool:
    # In a forked child, the arena is the parent's and its file is closed.
    try:
        return locks.is_locked(arena.file.fd, HELD + number, 1)
    except (OSError, ValueError):
        if arena.is_inherited:
            return True
        raise
