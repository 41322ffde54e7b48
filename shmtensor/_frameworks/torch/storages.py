"""torch storages over a segment, and the way back from a storage to its lease."""

import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from shmtensor._frameworks.torch import private
from shmtensor._os import handles
from shmtensor._segments import cuda_memory
from shmtensor._segments.attachment import Attachment
from shmtensor._segments.cuda_memory import GpuMemory
from shmtensor._segments.mapping import MappedSegment, Mode, find
from shmtensor._session.holds import Hold
from shmtensor._tree.leaves import Buffer

_TAG = "_shmtensor"

# The mappings that `intern` has moved storages to, whose program need not know of shmtensor.
interned: "weakref.WeakSet[MappedSegment]" = weakref.WeakSet()
# Each gives private memory to those of some read-only tensors that a program never asked to share.
rescues: list[Callable[[list[Tensor]], object]] = []


class Place(NamedTuple):
    """Where a storage lies in a leased version."""

    hold: Hold
    segment: int
    offset: int
    mapping: MappedSegment | None = None  # None if torch maps the segment itself
    gpu_memory: GpuMemory | None = None  # kept open for as long as the storage lives

    @property
    def mode(self) -> Mode:
        memory = self.mapping or self.gpu_memory
        return memory.mode if memory else "shared"


def tag(storage: UntypedStorage, place: Place) -> None:
    """Make a lease last as long as the storage.

    An attribute is enough, because torch keeps a storage's Python object alive with the storage.
    """
    setattr(storage, _TAG, (storage.data_ptr(), place))


def untag(storage: UntypedStorage) -> None:
    vars(storage).pop(_TAG, None)


def locate(storage: UntypedStorage) -> Place | None:
    """None for a storage that is not in the daemon's memory."""
    if storage.device.type not in ("cpu", "cuda"):
        return None
    address: int = storage.data_ptr()
    place: Place | None
    tagged_address, place = getattr(storage, _TAG, (None, None))
    if address == tagged_address:  # `resize_` and `share_memory_` move a storage
        return place
    # A storage that was made through NumPy or DLPack has no tag, but lies in one of our mappings.
    if storage.device.type == "cuda":
        memory = cuda_memory.find(address)
        if memory is None:
            return None
        return Place(memory.hold, memory.segment, address - memory.addresses.start, None, memory)
    found = find(address)
    if found and found.hold:
        return Place(found.hold, found.segment, address - found.address, found)
    return None


def is_read_only(tensor: Tensor) -> bool:
    """Whether it, or any inner tensor of a subclass, lies in a read-only mapping on a GPU."""
    if hasattr(tensor, "__tensor_flatten__"):
        names, _ = tensor.__tensor_flatten__()
        inner = [getattr(tensor, name) for name in names]
        return any(isinstance(each, Tensor) and is_read_only(each) for each in inner)
    if not tensor.is_cuda or tensor.layout != torch.strided:
        return False
    try:
        place = locate(tensor.untyped_storage())
    except RuntimeError:  # it has no memory of its own, as under torch.func
        return False
    return place is not None and place.mode == "read_only"


def try_to_make_writable(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Call this before a write. It returns the tensors that are still read-only."""
    read_only = list(filter(is_read_only, tensors))
    if read_only:
        for rescue in rescues:
            rescue(read_only)
    return list(filter(is_read_only, read_only))


def over_range(buffer: Buffer, offset: int, nbytes: int) -> UntypedStorage:
    """A storage over a part of a mapping, which it keeps alive."""
    return torch.from_numpy(buffer[offset : offset + nbytes]).untyped_storage()


def over_gpu(attachment: Attachment, segment: int, offset: int, nbytes: int) -> UntypedStorage:
    """A storage over a part of a segment on a GPU."""
    memory = attachment.on_device(segment)
    assert isinstance(memory, GpuMemory)
    memory.keep_for_graphs()
    storage = private.borrow(memory.storage, offset, nbytes)
    tag(storage, Place(attachment.hold, segment, offset, gpu_memory=memory))
    return storage


def over_file(fd: int, size: int) -> UntypedStorage:
    """A storage over a file that torch maps itself, so that all see each other's writes."""
    try:
        return private.shared_storage(fd, size)
    except RuntimeError as error:
        if "duplicate" in str(error) or "Too many open files" in str(error):
            raise handles.out_of_fds("this process") from None
        raise


def over_segment(attachment: Attachment, segment: int) -> UntypedStorage:
    """A storage with `is_shared()`. A slice would lose that, so it spans the whole segment."""
    handle, size = attachment.buffers.unmapped.pop(segment)
    storage = over_file(handle.fd, size)
    tag(storage, Place(attachment.hold, segment, 0))
    return storage
