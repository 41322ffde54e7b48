"""What the two host strategies share: each segment is a file that the daemon holds open."""

import fcntl
import os
from abc import abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor

from shmtensor._os import libc
from shmtensor._os.handles import Handle
from shmtensor._units import MIB
from shmtensor._wire.limits import HostStrategy, new_id
from shmtensor.errors import InvalidRequestError, OutOfSpaceError
from shmtensord.backends.base import Backend
from shmtensord.state.model import Segment

_SLOW_TO_FREE = 64 * MIB

Inode = tuple[int, int]


def inode(fd: int) -> Inode:
    found = os.fstat(fd)
    return found.st_dev, found.st_ino


class OpenFiles:
    """The fds that the daemon holds for segments, of any kind."""

    def __init__(self) -> None:
        self.handles: dict[str, Handle] = {}  # by segment id
        self.unfinished: set[str] = set()  # allocated, and not yet committed
        # With their owners. If a client shares one of these again, it must not count twice.
        self._writable: dict[Inode, tuple[int, Segment]] = {}
        self._closer = ThreadPoolExecutor(1, "closer")
        self._last_close: Future[None] | None = None

    @property
    def still_freeing(self) -> bool:
        return self._last_close is not None and not self._last_close.done()

    def add(self, segment: Segment, handle: Handle, writable_by: int | None = None) -> None:
        """Keep a segment's file open, unless it is open already."""
        handle = self.handles.setdefault(segment.id, handle)
        if writable_by is not None:
            self._writable[inode(handle.fd)] = (writable_by, segment)

    def identify(self, handle: Handle, owner: int, strategy: HostStrategy) -> Segment:
        """The segment for shared memory that a client has sent: one of ours already, or new."""
        try:
            seals = fcntl.fcntl(handle.fd, libc.F_GET_SEALS)  # fails for all but shared memory
        except OSError:
            raise InvalidRequestError("only shared memory can be adopted") from None
        access = fcntl.fcntl(handle.fd, fcntl.F_GETFL) & os.O_ACCMODE
        size = os.fstat(handle.fd).st_size
        known_owner, known = self._writable.get(inode(handle.fd), (owner, None))
        if seals & libc.F_SEAL_WRITE or access != os.O_RDWR or not size or known_owner != owner:
            raise InvalidRequestError("only the caller's own writable memory can be adopted")
        return known or Segment(new_id(), size, strategy)

    def remove(self, segment: Segment) -> None:
        self.unfinished.discard(segment.id)
        handle = self.handles.pop(segment.id, None)
        if handle:
            if self._writable:
                self._writable.pop(inode(handle.fd), None)
            # The last close of a file frees all its pages before it returns, which for a large
            # one would hold up every client. A small one is closed here, as `handle` dies.
            if segment.size >= _SLOW_TO_FREE:
                self._last_close = self._closer.submit(handle.close)

    def close(self) -> None:
        self._closer.shutdown()


class FileBackend(Backend):
    """A back end whose segments are files. A subclass says how to create one."""

    def __init__(self, files: OpenFiles) -> None:
        self._files = files

    @abstractmethod
    def _create(self, segment: Segment) -> Handle:
        """A new, empty file."""

    def allocate(self, segment: Segment) -> None:
        """The file gets its size but no pages. The publisher allocates those, and pays for them."""
        try:
            self._files.add(segment, self._create(segment))
            self._files.unfinished.add(segment.id)
            self.resize(segment)
        except OSError as error:
            raise OutOfSpaceError(f"the daemon cannot create a segment: {error}") from None

    def handle(self, segment: Segment) -> Handle:
        return self._files.handles[segment.id]

    def fd(self, segment: Segment) -> int:
        return self._files.handles[segment.id].fd

    def is_resizable(self, segment: Segment) -> bool:
        return self._is_new(segment)

    def resize(self, segment: Segment) -> None:
        os.ftruncate(self.fd(segment), segment.size)

    def check(self, segment: Segment, *, writable: bool) -> None:
        if not self._is_new(segment):
            return
        size = os.fstat(self.fd(segment)).st_size
        if size != segment.size:
            raise InvalidRequestError(
                f"a segment holds {size} bytes, and {segment.size} were reserved for it"
            )

    def seal(self, segment: Segment, owner: int, *, writable: bool) -> None:
        if writable:
            self._files.add(segment, self._files.handles[segment.id], owner)
        self._files.unfinished.discard(segment.id)

    def free(self, segment: Segment) -> None:
        self._files.remove(segment)

    def _is_new(self, segment: Segment) -> bool:
        """False once it is committed, and for memory that was adopted from a client."""
        return segment.id in self._files.unfinished
