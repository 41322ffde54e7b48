"""Page-lock a host segment where it lies, so that a GPU can read it at the bus's full speed."""

import ctypes
import fcntl
import os
from functools import partial

import torch

from shmtensor._os.handles import Handle
from shmtensor._segments import cuda, cuda_graphs
from shmtensor._segments.cuda_graphs import ClosedWhenSafe, Closing
from shmtensor._segments.mapping import MappedSegment
from shmtensor.errors import DeviceError

# Flags of cudaHostRegister, and one of its errors.
_PORTABLE = 1  # pin for every GPU
_READ_ONLY = 8  # pinning for writes would copy each page
_NOT_SUPPORTED = 801


class Pinned(ClosedWhenSafe):
    """`np.asarray(pinned)` gives the mapping's bytes. They are unpinned before the unmapping."""

    def __init__(self, mapping: MappedSegment, fd: int) -> None:
        cuda.visible()
        cuda_graphs.watch()
        # Linux copies the pages of a private mapping to pin them for long, even just for reading.
        # It allows a shared mapping of a sealed file only through a read-only fd.
        is_read_only = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        own = os.dup(fd) if is_read_only else os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
        with Handle(own):
            mapping.map(own, "read_only", as_shared=True)
        runtime = ctypes.CDLL(None)
        address = ctypes.c_void_p(mapping.address)
        size = ctypes.c_size_t(mapping.size)
        # A new thread starts on cuda:0, where this call would make a context.
        with cuda_graphs.between_captures(), torch.cuda.device(min(_in_use(), default=-1)):
            error = runtime.cudaHostRegister(address, size, _PORTABLE | _READ_ONLY)
        if error:
            runtime.cudaGetLastError()  # or torch's next call would report it
            cure = (
                "this GPU cannot pin read-only memory"
                if error == _NOT_SUPPORTED
                else ("check 'ulimit -l' and the free memory")
            )
            raise DeviceError(f"cannot pin the entry (CUDA error {error}): {cure}; or omit pin=")
        self.__array_interface__ = mapping.__array_interface__
        self.close_with(Closing(os.getpid(), _wait_for_copies, partial(_unregister, [mapping])))
        self.keep_for_graphs()


def _in_use() -> list[int]:
    """The GPUs on which this process has memory. A call on another would give it a context."""
    return [*filter(torch.cuda.memory_reserved, range(torch.cuda.device_count()))]


def _wait_for_copies() -> None:
    for index in _in_use():
        cuda.synchronize(index)


def _unregister(mappings: list[MappedSegment]) -> None:
    """The mapping is in a list, so that a second call finds nothing to do."""
    if mappings:
        mapping = mappings.pop()
        ctypes.CDLL(None).cudaHostUnregister(ctypes.c_void_p(mapping.address))
