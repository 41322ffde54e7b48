"""The `file_descriptor` strategy: a memfd, sealed so that the kernel itself forbids changes."""

import errno
import fcntl
import time

from shmtensor._os import libc
from shmtensor._os.handles import Handle
from shmtensor.errors import InvalidRequestError, ShmTensorError

_FIXED_SIZE = libc.F_SEAL_SHRINK | libc.F_SEAL_GROW | libc.F_SEAL_SEAL
_IMMUTABLE = _FIXED_SIZE | libc.F_SEAL_WRITE
_SEAL_PATIENCE = 10.0


def create(segment_id: str) -> Handle:
    return Handle(libc.memfd_create(f"shmtensor-{segment_id}"))


def seal(fd: int, *, writable: bool) -> None:
    """Sealing fails while a shared mapping exists, as one does briefly in a child just forked."""
    deadline = time.monotonic() + _SEAL_PATIENCE
    while True:
        try:
            fcntl.fcntl(fd, libc.F_ADD_SEALS, _FIXED_SIZE if writable else _IMMUTABLE)
            return
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise ShmTensorError(
                    f"cannot seal the segment ({error.strerror}): another process still has it "
                    "mapped for writing, or a device has its pages pinned"
                ) from None
        time.sleep(0.002)


def check_sealed(fd: int, *, writable: bool) -> None:
    wanted = _FIXED_SIZE if writable else _IMMUTABLE
    if fcntl.fcntl(fd, libc.F_GET_SEALS) & wanted != wanted:
        against = "resizing" if writable else "writing and resizing"
        raise InvalidRequestError(f"a segment is not sealed against {against}")
