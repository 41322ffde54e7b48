"""The `cuda_ipc` strategy: a segment on a GPU, which a keeper owns and its holders open."""

import os
import re
import weakref
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from shmtensor._segments import cuda, cuda_graphs
from shmtensor._segments.backends import NewSegment, SegmentWriter
from shmtensor._segments.cuda import name_of, visible
from shmtensor._segments.cuda_graphs import ClosedWhenSafe, Closing
from shmtensor._segments.cuda_pinning import Pinned
from shmtensor._segments.cuda_upload import upload
from shmtensor._session.holds import Hold
from shmtensor._tree.leaves import Buffer, Source
from shmtensor._tree.manifest import Layout
from shmtensor._tree.plan import Plan
from shmtensor._wire import commands
from shmtensor.errors import DeviceError, OutOfSpaceError

__all__ = ["GpuMemory", "GpuSource", "name_of", "open_segment", "pin", "visible", "writer"]

_KEEPER_START_SECONDS = 120  # it imports torch and starts CUDA

pin = Pinned


@dataclass(frozen=True, slots=True)
class GpuSource(Source):
    """A source whose `owner` is a torch tensor on a GPU."""

    def wait(self) -> None:
        """Wait for the kernels that may still be computing its values, on any stream."""
        cuda.synchronize(self.owner.device.index)

    def bytes_at(self, address: int, nbytes: int) -> Tensor:
        storage = self.owner.untyped_storage()
        return _as_bytes(storage)[address - storage.data_ptr() :][:nbytes]

    def read_into(self, target: Buffer, address: int) -> None:
        self.wait()
        torch.from_numpy(target).copy_(self.bytes_at(address, target.size))


class GpuMemory(ClosedWhenSafe):
    """A segment's memory, open in this process. Every storage over it keeps this object alive.

    The keeper frees the memory when the last lease ends, even if a process still has it open. So
    this object owns the hold, and closes the memory before it lets the hold go.
    """

    def __init__(self, storage: UntypedStorage, hold: Hold, device: str, index: int) -> None:
        self._open = [storage]  # in a list, so that `_close` can drop it after this object has died
        self._device = device
        self.synchronize = partial(cuda.synchronize, index)
        self.closing = Closing(os.getpid(), self.synchronize, partial(_close, self._open, hold))
        hold.watch_for_loss(before_transfer=self.synchronize)

    @property
    def storage(self) -> UntypedStorage:
        return self._open[0]

    def as_source(self) -> GpuSource:
        layout = Layout.contiguous("uint8", [self.storage.nbytes()])
        address = self.storage.data_ptr()
        return GpuSource(layout, address, _as_bytes(self.storage), device=self._device)


def _close(storages: list[UntypedStorage], hold: Hold) -> None:
    """Dropping the storage closes its handle. `hold` is passed only so that it lives until then."""
    storages.clear()


def open_segment(hold: Hold, segment: int, device: str) -> GpuMemory:
    """Ask the daemon for a handle to a leased segment, and open it in this process."""
    index = cuda.index_of(device)
    export = commands.Export(hold.id, segment)
    handle = hold.connection.call(export, wait=_KEEPER_START_SECONDS).reply.handle
    assert handle
    cuda_graphs.watch()
    try:
        with cuda_graphs.between_captures():
            return GpuMemory(cuda.open_handle(handle, index), hold, device, index)
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise OutOfSpaceError(
                f"cuda:{index} has no room for this process's CUDA context; free some of its memory"
            ) from error
        reason = str(error).splitlines()[0]
        raise DeviceError(
            f"cannot open the entry's memory on cuda:{index} ({reason}); {_cure(reason)}"
        ) from error


def _cure(reason: str) -> str:
    """What the user can do about a handle that CUDA would not open for this reason."""
    backend = torch.cuda.get_allocator_backend()
    if backend != "native":
        return (
            f"torch's allocator {backend!r} cannot share memory, so set backend:native in "
            "PYTORCH_CUDA_ALLOC_CONF"
        )
    if "not supported" in reason:
        return "this GPU or driver has no CUDA IPC, as with MIG; keep the entry on the host"
    if re.search("invalid (argument|resource handle|device context)|mapping of buffer", reason):
        return (
            "the GPU's keeper has died, or else this process is in a container, and needs the "
            "daemon's IPC and PID namespaces"
        )
    return "an earlier error may have broken this process's CUDA context, so restart the process"


class GpuWriter(SegmentWriter):
    """A publisher opens a new segment as any holder does, and writes to it with torch."""

    def __init__(self, new: NewSegment) -> None:
        self._memory: GpuMemory | None = open_segment(new.hold, new.number, new.device)
        self._still_open = weakref.ref(self._memory)

    def write(self, plan: Plan) -> None:
        """Bytes go straight to their place, so the device never holds a second copy."""
        memory = self.expose()  # a local, so that a traceback that keeps `target` keeps this too
        target = _as_bytes(memory.storage)
        for each in {source.device: source for _, source in plan.device_copies}.values():
            assert isinstance(each, GpuSource)
            each.wait()
        upload(plan, target)  # first, since it writes zeros between its own tensors
        for (offset, address, nbytes), source in plan.device_copies:
            assert isinstance(source, GpuSource)
            part = source.bytes_at(address, nbytes)
            target[offset : offset + nbytes].copy_(part, non_blocking=True)
        for offset, leaf in plan.deferred:
            if leaf.fill_on_gpu:
                leaf.fill_on_gpu(target[offset : offset + leaf.layout.extent])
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
