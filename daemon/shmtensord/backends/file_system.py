"""Segments that are named files in a private folder.

One such folder, on tmpfs, is for the `file_system` strategy. Another, in the runtime folder, holds
the copies of parked `file_descriptor` segments. `disk.py` builds on this for a third.
"""

import contextlib
import fcntl
import logging
import os
import re
from collections.abc import Container, Sequence
from pathlib import Path

from shmtensor._os.handles import Handle
from shmtensor._wire import address
from shmtensor._wire.address import digest_of
from shmtensor.errors import AccessDeniedError, InvalidRequestError, NotFoundError, ShmTensorError
from shmtensord.backends.base import Lifetime
from shmtensord.backends.open_files import FileBackend, OpenFiles
from shmtensord.state.model import Segment

_SUFFIX = ".segment"
_FILE_NAME = re.compile(r"([0-9a-f]{24})\.segment")


def file_name(segment: Segment) -> str:
    return segment.id + _SUFFIX


def folder_for(shm_dir: Path, runtime_folder: Path) -> Path:
    """A daemon's own folder under `shm_dir`, which is the same one after every restart."""
    return shm_dir / f"shmtensor-{os.geteuid()}-{digest_of(runtime_folder)}"


class NamedFileBackend(FileBackend):
    """The segments in one folder, each in a file that is named by its id."""

    def __init__(self, files: OpenFiles, folder: Path) -> None:
        """The folder is made on first use."""
        super().__init__(files)
        self._path = folder
        self._folder: Handle | None = None
        self._named: set[str] = set()  # the segments that have a file in the folder

    def lifetime(self, *, writable: bool) -> Lifetime:
        return Lifetime.FD_STORE if writable else Lifetime.FILE

    def _create(self, segment: Segment) -> Handle:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        handle = Handle(os.open(segment.id + _SUFFIX, flags, 0o600, dir_fd=self.folder().fd))
        self._named.add(segment.id)
        return handle

    def seal(self, segment: Segment, owner: int, *, writable: bool) -> None:
        if self._is_new(segment):
            if writable:  # it goes into the fd store, and its name must not outlive that
                self._unlink(segment.id)
            else:
                self._files.handles[segment.id] = self._open_read_only(segment)
        super().seal(segment, owner, writable=writable)

    def park(self, segment: Segment) -> None:
        """Close a sealed segment, after copying it here if it lies elsewhere."""
        if segment.id not in self._named:
            try:
                copy = self._create(segment)
                data = os.pread(self.fd(segment), segment.size, 0)
                with open(copy.fd, "wb", closefd=False) as file:
                    file.write(data)
                os.fchmod(copy.fd, 0o400)
            except OSError:
                self._unlink(segment.id)
                raise
        self._files.remove(segment)

    def handle(self, segment: Segment) -> Handle:
        if not segment.parked:
            return super().handle(segment)
        try:
            return self._open_read_only(segment)
        except FileNotFoundError:
            raise NotFoundError(
                "the entry's file was removed from under the daemon; publish it again"
            ) from None

    def free(self, segment: Segment) -> None:
        self._unlink(segment.id)
        super().free(segment)

    def close(self) -> None:
        for segment_id in self._named & self._files.unfinished:
            self._unlink(segment_id)
        with contextlib.suppress(OSError):
            self._path.rmdir()
        if self._folder:
            self._folder.close()

    def _open_read_only(self, segment: Segment) -> Handle:
        """A file cannot be sealed as a memfd can, so readers get an fd that cannot write."""
        flags = os.O_RDONLY | os.O_NOFOLLOW
        handle = Handle(os.open(segment.id + _SUFFIX, flags, dir_fd=self.folder().fd))
        os.fchmod(handle.fd, 0o400)
        return handle

    def _unlink(self, segment_id: str) -> None:
        if segment_id in self._named:
            self._named.remove(segment_id)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(segment_id + _SUFFIX, dir_fd=self.folder().fd)

    # The folder

    def has_folder(self) -> bool:
        """False too if another user has taken its name. The other strategy then still works."""
        try:
            return os.path.lexists(self._path) and bool(self.folder())
        except (AccessDeniedError, InvalidRequestError) as error:
            logging.getLogger("shmtensord").error("file_system cannot be used: %s", error)
            return False

    def folder(self) -> Handle:
        """The folder, open and locked against other daemons. It is made if it is missing."""
        # It may have been removed: logind does that at a user's logout, under RemoveIPC=yes.
        if self._folder is None or os.fstat(self._folder.fd).st_nlink == 0:
            folder = address.open_folder(self._path, create=True)
            try:
                fcntl.flock(folder.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ShmTensorError(self._in_use()) from None
            self._folder = folder
        return self._folder

    def _in_use(self) -> str:
        return f"an earlier daemon of this address still uses {self._path}; stop it first"

    # After a restart

    def restore(self, segments: Sequence[Segment]) -> None:
        """Open the files of a version's segments again: all of them, or none."""
        opened = [(segment, self._open_read_only(segment)) for segment in segments]
        for segment, handle in opened:
            size = os.fstat(handle.fd).st_size
            if size != segment.size:
                raise ValueError(f"its file {segment.id} holds {size} bytes of {segment.size}")
        for segment, handle in opened:
            if not segment.parked:
                self._files.add(segment, handle)
            self._named.add(segment.id)

    def sweep_orphans(self, wanted: Container[str]) -> None:
        """Remove the files of all segments but these. Files with other names are left alone."""
        if not self.has_folder():
            return
        for segment_id, _ in self.orphans(wanted):
            self._named.discard(segment_id)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(segment_id + _SUFFIX, dir_fd=self.folder().fd)

    def orphans(self, wanted: Container[str]) -> list[tuple[str, os.stat_result]]:
        """The id and the status of each segment's file, except for these."""
        found = []
        for file in list(os.scandir(self.folder().fd)):
            match = _FILE_NAME.fullmatch(file.name)
            if match and match[1] not in wanted and file.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    found.append((match[1], file.stat()))
        return found
