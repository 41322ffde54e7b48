"""The `file_descriptor` strategy: a memfd, sealed so that the kernel itself forbids changes."""

import errno
import fcntl
import os
import time

from shmtensor._os import handles, headroom, libc
from shmtensor._os.handles import Handle
from shmtensor._os.late_imports import np
from shmtensor._os.memory import bytes_at
from shmtensor._segments.host import HostWriter
from shmtensor._tree.plan import Plan
from shmtensor._units import KIB
from shmtensor._wire.limits import new_id
from shmtensor.errors import OutOfSpaceError, ShmTensorError

_SEAL_PATIENCE = 10.0
_SMALL = 256 * KIB


class MemfdWriter(HostWriter):
    """Its seal forbids resizing, and also writing unless the segment is to stay `writable`."""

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


def fits(plan: Plan) -> bool:
    """Whether the segment is small and plain enough to be made before the daemon is asked."""
    is_plain = not (plan.deferred or plan.device_copies)
    return is_plain and plan.size <= _SMALL and not headroom.shortage(plan.size)


def sealed(plan: Plan) -> Handle:
    """A finished segment. The daemon takes its id from the memfd's name."""
    if len(plan.copies) == 1 and plan.copies[0].nbytes == plan.size:
        data = bytes_at(plan.copies[0].address, plan.size)
    else:  # for many small tensors, this is quicker than a write of each
        data = np.zeros(plan.size, np.uint8)
        base = data.ctypes.data
        for offset, address, nbytes in plan.copies:
            libc.memmove(base + offset, address, nbytes)
    try:
        handle = Handle(libc.memfd_create(f"shmtensor-{new_id()}"))
    except OSError:
        raise handles.out_of_fds("this process") from None
    try:
        if os.pwrite(handle.fd, data.data, 0) < plan.size:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        fcntl.fcntl(handle.fd, libc.F_ADD_SEALS, libc.IMMUTABLE_SEALS)
    except OSError as error:
        handle.close()
        raise OutOfSpaceError(f"cannot allocate {plan.size} bytes: {error.strerror}") from None
    return handle
