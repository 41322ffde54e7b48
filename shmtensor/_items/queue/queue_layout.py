"""The shared memory of a queue. The library uses it, and the daemon reads it.

A queue has three segments: a header, a pipe of *notes*, and a pipe that serves as a *bell*. This
package's docstring tells how they work together.
"""

import array
import fcntl
import mmap
import os
import termios

from shmtensor._items.arena_layout import ID_IN_NOTE
from shmtensor._items.regions import RawMapping
from shmtensor._os import locks
from shmtensor._os.handles import Handle

NOTE = 8  # bytes: an arena's key, and a slot's number
MAX_ITEMS = (1 << 20) // NOTE  # Linux lets a pipe grow to 1 MiB

# The header's 64-bit words. IS_AWAITED asks the next consumer to ring the bell, for a producer
# that waits for room. TOTALS is a ring of how many bytes had been sent after each item.
MAXSIZE, MAX_BYTES, IS_AWAITED, SENT, TOTALS = range(5)
RING = MAX_ITEMS + 1
WORD_MASK = (1 << 64) - 1  # for counts, which a stray write may have left at their end
IS_DELETED = TOTALS + RING
# ARENAS is a ring of the newest arenas, in which a producer may find one to take over.
ARENAS_MADE = IS_DELETED + 1
ARENAS = ARENAS_MADE + 1
LISTED_ARENAS = 64
# The rest is the consumers' hands: first a note for each, and then a flag for each.
_HANDS = 8 * (ARENAS + LISTED_ARENAS)  # in bytes
_MAX_HANDS = 2048
HEADER_SIZE = _HANDS + _MAX_HANDS * (NOTE + 1)

# Locks on the header's bytes.
TURN = 0  # held by a producer, from its check for room until it has written its note
# Release 0.1.0 has these two. Its producers free any QUEUED slot while the pipe is empty, unless
# the first is locked. Each of its processes has the second.
OLD_TAKING = 1
OLD_PRESENT = 2
PRESENT = 3  # shared by all who have the queue, also a forked child, which has no lease
KEPT = 4  # held by the daemon's opening, which outlives a crash but not a full stop
PRODUCING = 5  # shared by producers, so that one can tell that it is alone
FIRST_HAND = 8  # each hand is locked by the consumer that it belongs to


def note_of(key: bytes, slot: int) -> bytes:
    return key + slot.to_bytes(NOTE - ID_IN_NOTE)


def slots_in(notes: list[bytes], key: bytes) -> set[int]:
    """The slots of one arena that these notes name."""
    return {int.from_bytes(note[ID_IN_NOTE:]) for note in notes if note.startswith(key)}


def notes_in(pipe: int) -> int:
    nbytes = array.array("i", [0])
    fcntl.ioctl(pipe, termios.FIONREAD, nbytes)
    return nbytes[0] // NOTE


def guard_from_old_producers(header: int) -> Handle | None:
    """While this is open, those of release 0.1.0 free no item whose consumer was refused."""
    if not locks.is_locked(header, OLD_PRESENT, 1):
        return None
    own = locks.reopen(header)  # they share the daemon's opening, and would not see a lock of that
    locks.try_lock(own.fd, OLD_TAKING, shared=True)
    return own


class Header:
    """A mapping of the header. `fd` must be an opening that locks no hand, and must stay open."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        size = os.fstat(fd).st_size
        # A header that release 0.1.0 made ends before IS_DELETED, and cannot grow. But the rest
        # of its last page is shared like any other byte, and has room for some hundreds of hands.
        self.is_old = size < HEADER_SIZE
        size += -size % mmap.PAGESIZE
        self._region = RawMapping(fd, size)
        memory = self._region.view()
        count = min((size - _HANDS) // (NOTE + 1), _MAX_HANDS)
        self.words = memory[:_HANDS].cast("Q")
        self._notes = memory[_HANDS:][: count * NOTE]
        # A hand's flag says that its note must not be lost with its consumer.
        self.flags = memory[_HANDS + count * NOTE :][:count]

    def hand(self, number: int) -> memoryview:
        return self._notes[number * NOTE :][:NOTE]

    def make_private(self) -> None:
        self._region.map(self._fd, is_private=True)

    def flagged(self) -> list[int]:
        flags = self.flags.tobytes()
        return [number for number, flag in enumerate(flags) if flag] if 1 in flags else []

    def depth(self, pipe: int) -> int:
        """How many items wait for a consumer: those in the pipe, and those that were given back."""
        return notes_in(pipe) + sum(not self._is_held(number) for number in self.flagged())

    def flagged_notes(self) -> list[bytes]:
        return [self.hand(number).tobytes() for number in self.flagged()]

    def notes_in_hands(self) -> list[bytes]:
        """Every note that has left the pipe and may yet be delivered, and some that have been."""
        used = [number for number, note in enumerate(self._notes.cast("Q").tolist()) if note]
        # The flag comes second, since a consumer sets it before it lets go of the hand. It comes
        # first as well, since the next consumer takes the hand before it clears the flag.
        live = [
            each for each in used if self.flags[each] or self._is_held(each) or self.flags[each]
        ]
        return [self.hand(number).tobytes() for number in live]

    def is_drained(self, pipe: int) -> bool:
        """If so, a slot that stays QUEUED and is not among the `notes_in_hands` has lost its note.

        A consumer of release 0.1.0 has no hand, and so might have any note.
        """
        return not notes_in(pipe) and not locks.is_locked(self._fd, OLD_PRESENT, 1)

    def _is_held(self, hand: int) -> bool:
        return locks.is_locked(self._fd, FIRST_HAND + hand, 1)
