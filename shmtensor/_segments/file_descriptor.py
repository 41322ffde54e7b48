"""The `file_descriptor` strategy: a memfd, sealed so that the kernel itself forbids changes."""

import errno
import fcntl
import time

from shmtensor._os import libc
from shmtensor._segments.host import HostWriter
from shmtensor.errors import ShmTensorError

_SEAL_PATIENCE = 10.0


class MemfdWriter(HostWriter):
    def seal(self, *, writable: bool = False) -> None:
        super().seal()
        # Sealing fails while any shared mapping exists. A child that was forked a moment ago has
        # one until its fork hook has run, so try again for a while.
        seals = libc.FIXED_SIZE_SEALS if writable else libc.IMMUTABLE_SEALS
        deadline = time.monotonic() + _SEAL_PATIENCE
        while True:
            try:
                fcntl.fcntl(self.handle.fd, libc.F_ADD_SEALS, seals)
                return
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    raise ShmTensorError(
                        f"cannot seal the segment ({error.strerror}): another process still has "
                        "it mapped for writing, or a device has its pages pinned"
                    ) from None
            time.sleep(0.002)


writer = MemfdWriter.of
