"""What a process's two ends of a queue have in common: its segments, its limits and its bell."""

import contextlib
import io
import mmap
import os

from shmtensor._items.queue import queue_layout
from shmtensor._items.queue.queue_layout import (
    IS_AWAITED,
    IS_DELETED,
    KEPT,
    MAX_BYTES,
    MAX_ITEMS,
    MAXSIZE,
    RING,
    SENT,
    TOTALS,
    Header,
)
from shmtensor._os import limits, linux, locks
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._session import forks
from shmtensor._session.holds import Grant
from shmtensor.errors import NotFoundError, ShmTensorError

# What a call may raise in a forked child, if it goes on with an end that is its parent's.
CUT_OFF = (ValueError, OSError, ShmTensorError)


class Shared:
    """The queue's own segments, for as long as this process has it open."""

    kind = "queue"  # for messages

    def __init__(self, grant: Grant) -> None:
        self.hold = grant.hold
        daemons, self.notes, self.bell = grant.handles
        self.file = locks.reopen(daemons.fd)
        locks.try_lock(self.file.fd, queue_layout.PRESENT, shared=True)
        # This fd shares the daemon's opening, so the lock stays for as long as the daemon has that.
        with daemons:
            locks.try_lock(daemons.fd, KEPT, shared=True)
        self.header = Header(self.file.fd)
        self.words = self.header.words
        for pipe in (self.notes, self.bell):
            os.set_blocking(pipe.fd, False)

    def is_kept(self) -> bool:
        """False after a full stop of the daemon."""
        return locks.is_locked(self.file.fd, KEPT, 1)

    def require_alive(self) -> None:
        """Raise if no other process could open the queue any more."""
        if self.words[IS_DELETED]:
            raise NotFoundError(f"the {self.kind} has been deleted; open it again to get a new one")
        if not self.is_kept():
            raise NotFoundError(
                f"the {self.kind} ended when its daemon was stopped; start the daemon, and open "
                f"the {self.kind} again to get a new one"
            )

    def backlog(self) -> int:
        """How many items count against `maxsize`."""
        return queue_layout.notes_in(self.notes.fd)

    def has_room(self, nbytes: int = 1) -> bool:
        """Whether the limits allow an item of this size."""
        words = self.words
        depth = self.backlog()
        if depth >= (words[MAXSIZE] or MAX_ITEMS):
            return False
        if not (depth and words[MAX_BYTES]):
            return True
        sent = words[SENT]
        queued = words[TOTALS + sent % RING] - words[TOTALS + max(sent - depth, 0) % RING]
        return queued + nbytes <= words[MAX_BYTES]

    def ring(self) -> None:
        """Tell waiting producers that there may be room."""
        self.words[IS_AWAITED] = 0
        with contextlib.suppress(BlockingIOError):
            os.write(self.bell.fd, b"\0")

    def pass_ring_on(self) -> None:
        """After a wait: other producers may be waiting for the ring that we have used up."""
        self.words[IS_AWAITED] = 1
        if self.has_room():
            self.ring()

    def ask_for_ring(self) -> None:
        """Look for room once more after this, and only then wait for the bell."""
        with contextlib.suppress(BlockingIOError):
            os.read(self.bell.fd, 4096)
        self.words[IS_AWAITED] = 1


class End:
    """One process's way to change the queue. A forked child makes its own.

    If a signal handler forks, the child may return into the middle of its parent's call. So in a
    child, an end is cut off from the queue: its files are closed and its header is a private copy.
    That is why the files are objects. An fd's number may be on the interpreter's stack already.
    """

    def __init__(self, shared: Shared) -> None:
        self.pid = os.getpid()
        self.is_inherited = False
        # Its first byte is 1 only in this process, and is quicker to read than the pid.
        self.at_home = limits.mapped(-1, 1, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # before Linux 4.14
            self.at_home.madvise(linux.MADV_WIPEONFORK)
            self.at_home[0] = 1
        self._shared = shared
        self._header = Header(shared.file.fd)
        self._opening = locks.reopen(shared.file.fd)
        self._locks = io.FileIO(self._opening.fd, "r+", closefd=False)
        self._pipe = io.FileIO(shared.notes.fd, "r+", closefd=False)
        _ends.add(self)
        if self.pid != os.getpid():
            self.cut_off()

    def cut_off(self) -> None:
        self.is_inherited = True
        self.at_home[0] = 0
        self._pipe.close()
        self._locks.close()
        self._opening.close()
        self._header.make_private()


_ends: WeakRegistry[End] = WeakRegistry()


@forks.in_child
def _cut_off_ends() -> None:
    for end in _ends:
        end.cut_off()
