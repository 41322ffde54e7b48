"""What a client and the daemon tell each other with no message: marks and permits.

A *mark* is a read lock on one byte of a segment's file, far past its end. Each reader has an
opening of its own, and the kernel keeps that opening's lock for as long as any process has it
mapped. So the daemon can see whether memory is in use, whatever has become of its first holder.

A *permit* lets a client get a version again without asking. It is a word on the connection's
`Board`, which the daemon clears before the version stops being current. The two take their steps
in opposite orders, so at least one of them sees the other:

    the client   sets a mark, and then reads the word
    the daemon   clears the word, and then looks for marks
"""

import hashlib
import mmap
import re
from functools import partial

from shmtensor._os import libc, linux
from shmtensor._os.finalizer import Finalized

# Each lease has a run of bytes. The first is its own mark, and the rest are for its permit.
FIRST_MARK = 1 << 62
RUN = 1 << 20

SLOTS = 64  # the most permits that a connection has
MOST_SEGMENTS = 16  # of a version with a permit
MOST_REPEATS = 256  # that a process holds at a time; further gets ask the daemon
BOARD_BYTES = 16 * SLOTS

_REPEAT = re.compile(r"@(4[0-9a-f]{15})")


def repeat_id(mark: int) -> str:
    """The id of a repeated get's lease. It needs no release, since it ends when its mark does."""
    return f"@{mark:x}"


def is_repeat(lease_id: str) -> bool:
    return lease_id[:1] == "@" and bool(_REPEAT.fullmatch(lease_id))


def mark_of(lease_id: str) -> int:
    """It follows from the id alone, so that a restarted daemon finds it too."""
    if is_repeat(lease_id):
        return int(lease_id[1:], 16)
    digest = hashlib.blake2b(lease_id.encode(), digest_size=5).digest()
    return FIRST_MARK + RUN * int.from_bytes(digest)


class Board(Finalized):
    """Memory that only the daemon and one connection share. It has a slot for each permit."""

    def __init__(self, fd: int) -> None:
        address = libc.mmap(0, BOARD_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd)
        self.finalize_with([partial(libc.munmap, address, BOARD_BYTES)])
        memory = linux.view(address, BOARD_BYTES)
        # The daemon writes the mark of the lease that came with the permit, or 0 for no permit.
        self.words = memory[: 8 * SLOTS].cast("q")
        # The client writes the monotonic time at which it last used the permit.
        self.uses = memory[8 * SLOTS :].cast("d")
