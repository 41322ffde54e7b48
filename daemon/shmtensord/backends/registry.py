"""The daemon's back ends, by the kind of memory that each owns."""

import select
from collections.abc import Callable
from pathlib import Path

from shmtensor._os.handles import Handle
from shmtensor._tree.devices import is_gpu
from shmtensor._wire.address import inside
from shmtensor._wire.limits import MemoryKind
from shmtensor.errors import InvalidRequestError
from shmtensord.backends.base import Backend, Lifetime
from shmtensord.backends.cuda_ipc import DEVICE, GpuBackend
from shmtensord.backends.cuda_vmm import ExportedBackend
from shmtensord.backends.disk import DiskBackend
from shmtensord.backends.file_descriptor import MemfdBackend
from shmtensord.backends.file_system import NamedFileBackend
from shmtensord.backends.open_files import OpenFiles
from shmtensord.state.model import Record, Segment, Terms


def kind_for(device: str, terms: Terms) -> MemoryKind:
    """The kind of memory for a new segment on `device`, in a version on these terms."""
    if not is_gpu(device):
        return terms.strategy
    if terms.strategy == "disk":
        raise InvalidRequestError(
            "a tensor on a GPU cannot be on disk too; pass device='cpu' to store a copy of it, "
            "or strategy='cuda_vmm' to share it on its GPU"
        )
    if not DEVICE.fullmatch(device):
        raise InvalidRequestError(f"a device is 'cpu' or 'cuda:GPU-<uuid>', not {device!r}")
    if terms.writable or terms.kind != "tree":
        raise InvalidRequestError("only a snapshot can be on a GPU; publish it with put()")
    return terms.gpu_strategy or "cuda_vmm"


class Backends:
    """Every back end of one daemon."""

    def __init__(
        self,
        shm_folder: Path,
        data_folder: Path,
        runtime_folder: Handle,
        epoll: select.epoll,
        on_device_lost: Callable[[str], None],
    ) -> None:
        self.files = OpenFiles()
        self.named_files = NamedFileBackend(self.files, shm_folder)
        self.parked_memfds = NamedFileBackend(self.files, Path(inside(runtime_folder, "parked")))
        self.disk = DiskBackend(self.files, data_folder)
        self.gpus = GpuBackend(epoll, on_device_lost)
        self.exported = ExportedBackend(self.files)
        self._by_kind: dict[MemoryKind, Backend] = {
            "file_descriptor": MemfdBackend(self.files),
            "file_system": self.named_files,
            "disk": self.disk,
            "cuda_vmm": self.exported,
            "cuda_ipc": self.gpus,
        }

    def of(self, segment: Segment) -> Backend:
        """The back end that owns a segment now. Parking may have changed that."""
        return self.folder_of(segment) if segment.parked else self._by_kind[segment.strategy]

    def folder_of(self, segment: Segment) -> NamedFileBackend:
        """The back end in whose folder a segment lies, if it is parked or has a name."""
        return self.named_files if segment.strategy == "file_system" else self.parked_memfds

    def lifetime(self, record: Record) -> Lifetime:
        """A version lasts only as long as the shortest-lived of its kinds of memory."""
        kinds = {record.terms.strategy, *(segment.strategy for segment in record.segments)}
        return min(self._by_kind[kind].lifetime(writable=record.terms.writable) for kind in kinds)

    @property
    def num_fds(self) -> int:
        return len(self.files.handles) + len(self.exported.awaited) + len(self.gpus.keepers)

    def close(self) -> None:
        self.files.close()
        for backend in (*self._by_kind.values(), self.parked_memfds):
            backend.close()
