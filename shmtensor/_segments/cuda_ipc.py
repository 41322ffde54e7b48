"""The `cuda_ipc` strategy: a segment on a GPU, which a keeper owns and every holder can write."""

import re

import torch

from shmtensor._segments import cuda
from shmtensor._segments.backends import LeasedSegment
from shmtensor._segments.cuda_memory import GpuMemory, GpuWriter, opening
from shmtensor._wire import commands

_KEEPER_START_SECONDS = 120  # it imports torch and starts CUDA


def open_segment(segment: LeasedSegment) -> GpuMemory:
    """Ask the daemon for a handle to a leased segment, and open it in this process."""
    index = cuda.index_of(segment.device)
    hold = segment.hold
    export = commands.Export(hold.id, segment.number)
    handle = hold.connection.call(export, wait=_KEEPER_START_SECONDS).reply.handle
    assert handle
    with opening(index, _cure):
        storage = cuda.open_handle(handle, index)
        memory = GpuMemory(segment, index, "shared")
        memory.set_storage(storage)
    hold.watch_for_loss(before_transfer=memory.synchronize)
    return memory


def _cure(reason: str) -> str | None:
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
    return None


def writer(new: LeasedSegment) -> GpuWriter:
    """A publisher opens a new segment as any holder does. The keeper has zeroed it."""
    return GpuWriter(open_segment(new))
