"""The `disk` strategy: a file whose pages the kernel may drop, so that it needs no free memory."""

import errno
import os

from shmtensor._os.headroom import Shortage
from shmtensor._os.memory import bytes_at
from shmtensor._segments.host import HostWriter
from shmtensor._units import format_size
from shmtensor.errors import OutOfSpaceError, ShmTensorError


class DiskWriter(HostWriter):
    """It takes all of the file's blocks first, so that no write can find the disk full."""

    def seal(self, *, writable: bool = False) -> None:
        """The daemon syncs too, but a request has a timeout, and this may take minutes."""
        super().seal()
        try:
            os.fsync(self.handle.fd)
        except OSError as error:
            raise _failure(error) from None

    def _shortage(self, nbytes: int) -> Shortage | None:
        usage = os.fstatvfs(self.handle.fd)
        free = usage.f_bavail * usage.f_frsize
        if not usage.f_blocks or nbytes <= free:  # a file system with no limit reports no blocks
            return None
        message = (
            f"{format_size(nbytes)} more is needed, and the daemon's disk has {format_size(free)} "
            "free; free some with 'shmtensor-ctl rm', or give the daemon another --data-dir"
        )
        return Shortage("disk", nbytes - free, message)

    def _require_room(self, nbytes: int) -> None:
        super()._require_room(nbytes)
        try:
            if nbytes:
                os.posix_fallocate(self.handle.fd, self.size - nbytes, nbytes)
        except OSError as error:
            raise _failure(error) from None

    def _recheck_room(self, nbytes: int) -> None:
        """No one can take the blocks that the file has."""

    def _allocate(self, low: int, high: int) -> None:
        """The kernel provides pages as they are written."""

    def _copy(self, offset: int, address: int, nbytes: int) -> None:
        """Through the mapping, each page would cost a fault, and be zeroed first."""
        data = bytes_at(address, nbytes).data
        done = 0
        try:
            while done < nbytes:
                done += os.pwrite(self.handle.fd, data[done:], offset + done)
        except OSError as error:
            raise _failure(error) from None


def _failure(error: OSError) -> ShmTensorError:
    cause = f"cannot write to the daemon's disk: {error.strerror}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return OutOfSpaceError(f"{cause}; free some space there, as with 'shmtensor-ctl rm'")
    return ShmTensorError(f"{cause}; check that disk, and the kernel's log")


writer = DiskWriter.of
