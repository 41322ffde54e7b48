"""Replacing a read-only segment on a GPU by a private copy at the same addresses.

Between the unmapping and the mapping, a kernel that read those addresses would fault. So these
calls of the driver's are steps of a pause. They go through ctypes, as cuda-bindings drops the GIL.
"""

import ctypes
import functools
from ctypes import c_size_t, c_uint64, c_void_p
from functools import partial

import torch
from cuda.bindings import driver

from shmtensor._models.interning import pause
from shmtensor._os.finalizer import Step
from shmtensor._segments import cuda
from shmtensor._segments.cuda_driver import Allocation
from shmtensor._segments.cuda_memory import GpuMemory
from shmtensor._units import format_size
from shmtensor.errors import DeviceError, OutOfSpaceError


def make_private(memory: GpuMemory) -> None:
    """Closing `memory` later unmaps the copy, and so frees it. Its lease lasts until then."""
    index = cuda.index_of(memory.device)
    copy = _PrivateAllocation(index, len(memory.addresses))
    try:
        torch.cuda.empty_cache()
        if not copy.create():
            raise OutOfSpaceError(
                f"a write to a shared weight needs a private copy of {format_size(copy.size)}, for "
                f"which cuda:{index} has no room; free some, or do not share this model"
            )
        address = copy.map()
        copy.allow([index], writes=True)
        cuda.storage_at(address, copy.size, index).copy_(memory.storage)
        copy.map_over(memory.addresses.start)
    except pause.BusyError:
        raise DeviceError(
            "cannot give a shared weight private memory, since other threads did not pause; "
            "write to it when they are idle"
        ) from None
    finally:
        memory.synchronize()
        pause.in_turn(copy.undo)()
    memory.addresses = range(0)  # so that no storage is taken to lie in the entry


class _PrivateAllocation(Allocation):
    def map_over(self, address: int) -> None:
        """Map it a second time, in place of the mapping of the same size that starts there."""
        access = driver.CUmemAccessDesc()
        access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self.index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        calls = _holding_gil()
        span = (c_uint64(address), c_size_t(self.size))
        steps: list[Step] = [
            calls.cuCtxSynchronize,
            partial(calls.cuMemUnmap, *span),
            partial(calls.cuMemMap, *span, c_size_t(0), c_uint64(int(self._handle)), c_uint64(0)),
            partial(calls.cuMemSetAccess, *span, c_void_p(access.getPtr()), c_size_t(1)),
        ]
        statuses: list[int] = []
        has_not_failed = pause.returns(partial(any, statuses), False)
        replace = pause.in_turn(
            pause.when([has_not_failed], [pause.feeding(statuses.append, step)]) for step in steps
        )
        with torch.cuda.device(self.index):
            torch.cuda.synchronize()  # which also makes the GPU's context current in this thread
            if pause.computing_threads():
                pause.run([replace])
            else:
                replace()
        if any(statuses):
            raise DeviceError(
                f"cannot give a shared weight private memory on cuda:{self.index} "
                f"({driver.CUresult(statuses[-1]).name}); restart the process"
            )


@functools.cache
def _holding_gil() -> ctypes.PyDLL:
    return ctypes.PyDLL("libcuda.so.1")
