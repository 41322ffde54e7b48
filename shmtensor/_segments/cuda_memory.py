"""What `cuda_vmm` and `cuda_ipc` have in common: an open segment on a GPU, and writing to one."""

import contextlib
import operator
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, UntypedStorage

from shmtensor._os.finalizer import Step
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._segments import cuda, cuda_graphs
from shmtensor._segments.backends import LeasedSegment, SegmentWriter
from shmtensor._segments.cuda import name_of, visible
from shmtensor._segments.cuda_graphs import ClosedWhenSafe, Closing
from shmtensor._segments.cuda_pinning import Pinned
from shmtensor._segments.cuda_upload import upload
from shmtensor._segments.mapping import Mode
from shmtensor._tree.leaves import Buffer, Source
from shmtensor._tree.manifest import Layout
from shmtensor._tree.plan import Plan
from shmtensor._units import MIB
from shmtensor.errors import DeviceError, OutOfSpaceError

__all__ = ["GpuMemory", "GpuSource", "GpuWriter", "find", "name_of", "opening", "pin", "visible"]

_STAGE = 16 * MIB  # how much passes through the host at a time

pin = Pinned


@dataclass(frozen=True, slots=True)
class GpuSource(Source):
    """A source whose `owner` is a torch tensor on a GPU."""

    def wait(self) -> None:
        """Wait for the kernels that may still be computing its values, on any stream."""
        cuda.synchronize(self.owner.device.index)

    def bytes_at(self, address: int, nbytes: int) -> Tensor:
        storage = self.owner.untyped_storage()
        return cuda.as_bytes(storage)[address - storage.data_ptr() :][:nbytes]

    def read_into(self, target: Buffer, address: int) -> None:
        self.wait()
        torch.from_numpy(target).copy_(self.bytes_at(address, target.size))


class GpuMemory(ClosedWhenSafe):
    """A segment's memory, open in this process. Every storage over it keeps this object alive.

    It owns the hold, and closes the memory before it lets the hold go. So memory that is open
    always counts, and a keeper never frees it. Make it before the memory is opened, so that an
    interrupt leaks nothing, and then call `set_storage`.
    """

    is_pending = False  # whether it is still being filled, and is no part of an entry yet

    def __init__(
        self, segment: LeasedSegment, index: int, mode: Mode, undo: Sequence[Step] = ()
    ) -> None:
        """`undo` has the steps that close the memory, if dropping its storage does not."""
        self.hold = segment.hold
        self.segment = segment.number
        self.device = segment.device
        self.mode = mode
        self.addresses = range(0)
        self.synchronize = partial(cuda.synchronize, index)
        self._open: list[UntypedStorage] = []  # a list, to be emptied after this object has died
        steps = [self._open.clear, *undo, [segment.hold].clear]
        close: Step = partial(deque, map(operator.call, steps), 0)
        self.close_with(Closing(os.getpid(), self.synchronize, close))

    def set_storage(self, storage: UntypedStorage) -> None:
        self._open.append(storage)
        self.addresses = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        _all.add(self)

    @property
    def storage(self) -> UntypedStorage:
        return self._open[0]

    def as_source(self) -> GpuSource:
        layout = Layout.contiguous("uint8", [len(self.addresses)])
        whole = cuda.as_bytes(self.storage)
        return GpuSource(layout, self.addresses.start, whole, device=self.device)


_all: WeakRegistry[GpuMemory] = WeakRegistry()


def find(address: int) -> GpuMemory | None:
    """The open segment in which this address lies."""
    return next((memory for memory in _all if address in memory.addresses), None)


@contextlib.contextmanager
def opening(index: int, cure_for: Callable[[str], str | None]) -> Iterator[None]:
    """For the calls that open memory on a GPU. A failure gets a cure, by CUDA's reason for it."""
    cuda_graphs.watch()
    try:
        with cuda_graphs.between_captures():
            yield
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        if "out of memory" in reason:
            raise OutOfSpaceError(
                f"cuda:{index} has no room for this process's CUDA context; free some of its memory"
            ) from error
        if "unavailable" in reason:
            cure = (
                "in exclusive-process mode only one process at a time can use a GPU; run "
                "'nvidia-smi --compute-mode=DEFAULT' as root, or start NVIDIA's MPS"
            )
        else:
            cure = cure_for(reason) or (
                "an earlier error may have broken this process's CUDA context, so restart the "
                "process"
            )
        raise DeviceError(
            f"cannot open the entry's memory on cuda:{index} ({reason}); {cure}"
        ) from error


class GpuWriter(SegmentWriter):
    """Writes with torch to a new segment, which is open for writing and zeroed."""

    def __init__(self, memory: GpuMemory) -> None:
        self._memory: GpuMemory | None = memory
        self._still_open = weakref.ref(memory)

    def write(self, plan: Plan) -> None:
        """Bytes go straight to their place, so the device never holds a second copy."""
        memory = self.memory  # a local, so that a traceback that keeps `target` keeps this too
        target = cuda.as_bytes(memory.storage)
        can_copy = cache(partial(_can_copy, target=target.device.index))
        for each in {source.device: source for _, source in plan.device_copies}.values():
            assert isinstance(each, GpuSource)
            each.wait()
        upload(plan, target)  # first, since it writes zeros between its own tensors
        for (offset, address, nbytes), source in plan.device_copies:
            assert isinstance(source, GpuSource)
            part = source.bytes_at(address, nbytes)
            place = target[offset : offset + nbytes]
            if can_copy(part.device.index):
                place.copy_(part, non_blocking=True)
                continue
            for start in range(0, nbytes, _STAGE):
                place[start : start + _STAGE].copy_(part[start : start + _STAGE].cpu())
        for offset, leaf in plan.deferred:
            if not leaf.fill_on_gpu:
                continue
            place = target[offset : offset + leaf.layout.extent]
            if can_copy(leaf.source_gpu):
                leaf.fill_on_gpu(place)
            else:
                on_host = torch.zeros_like(place, device="cpu")
                leaf.fill_on_gpu(on_host)
                place.copy_(on_host)
        self.seal()
        self.close()

    @property
    def memory(self) -> GpuMemory:
        assert self._memory
        return self._memory

    def expose(self) -> GpuMemory:
        return self.memory

    def seal(self) -> None:
        """Wait until our writes are complete. A kind that can forbid later ones overrides this."""
        self.memory.synchronize()

    @property
    def is_open(self) -> bool:
        """GPU memory cannot be taken back from a tensor, so this stays true while one lives."""
        return self._still_open() is not None

    def close(self) -> None:
        self._memory = None


def _can_copy(source: int, target: int) -> bool:
    """Between GPUs that are not peers, torch copies with a call that suits only `cudaMalloc`."""
    return source == target or torch.cuda.can_device_access_peer(source, target)
