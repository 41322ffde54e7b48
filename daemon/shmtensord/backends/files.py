"""The open files behind the store's segments."""

import contextlib
import fcntl
import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from shmtensor._os import libc
from shmtensor._os.handles import Handle
from shmtensor._segments import Strategy, file_descriptor, file_system
from shmtensor._wire import address, protocol
from shmtensor.errors import AccessDeniedError, InvalidRequestError, OutOfSpaceError, ShmTensorError
from shmtensor.sizes import MIB
from shmtensord.state.model import Record, Segment

_SLOW_TO_FREE = 64 * MIB


class SegmentFiles:
    def __init__(self, folder: Path) -> None:
        """`folder` is where the `file_system` strategy keeps its files. It is made on first use."""
        self._path = folder
        self._folder: Handle | None = None
        self._handles: dict[str, Handle] = {}
        self._named: set[str] = set()
        self._unfinished: set[str] = set()
        self._adoptable: dict[tuple[int, int], tuple[int, Segment]] = {}
        self._closer = ThreadPoolExecutor(1, "closer")
        self._last_close: Future[None] | None = None

    def __len__(self) -> int:
        return len(self._handles)

    def fd(self, segment: Segment) -> int:
        return self._handles[segment.id].fd

    @property
    def num_durable(self) -> int:
        """Segments that need no place in the fd store."""
        return len(self._named) - len(self._named & self._unfinished)

    @property
    def still_freeing(self) -> bool:
        return self._last_close is not None and not self._last_close.done()

    def create(self, segment: Segment) -> None:
        """An empty file of the segment's size. Its publisher allocates, and pays for, the pages."""
        try:
            if segment.strategy == "file_system":
                self._handles[segment.id] = file_system.create(self.folder(), segment.id)
                self._named.add(segment.id)
            else:
                self._handles[segment.id] = file_descriptor.create(segment.id)
            self._unfinished.add(segment.id)
            self.resize(segment)
        except OSError as error:
            raise OutOfSpaceError(f"the daemon cannot create a segment: {error}") from None

    def is_unfinished(self, segment: Segment) -> bool:
        return segment.id in self._unfinished

    def resize(self, segment: Segment) -> None:
        os.ftruncate(self.fd(segment), segment.size)

    def check(self, segment: Segment, *, writable: bool) -> None:
        """Refuse a new segment that could shrink, or change, under its readers."""
        if segment.id in self._unfinished:
            if segment.strategy == "file_descriptor":
                file_descriptor.check_sealed(self.fd(segment), writable=writable)
            # After the seals, or the size could change between the two checks.
            if (size := os.fstat(self.fd(segment)).st_size) != segment.size:
                raise InvalidRequestError(
                    f"a segment holds {size} bytes, and {segment.size} were reserved for it"
                )

    def finish(self, segment: Segment, owner: int, *, writable: bool) -> None:
        if segment.id in self._unfinished:
            if writable:
                self._adoptable[inode(self.fd(segment))] = (owner, segment)
                if segment.id in self._named:  # it lives in the fd store, and ends with it
                    self._unlink(segment.id)
            elif segment.strategy == "file_system":
                self._handles[segment.id] = file_system.freeze(self.folder(), segment.id)
            self._unfinished.remove(segment.id)

    def identify(self, handle: Handle, owner: int, strategy: Strategy) -> Segment:
        """The segment for shared memory that a client has sent: one of ours already, or new."""
        try:
            seals = fcntl.fcntl(handle.fd, libc.F_GET_SEALS)  # fails for all but shared memory
        except OSError:
            raise InvalidRequestError("only shared memory can be adopted") from None
        access = fcntl.fcntl(handle.fd, fcntl.F_GETFL) & os.O_ACCMODE
        size = os.fstat(handle.fd).st_size
        known_owner, known = self._adoptable.get(inode(handle.fd), (owner, None))
        if seals & libc.F_SEAL_WRITE or access != os.O_RDWR or not size or known_owner != owner:
            raise InvalidRequestError("only the caller's own writable memory can be adopted")
        return known or Segment(protocol.new_id(), size, strategy)

    def adopt(self, segment: Segment, handle: Handle, owner: int) -> None:
        if segment.id not in self._handles:
            self._handles[segment.id] = handle
            self._adoptable[inode(handle.fd)] = (owner, segment)

    def free(self, segment: Segment) -> None:
        self._unfinished.discard(segment.id)
        if segment.id in self._named:
            self._unlink(segment.id)
        if handle := self._handles.pop(segment.id, None):
            self._adoptable.pop(inode(handle.fd), None)
            if segment.size >= _SLOW_TO_FREE:  # the last close frees every page before it returns
                self._last_close = self._closer.submit(handle.close)

    def close(self) -> None:
        self._closer.shutdown()
        for segment_id in self._named & self._unfinished:
            self._unlink(segment_id)
        with contextlib.suppress(OSError):
            self._path.rmdir()
        if self._folder:
            self._folder.close()

    # Named files

    def has_folder(self) -> bool:
        """One that another user has planted costs only the `file_system` strategy."""
        try:
            return os.path.lexists(self._path) and bool(self.folder())
        except (AccessDeniedError, InvalidRequestError) as error:
            logging.getLogger("shmtensord").error("file_system cannot be used: %s", error)
            return False

    def folder(self) -> Handle:
        # logind removes a user's files in /dev/shm at logout, under RemoveIPC=yes.
        if self._folder is None or os.fstat(self._folder.fd).st_nlink == 0:
            folder = address.open_folder(self._path, create=True)
            try:
                fcntl.flock(folder.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ShmTensorError(
                    f"an earlier daemon of this address still uses {self._path}; stop it first"
                ) from None
            self._folder = folder
        return self._folder

    def _unlink(self, segment_id: str) -> None:
        self._named.discard(segment_id)
        with contextlib.suppress(FileNotFoundError):
            file_system.remove(self.folder(), segment_id)

    # After a restart

    def open_named(self, segment: Segment) -> Handle:
        handle = file_system.freeze(self.folder(), segment.id)
        if (size := os.fstat(handle.fd).st_size) != segment.size:
            raise ValueError(f"its file {segment.id} holds {size} bytes of {segment.size}")
        return handle

    def restore(self, segment: Segment, handle: Handle, record: Record, *, named: bool) -> None:
        self._handles.setdefault(segment.id, handle)
        if named:
            self._named.add(segment.id)
        if record.terms.writable:
            self._adoptable[inode(handle.fd)] = (record.owner, segment)

    def sweep_orphans(self) -> None:
        """The files of puts that never finished. No file with another kind of name is touched."""
        if self.has_folder():
            for segment_id in set(file_system.segment_ids(self.folder())) - self._named:
                self._unlink(segment_id)


def inode(fd: int) -> tuple[int, int]:
    found = os.fstat(fd)
    return found.st_dev, found.st_ino
