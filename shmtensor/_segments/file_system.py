"""The `file_system` strategy: a named file on a tmpfs, which can be full though memory is free."""

import errno
import os

from shmtensor._os.headroom import Shortage
from shmtensor._segments.host import HostWriter
from shmtensor._units import format_size
from shmtensor.errors import OutOfSpaceError


class FileWriter(HostWriter):
    """It needs room on the tmpfs, as well as in memory."""

    def _shortage(self, nbytes: int) -> Shortage | None:
        usage = os.fstatvfs(self.handle.fd)
        missing = nbytes - usage.f_bavail * usage.f_frsize
        # A tmpfs with no size limit reports no blocks at all.
        if usage.f_blocks and missing > 0:
            return Shortage("tmpfs", missing, str(self._tmpfs_is_full(nbytes)))
        return super()._shortage(nbytes)

    def _allocation_failed(self, error: OSError, nbytes: int) -> OutOfSpaceError:
        if error.errno == errno.ENOSPC:
            return self._tmpfs_is_full(nbytes)
        return super()._allocation_failed(error, nbytes)

    def _tmpfs_is_full(self, nbytes: int) -> OutOfSpaceError:
        usage = os.fstatvfs(self.handle.fd)
        return OutOfSpaceError(
            f"{format_size(nbytes)} more is needed, and the daemon's tmpfs has "
            f"{format_size(usage.f_bavail * usage.f_frsize)} free of "
            f"{format_size(usage.f_blocks * usage.f_frsize)}; "
            "enlarge it, or use strategy='file_descriptor', which needs no tmpfs"
        )


writer = FileWriter.of
