"""Locks between processes, on bytes of a file. Nothing here waits for one.

A lock belongs to one opening of the file, and ends when the last fd and the last mapping of that
opening are gone. So a process that is killed leaves no lock behind.
"""

import fcntl
import io
import os
import struct

from shmtensor._os import limits
from shmtensor._os.finalizer import Step
from shmtensor._os.handles import Handle
from shmtensor._os.linux import F_OFD_GETLK, F_OFD_SETLK
from shmtensor._os.unpatched import Lock

File = int | io.FileIO

# Whether the CPU finishes a read before it makes a later write, with no fence between them.
KEEPS_ORDER = os.uname().machine == "x86_64"

FLOCK = struct.Struct("hhqqi4x")
_request = FLOCK.pack


def reopen(fd: int) -> Handle:
    """An opening of our own. An fd from another process shares that process's opening."""
    try:
        return Handle(os.open(f"/proc/self/fd/{fd}", os.O_RDWR))
    except OSError as error:
        limits.refuse(error)
        raise


def try_lock(fd: File, start: int, length: int = 1, *, shared: bool = False) -> bool:
    """Lock these bytes. Returns False if another opening's lock is in the way."""
    kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
    try:
        fcntl.fcntl(fd, F_OFD_SETLK, _request(kind, os.SEEK_SET, start, length, 0))
    except BlockingIOError:
        return False
    return True


def unlock(fd: File, start: int, length: int = 1) -> None:
    fcntl.fcntl(fd, F_OFD_SETLK, _request(fcntl.F_UNLCK, os.SEEK_SET, start, length, 0))


def is_locked(fd: File, start: int = 0, length: int = 0) -> bool:
    """Whether another opening has locked any of these bytes; by default, any byte at all."""
    request = _request(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
    # The answer begins with the kind of lock that is in the way.
    return fcntl.fcntl(fd, F_OFD_GETLK, request)[:2] != _NO_LOCK


_NO_LOCK = struct.pack("h", fcntl.F_UNLCK)


def fence_steps() -> list[Step]:
    """As `fence`, for a finalizer."""
    lock = Lock()
    return [lock.acquire, lock.release, lock.acquire]


def fence() -> None:
    """Keep the CPU from moving a read or a write of shared memory across this point.

    x86 keeps most of that order by itself, but ARM does not. Python has no barrier instruction.
    Releasing a lock and then acquiring it has the same effect.
    """
    lock = Lock()
    lock.acquire()
    lock.release()
    lock.acquire()
