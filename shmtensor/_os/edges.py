"""Waiting for a write to an fd that many watch, and none of them reads.

This calls epoll through C, since gevent and eventlet remove Python's.
"""

import ctypes
import os

from shmtensor._os import limits
from shmtensor._os.handles import Handle

_ADD = 1
_READABLE_EDGE = 1 | 1 << 31  # EPOLLIN and EPOLLET
_Event = ctypes.c_uint32 * 4  # the flags come first on every architecture, and we use no more

_libc = ctypes.CDLL(None, use_errno=True)


class Edges(Handle):
    """Its `fd` is readable if the watched one has been written to since `clear`."""

    def __init__(self, watched: int) -> None:
        super().__init__(_checked(_libc.epoll_create1(os.O_CLOEXEC)))
        _checked(_libc.epoll_ctl(self.fd, _ADD, watched, _Event(_READABLE_EDGE)))

    def clear(self) -> None:
        _libc.epoll_wait(self.fd, _Event(), 1, 0)


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        error = OSError(code, os.strerror(code))
        raise limits.refusal(error) or error
    return result
