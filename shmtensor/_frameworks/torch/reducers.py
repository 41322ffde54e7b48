"""Send our tensors through torch.multiprocessing as handles.

Left alone, torch would copy the whole storage into memory of its own and repoint the sender. We
send a ticket instead, with which the receiver leases the version and maps the segment itself. Pages
that the sender has changed privately travel with the ticket, as a patch.

The `_reduce` functions run in the sender, and name the functions that run in the receiver. Only
multiprocessing's pickler uses them, so none of these names gets into a file.
"""

import contextlib
import os
import threading
import warnings
import weakref
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions

from shmtensor._frameworks.torch import composites, private, storages, tensors
from shmtensor._frameworks.torch.storages import Place
from shmtensor._os.handles import Handle
from shmtensor._segments import cuda
from shmtensor._segments.attachment import Attachment
from shmtensor._segments.mapping import MappedSegment, Mode, Patch
from shmtensor._session.holds import Ticket
from shmtensor._tree.manifest import Layout
from shmtensor.errors import DeviceError, ShmTensorError


@dataclass(frozen=True)
class _SentSegment:
    """A segment on its way. It arrives as a storage if shared or on a GPU, else attached."""

    ticket: Ticket
    place: Place

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_segment, (self.ticket, self.place.segment, self.place.mode)


# The segments that the running pickler has already sent. Its memo keeps them alive until it is
# done, so a message with many tensors takes only one transfer lease for each segment.
_in_this_pickle: weakref.WeakValueDictionary[object, _SentSegment] = weakref.WeakValueDictionary()


def _send_segment(place: Place) -> _SentSegment | None:
    """What stands for the segment in the pickle. None if the daemon gives no lease for it."""
    key = (threading.get_ident(), place.hold.id, place.segment)
    segment = _in_this_pickle.get(key)
    if segment is None:
        # If no lease can be had, the caller sends a copy. Raising would not help: a queue pickles
        # in a thread of its own, where an error just drops the message.
        with contextlib.suppress(ShmTensorError):
            segment = _in_this_pickle[key] = _SentSegment(place.hold.transfer(), place)
    return segment


# The segments that have arrived before, so that many views of one share a single mapping.
_shared: weakref.WeakValueDictionary[object, UntypedStorage] = weakref.WeakValueDictionary()
_mappings: weakref.WeakValueDictionary[object, MappedSegment] = weakref.WeakValueDictionary()


def _receive_segment(ticket: Ticket, segment: int, mode: Mode) -> Attachment | UntypedStorage:
    """Claim the lease, and open the segment in the mode that the sender had."""
    grant = ticket.claim(segment)
    attachment = Attachment.of(grant, mode, segment)
    if attachment.devices:
        return storages.over_gpu(attachment, segment, 0, grant.reply.sizes[0])
    if mode != "shared":
        return attachment
    key = (os.getpid(), ticket.version_id, segment)
    storage = _shared.get(key)
    if storage is None or storages.locate(storage) is None:
        storage = _shared[key] = storages.over_segment(attachment, segment)
    return storage


_interned_are_left_to_torch = False


def leave_interned_to_torch() -> None:
    """For a program that knows nothing of us, and may count on seeing a receiver's writes."""
    global _interned_are_left_to_torch
    _interned_are_left_to_torch = True


def _place_to_send(storage: UntypedStorage) -> Place | None:
    """None for a storage that torch is to send in its own way."""
    place = storages.locate(storage)
    if _interned_are_left_to_torch and place and place.mapping in storages.interned:
        return None
    return place


def _reduce_storage(storage: UntypedStorage) -> Any:
    """Send a ticket if possible; else the storage's file, if it has one; else a copy."""
    place = _place_to_send(storage)
    if place is None:
        return reductions.reduce_storage(storage)
    if place.mapping and place.mapping.reused:  # a slot, which will get other contents
        return _reduce_copy(storage)
    if place.gpu_memory and place.gpu_memory.is_pending:
        raise DeviceError(
            "cannot send a tensor on a GPU while create() is filling it, since other processes "
            'map it read-only; send it after the block, or pass strategy="cuda_ipc"'
        )
    segment = _send_segment(place)
    if segment:
        patch = (
            place.mapping.private_changes(place.offset, storage.nbytes()) if place.mapping else []
        )
        span = (place.segment, place.offset, storage.nbytes())
        return _rebuild_storage, (segment, *span, patch, place.hold.id)
    if place.gpu_memory and place.mode == "shared":
        raise DeviceError("cannot send a tensor whose memory on the GPU is gone")
    file = private.shared_file(storage) if not place.gpu_memory and storage.is_shared() else None
    if file:
        handle, offset = file
        return _rebuild_from_file, (DupFd(handle.fd), offset, storage.nbytes())
    warnings.warn(
        "sending a copy of a tensor, since its daemon or its version is gone, "
        "or closed to this user",
        RuntimeWarning,
        stacklevel=1,
    )
    if place.gpu_memory:
        # By way of the host, since torch's handle to a copy on the GPU would die with the sender.
        _, (copy,) = _reduce_copy(storage)
        return _rebuild_on_gpu, (copy, place.gpu_memory.device)
    return _reduce_copy(storage)


def _rebuild_on_gpu(copy: UntypedStorage, device: str) -> UntypedStorage:
    storage = UntypedStorage(copy.nbytes(), device=f"cuda:{cuda.index_of(device)}")
    storage.copy_(copy)
    return storage


def _rebuild_storage(
    source: Attachment | UntypedStorage,
    segment: int,
    offset: int,
    nbytes: int,
    patch: Patch,
    origin: str,
) -> UntypedStorage:
    """The storage at `offset` of a segment that has arrived, with the sender's changes applied.

    `origin` is the id of the sender's lease. Storages from one origin share a mapping here, as
    they did there, unless the sender or this process has written to their range.
    """
    if isinstance(source, Attachment):
        key = (os.getpid(), origin, segment)
        known = None if patch else _mappings.get(key)
        if known and not known.private_changes(offset, nbytes):
            return storages.over_range(np.asarray(known), offset, nbytes)
        storage = storages.over_range(source.buffers[segment], offset, nbytes)
        source.mappings[segment].apply(patch)
        _mappings[key] = source.mappings[segment]
        return storage
    return _part_of(source, offset, nbytes)


def _part_of(source: UntypedStorage, offset: int, nbytes: int) -> UntypedStorage:
    """A slice of a storage, which still leads to the lease if the whole does."""
    if nbytes == source.nbytes():
        return source
    part: UntypedStorage = source[offset : offset + nbytes]
    place = storages.locate(source)
    if place:
        storages.tag(part, place._replace(offset=offset))
    return part


def _rebuild_from_file(fd: Any, offset: int, nbytes: int) -> UntypedStorage:
    handle = Handle(fd.detach())
    return _part_of(storages.over_file(handle.fd, offset + nbytes), offset, nbytes)


def _reduce_copy(storage: UntypedStorage) -> Any:
    """Have torch send a copy, so that it does not repoint the sender's own storage."""
    copy = UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
    # A new process inherits the copy's fd only after the pickling, so it must stay open till then.
    launch = get_spawning_popen()
    if launch is not None:
        vars(launch).setdefault("_shmtensor_copies", []).append(copy)
    return _same, (copy,)


def _same(storage: UntypedStorage) -> UntypedStorage:
    return storage


def _reduce_tensor(tensor: Tensor) -> Any:
    strided = (
        (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )
    place = _place_to_send(tensor.untyped_storage()) if strided else None
    if place is None or (tensor.requires_grad and not tensor.is_leaf):  # which torch refuses
        return reductions.reduce_tensor(tensor)
    # torch's own reducer would drop the quantizer, and the conj and neg flags.
    if tensor.is_quantized:
        composite = composites.decompose(tensor)
        return composites.compose, (composite.kind, composite.params, composite.parts)
    storage: UntypedStorage | _SentSegment = tensor.untyped_storage()
    offset = int(tensor.storage_offset()) * tensor.element_size()
    reused = place.mapping and place.mapping.reused
    if place.mode == "shared" and not (reused or place.gpu_memory):
        # It arrives over the whole segment, since a slice of that would not be `is_shared()`.
        segment = _send_segment(place)
        if segment:
            storage = segment
            offset += place.offset
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    layout = tensors.layout_of(tensor)
    return _rebuild_tensor, (storage, offset, layout, is_parameter, tensor.requires_grad)


def _rebuild_tensor(
    storage: UntypedStorage, offset: int, layout: Layout, is_parameter: bool, requires_grad: bool
) -> Tensor:
    tensor = tensors.over_storage(storage, offset, layout)
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def register() -> None:
    """Take over from torch's reducers, which we still call for tensors that are not ours."""
    ForkingPickler.register(UntypedStorage, _reduce_storage)
    ForkingPickler.register(Tensor, _reduce_tensor)
    ForkingPickler.register(torch.nn.Parameter, _reduce_tensor)
