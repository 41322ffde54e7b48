"""The `disk` strategy: named files in the data folder. `recovery/shelf.py` makes them durable.

The daemon holds none of them open. Each reader's fd is opened by name, so a file that has been
removed or cut short is noticed before anyone maps it.
"""

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from shmtensor._os import linux
from shmtensor._os.handles import Handle
from shmtensor.errors import NotFoundError, OutOfSpaceError, ShmTensorError
from shmtensord.backends.base import Lifetime
from shmtensord.backends.file_system import NamedFileBackend, file_name
from shmtensord.backends.open_files import OpenFiles
from shmtensord.state.model import Segment


class DiskBackend(NamedFileBackend):
    """The segments in the data folder, which is `path`."""

    def __init__(self, files: OpenFiles, path: Path) -> None:
        super().__init__(files, path)
        self.path = path
        self.sealed: dict[str, Segment] = {}  # by id, the longest unchecked first
        self.unwanted: list[Segment] = []  # freed, but their records may still be on the disk
        self.refusal: str | None = None  # why the folder cannot be used
        self._closer = ThreadPoolExecutor(1, "disk closer")
        self._last_close: Future[None] | None = None

    def lifetime(self, *, writable: bool) -> Lifetime:
        return Lifetime.DISK

    def folder(self) -> Handle:
        if self.refusal:
            raise ShmTensorError(self.refusal)
        return super().folder()

    def _in_use(self) -> str:
        return f"another daemon uses the data folder {self.path}; give each its own --data-dir"

    def allocate(self, segment: Segment) -> None:
        try:
            with self._create(segment) as file:
                self._files.unfinished.add(segment.id)
                os.ftruncate(file.fd, segment.size)
        except OSError as error:
            raise OutOfSpaceError(
                f"the daemon cannot create a file in {self.path}: {error.strerror}"
            ) from None

    def resize(self, segment: Segment) -> None:
        with self.handle(segment) as file:
            os.ftruncate(file.fd, segment.size)

    def check(self, segment: Segment, *, writable: bool) -> None:
        damage = self.damage(segment)
        if damage:
            raise ShmTensorError(f"{damage}; publish the version again")

    def seal(self, segment: Segment, owner: int, *, writable: bool) -> None:
        os.chmod(file_name(segment), 0o400, dir_fd=self.folder().fd)
        self._files.unfinished.discard(segment.id)
        self.sealed[segment.id] = segment

    def handle(self, segment: Segment) -> Handle:
        """Raises NotFoundError if a committed segment's file is damaged."""
        if self._is_new(segment):
            return self._open(segment, os.O_RDWR)
        damage = self.damage(segment)
        if damage:
            raise NotFoundError(f"the entry is lost, since {damage}; publish it again")
        return self._open(segment, os.O_RDONLY)

    def _open(self, segment: Segment, access: int) -> Handle:
        try:
            flags = access | os.O_NOFOLLOW
            return Handle(os.open(file_name(segment), flags, dir_fd=self.folder().fd))
        except OSError as error:
            path = self.path / file_name(segment)
            raise ShmTensorError(f"the daemon cannot open {path}: {error.strerror}") from None

    def damage(self, segment: Segment) -> str | None:
        """What is wrong with a segment's file, if anything. None of its bytes is read."""
        name = file_name(segment)
        try:
            size = os.stat(name, dir_fd=self.folder().fd, follow_symlinks=False).st_size
        except FileNotFoundError:
            return f"the file {self.path / name} is missing"
        if size != segment.size:
            return f"the file {self.path / name} holds {size} bytes of {segment.size}"
        return None

    def restore(self, segments: Sequence[Segment]) -> None:
        for segment in segments:
            damage = self.damage(segment)
            if damage:
                raise ValueError(damage)
        self.sealed |= {segment.id: segment for segment in segments}

    def free(self, segment: Segment) -> None:
        """The file stays until `remove`, which must wait until no record on the disk names it."""
        self._files.unfinished.discard(segment.id)
        self._named.discard(segment.id)
        self.sealed.pop(segment.id, None)
        self.unwanted.append(segment)

    def remove(self, folder: Handle, segment: Segment) -> None:
        """Freeing a large file's blocks takes seconds, so that is left to a close in a thread."""
        name = file_name(segment)
        with contextlib.suppress(FileNotFoundError):
            file = Handle(os.open(name, linux.O_PATH | os.O_NOFOLLOW, dir_fd=folder.fd))
            os.unlink(name, dir_fd=folder.fd)
            if not self.still_freeing:  # or a long line of these would use up the fds
                self._last_close = self._closer.submit(file.close)

    @property
    def still_freeing(self) -> bool:
        return self._last_close is not None and not self._last_close.done()

    def has_room_for(self, nbytes: int) -> bool:
        usage = os.fstatvfs(self.folder().fd)
        return nbytes <= usage.f_bavail * usage.f_frsize

    def close(self) -> None:
        self._closer.shutdown()
        for segment_id in self._named & self._files.unfinished:
            self._unlink(segment_id)
        if self._folder:
            self._folder.close()
