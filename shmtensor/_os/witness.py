"""Finding out whether a forked child still has this process's mappings."""

import mmap
from functools import partial

from shmtensor._os import libc, limits, locks
from shmtensor._os.finalizer import Finalized
from shmtensor._os.handles import Handle


class ForkWitness(Finalized):
    """A mapped page that keeps a lock, and that every child inherits with the other mappings.

    The lock lasts until the last such child exits or execs, whichever fds it closes, and also if it
    was forked from C.
    """

    def __init__(self) -> None:
        with limits.refusing():
            self._file = Handle(libc.memfd_create("fork-witness"))
            with locks.reopen(self._file.fd) as opening:
                locks.try_lock(opening.fd, 0)
                address = libc.mmap(0, mmap.PAGESIZE, libc.PROT_NONE, mmap.MAP_SHARED, opening.fd)
                self.finalize_with([partial(libc.munmap, address, mmap.PAGESIZE)])

    def stay(self) -> None:
        """In a child: keep the lock for good, whatever becomes of this object."""
        self.finalize = Finalized.finalize
        self._file.close()

    def sees_a_child(self) -> bool:
        """Whether one that was forked since this object was made is still there. Ask only once."""
        self.finalize()
        with self._file:
            return locks.is_locked(self._file.fd)
