"""The `file_descriptor` strategy: a memfd, which its publisher must seal before the commit."""

import fcntl
import os
import re

from shmtensor._os import libc
from shmtensor._os.handles import Handle
from shmtensor.errors import InvalidRequestError
from shmtensord.backends.base import Lifetime
from shmtensord.backends.open_files import FileBackend
from shmtensord.state.model import Segment

_LINK = re.compile(r"/memfd:shmtensor-([0-9a-f]{24})( \(deleted\))?")


def identify(handle: Handle, cgroup: str) -> Segment:
    """The segment for a memfd that a client has made, filled and sealed by itself."""
    link = _LINK.fullmatch(os.readlink(f"/proc/self/fd/{handle.fd}"))
    # The size is read after the seals. Before, it could still change.
    is_sealed = link and _has_seals(handle.fd, libc.IMMUTABLE_SEALS)
    size = os.fstat(handle.fd).st_size
    if not (link and is_sealed and size):
        raise InvalidRequestError("a segment must be a sealed memfd named shmtensor-ID, with bytes")
    return Segment(link[1], size, "file_descriptor", cgroup=cgroup)


def _has_seals(fd: int, wanted: int) -> bool:
    return fcntl.fcntl(fd, libc.F_GET_SEALS) & wanted == wanted


class MemfdBackend(FileBackend):
    """A memfd has no path, so it lasts only while some process has it open or mapped."""

    def lifetime(self, *, writable: bool) -> Lifetime:
        return Lifetime.FD_STORE

    def _create(self, segment: Segment) -> Handle:
        return Handle(libc.memfd_create(f"shmtensor-{segment.id}"))

    def check(self, segment: Segment, *, writable: bool) -> None:
        """Refuse a new segment that could shrink, or change, under its readers."""
        wanted = libc.FIXED_SIZE_SEALS if writable else libc.IMMUTABLE_SEALS
        if self._is_new(segment) and not _has_seals(self.fd(segment), wanted):
            against = "resizing" if writable else "writing and resizing"
            raise InvalidRequestError(f"a segment is not sealed against {against}")
        # The size is checked after the seals. Before, it could still change between the checks.
        super().check(segment, writable=writable)
