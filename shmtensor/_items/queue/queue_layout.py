"""The shared memory of a queue and of its arenas. The library uses it, and the daemon reads it.

A queue has three segments: a header, a pipe of *notes*, and a pipe that serves as a *bell*. This
package's docstring tells how they work together.
"""

import fcntl
import sys
import termios

from shmtensor._os import locks

# A note is the end of its arena's id, and the slot's number. The id begins as the queue's does.
NOTE = 8
MAX_ITEMS = (1 << 20) // NOTE  # Linux lets a pipe grow to 1 MiB

# The header's 64-bit words. IS_AWAITED asks the next consumer to ring the bell, for a producer
# that waits for room. TOTALS is a ring of how many bytes had been sent after each item.
MAXSIZE, MAX_BYTES, IS_AWAITED, SENT, TOTALS = range(5)
RING = MAX_ITEMS + 1
HEADER_SIZE = 8 * (TOTALS + RING)

# Locks on the header's bytes.
TURN = 0  # held by a producer, from its check for room until it has written its note
TAKING = 1  # shared by consumers, from before they read a note until they have marked its slot
PRESENT = 2  # shared by all who have the queue, also a forked child, which has no lease


def depth(notes: int) -> int:
    """How many items are queued. `notes` is the fd of the pipe."""
    return int.from_bytes(fcntl.ioctl(notes, termios.FIONREAD, bytes(4)), sys.byteorder) // NOTE


def is_drained(header: int, notes: int) -> bool:
    """If so, a slot that was QUEUED before this call, and still is, has lost its note to a kill."""
    return not depth(notes) and not locks.is_locked(header, TAKING, 1)
