"""The `cuda_ipc` strategy: a segment on a GPU, which a keeper owns and its holders open."""

import os
import sys
import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from shmtensor._os.memory import bytes_at
from shmtensor._segments import cuda
from shmtensor._segments.backends import NewSegment, SegmentWriter
from shmtensor._segments.cuda import name_of
from shmtensor._session.holds import Hold
from shmtensor._tree.leaves import Buffer, Source
from shmtensor._tree.manifest import Layout
from shmtensor._tree.plan import Plan
from shmtensor._wire import commands
from shmtensor.errors import DeviceError, OutOfSpaceError

__all__ = ["GpuMemory", "GpuSource", "name_of", "open_segment", "writer"]

_KEEPER_START_SECONDS = 120  # it imports torch and starts CUDA

_inherited: list[UntypedStorage] = []


@dataclass(frozen=True, slots=True)
class GpuSource(Source):
    """A source whose `owner` is a torch tensor on a GPU."""

    def wait(self) -> None:
        """Wait for the kernels that may still be computing its values, on any stream."""
        cuda.runtime().synchronize(cuda.index_of(self.device))

    def bytes_at(self, address: int, nbytes: int) -> Tensor:
        self.wait()
        storage = self.owner.untyped_storage()
        return _as_bytes(storage)[address - storage.data_ptr() :][:nbytes]

    def read_into(self, target: Buffer, address: int) -> None:
        torch.from_numpy(target).copy_(self.bytes_at(address, target.size))


class GpuMemory:
    """A segment's memory, open in this process. Every storage over it keeps this object alive.

    The keeper frees the memory when the last lease ends, even if a process still has it open. So
    this object owns the hold, and closes the memory before it lets the hold go.
    """

    def __init__(self, storage: UntypedStorage, hold: Hold, device: str, index: int) -> None:
        self.storage, self._hold, self._device, self._pid = storage, hold, device, os.getpid()
        self.synchronize = partial(cuda.runtime().synchronize, index)
        hold.watch_for_loss(before_transfer=self.synchronize)

    def as_source(self) -> GpuSource:
        layout, address = (
            Layout.contiguous("uint8", [self.storage.nbytes()]),
            self.storage.data_ptr(),
        )
        return GpuSource(layout, address, _as_bytes(self.storage), device=self._device)

    def __del__(self) -> None:
        if self._pid != os.getpid():
            _inherited.append(self.storage)  # closing it would call CUDA after a fork
        elif not sys.is_finalizing():
            self.synchronize()
            del self.storage


def open_segment(hold: Hold, segment: int, device: str) -> GpuMemory:
    index, export = cuda.index_of(device), commands.Export(hold.id, segment)
    handle = hold.connection.call(export, wait=_KEEPER_START_SECONDS).reply.handle
    assert handle
    try:
        return GpuMemory(cuda.runtime().open(handle, index), hold, device, index)
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise OutOfSpaceError(
                f"cuda:{index} has no room for this process's CUDA context; free some of its memory"
            ) from error
        raise DeviceError(
            f"cannot open the entry's memory on cuda:{index}: {error}; in a container, share the "
            "daemon's IPC and PID namespaces"
        ) from error


class GpuWriter(SegmentWriter):
    def __init__(self, new: NewSegment) -> None:
        self._memory: GpuMemory | None = open_segment(new.hold, new.number, new.device)
        self._still_open = weakref.ref(self._memory)

    def write(self, plan: Plan) -> None:
        """Bytes go straight to their place, so the device never holds a second copy."""
        memory = self.expose()  # a local, so that a traceback that keeps `target` keeps this too
        target = _as_bytes(memory.storage)
        for offset, address, nbytes in plan.copies:
            target[offset : offset + nbytes].copy_(torch.from_numpy(bytes_at(address, nbytes)))
        for (offset, address, nbytes), source in plan.device_copies:
            assert isinstance(source, GpuSource)
            target[offset : offset + nbytes].copy_(source.bytes_at(address, nbytes))
        for offset, leaf in plan.deferred:
            staged = np.zeros(leaf.layout.extent, np.uint8)
            leaf.fill(staged)
            target[offset : offset + staged.size].copy_(torch.from_numpy(staged))
        self.seal()
        self.close()

    def expose(self) -> GpuMemory:
        assert self._memory
        return self._memory

    def seal(self) -> None:
        """A GPU cannot forbid later writes. This only waits until ours are complete."""
        self.expose().synchronize()

    @property
    def is_open(self) -> bool:
        """GPU memory cannot be taken back from a tensor, so this stays true while one lives."""
        return self._still_open() is not None

    def close(self) -> None:
        self._memory = None


writer = GpuWriter


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
