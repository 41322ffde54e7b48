"""The `cuda_vmm` strategy: a segment on a GPU that is an fd, and that readers map read-only.

The publisher allocates the memory, and gives the daemon an fd of it. The memory lasts as long as
any process has such an fd or a mapping, so it needs no keeper and outlives the daemon.
"""

import contextlib
import time
from collections.abc import Iterable

import torch

from shmtensor._segments import cuda, cuda_driver, cuda_graphs
from shmtensor._segments.backends import LeasedSegment
from shmtensor._segments.cuda_driver import Allocation, DriverError
from shmtensor._segments.cuda_memory import GpuMemory, GpuWriter, opening
from shmtensor._segments.mapping import Mode
from shmtensor._session import forks
from shmtensor._session.holds import Hold
from shmtensor._tree.plan import Plan
from shmtensor._units import format_size
from shmtensor._wire import commands
from shmtensor.errors import DeviceError, OutOfSpaceError

_FREEING_SECONDS = 1.0  # the daemon and its fd store close a segment's fd in their own time
_NO_FDS = (
    'this GPU or driver cannot share memory as an fd; publish with strategy="cuda_ipc", whose '
    "tensors every holder can write"
)


def open_segment(segment: LeasedSegment) -> GpuMemory:
    """Map a leased segment read-only. Its fd is closed, since the mapping keeps the memory."""
    assert segment.handle
    with segment.handle as file:
        index = cuda.index_of(segment.device)
        with opening(index, _cure):
            allocation, memory = _prepare(segment, index, "read_only")
            allocation.open(file.fd)
            _map(allocation, memory)
    return memory


def _prepare(segment: LeasedSegment, index: int, mode: Mode) -> tuple[Allocation, GpuMemory]:
    """An allocation that has no memory yet, and the object that will give its memory back."""
    allocation = Allocation(index, segment.size)
    return allocation, GpuMemory(segment, index, mode, allocation.undo)


def _map(allocation: Allocation, memory: GpuMemory) -> None:
    address = allocation.map()
    allocation.allow([allocation.index], writes=memory.mode == "shared")
    memory.set_storage(cuda.storage_at(address, allocation.size, allocation.index))


def _cure(reason: str) -> str | None:
    """What the user can do about a call of the driver's that failed for this reason."""
    if "not supported" in reason or "not permitted" in reason:
        return _NO_FDS
    if "operating system" in reason:
        return "this process may be out of file descriptors; raise 'ulimit -n'"
    return None


class VmmWriter(GpuWriter):
    """Allocates a new segment. Its mapping is the only writable one, until it is sealed."""

    def __init__(self, new: LeasedSegment) -> None:
        index = cuda.index_of(new.device)
        with opening(index, _cure):
            if not cuda_driver.can_export(index):
                raise DeviceError(f"cannot publish to cuda:{index}: {_NO_FDS}")
            allocation, memory = _prepare(new, index, "shared")
        memory.is_pending = True
        self._allocation = allocation
        self._peers: list[int] = []  # the other GPUs that may use the mapping
        if not self._create():
            self._create_by_making_room(new.hold, new.device)
        with opening(index, _cure):
            _map(allocation, memory)
            # The driver does not clear new memory, and readers can see all of a segment.
            memory.as_source().owner.zero_()
            file = allocation.export()
            forks.close_in_child(file)
        with file:
            provide = commands.Provide(new.hold.id, new.number, allocation.size)
            new.hold.connection.call(provide, fds=[file.fd])
        super().__init__(memory)

    def _create(self) -> bool:
        with opening(self._allocation.index, _cure):
            return self._allocation.create()

    def _create_by_making_room(self, draft: Hold, device: str) -> None:
        """First torch's cache gives way, then evictable entries, while that can be enough."""
        size = self._allocation.size
        index = self._allocation.index
        with opening(index, _cure):
            torch.cuda.empty_cache()
        is_hopeful = True
        while not self._create():
            free, total = torch.cuda.mem_get_info(index)
            if not is_hopeful or size > total:
                raise OutOfSpaceError(
                    f"{format_size(size)} is needed, and {device} has {format_size(free)} free; "
                    "free some with 'shmtensor-ctl rm', or use a smaller dtype"
                )
            make_room = commands.MakeRoom(draft.id, device, max(size - free, 1))
            is_hopeful = draft.connection.call(make_room).reply.made
            # Even if nothing was evicted, an entry that has just been deleted may be on its way.
            deadline = time.monotonic() + _FREEING_SECONDS
            while time.monotonic() < deadline:
                if self._create():
                    return
                time.sleep(0.01)

    def write(self, plan: Plan) -> None:
        copied = {source.owner.device.index for _, source in plan.device_copies}
        cast = {leaf.source_gpu for _, leaf in plan.deferred if leaf.fill_on_gpu}
        self._admit(copied | cast)
        super().write(plan)

    def expose(self) -> GpuMemory:
        self._admit(range(torch.cuda.device_count()))
        self.memory.synchronize()  # the user may write on another stream than the zeros took
        return self.memory

    def _admit(self, indexes: Iterable[int]) -> None:
        """torch copies from another GPU by a kernel on that one, if the two are peers."""
        own = self._allocation.index
        for index in indexes:
            if index != own and torch.cuda.can_device_access_peer(index, own):
                # A GPU can have only so many peers. Past that, torch copies through the host.
                with contextlib.suppress(DriverError), cuda_graphs.between_captures():
                    self._allocation.allow([index], writes=True)
                    self._peers.append(index)

    def seal(self) -> None:
        """From now on a write to the memory is a fault, in this process as in any other."""
        super().seal()
        own = self._allocation.index
        with opening(own, _cure):
            self._allocation.allow([own, *self._peers], writes=False)
        self.memory.mode = "read_only"
        self.memory.is_pending = False


writer = VmmWriter
