"""A parcel: a batch's pickle without its tensors, and where in a slot those lie.

Unpickling a parcel gives the batch itself, so torch's code in the trainer never sees one.
"""

import io
import pickle
import weakref
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from shmtensor._frameworks.torch import tensors
from shmtensor._items.receiver import Receiver
from shmtensor._session.connection import Connection
from shmtensor._tree.leaves import Buffer
from shmtensor._tree.manifest import Layout
from shmtensor._units import KIB
from shmtensor._wire.limits import new_id
from shmtensor.errors import NotFoundError

View = tuple[Any, ...]  # an offset in the slot, then the fields of a Layout

# How a parcel finds its receiver in the trainer: by a key from `open_route`, or else by the
# connection, whose one lasting receiver serves all the loaders that are not ours.
Route = str | Connection

_LARGE_SLOT = 16 * KIB  # one that is worth copying small tensors out of

_receivers: weakref.WeakValueDictionary[str, Receiver] = weakref.WeakValueDictionary()
# We cannot see another loader's iterator end, so these forget idle arenas by themselves.
_lasting_receivers: dict[Connection, Receiver] = {}


def open_route(connection: Connection) -> tuple[str, Receiver]:
    """A key for the workers, and its receiver. The route is open for as long as that lives."""
    key = new_id()
    receiver = Receiver(connection)
    _receivers[key] = receiver
    return key, receiver


def _receiver_of(route: Route) -> Receiver | None:
    if isinstance(route, str):
        return _receivers.get(route)
    if route not in _lasting_receivers:
        _lasting_receivers[route] = Receiver(route, forgets=True)
    return _lasting_receivers[route]


def is_ordinary(tensor: Tensor) -> bool:
    """Whether host memory and a layout are all that there is to it."""
    return (
        tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def _tensor_at(index: int) -> Tensor:
    """Stands for a tensor in the pickle. `_BatchUnpickler` puts the real lookup in its place."""
    raise pickle.UnpicklingError("only its own DataLoader can unpickle a batch")


class BatchPickler(ForkingPickler):
    """Takes every host tensor out, from however deep in whatever object."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.tensors: list[Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Tensor and is_ordinary(value) and not value.requires_grad:
            self.tensors.append(value)
            return _tensor_at, (len(self.tensors) - 1,)
        if kind is UntypedStorage and value.device.type == "cpu":  # of any other kind of tensor
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value)
            return _storage_of, (whole,)
        return NotImplemented


def _storage_of(tensor: Tensor) -> UntypedStorage:
    return tensor.untyped_storage()


class _BatchUnpickler(pickle.Unpickler):
    """Puts `tensors` where `BatchPickler` took them out."""

    tensors: list[Tensor]

    def find_class(self, module: str, name: str) -> Any:
        if name == _tensor_at.__name__ and module == __name__:
            return self.tensors.__getitem__
        return super().find_class(module, name)


class Parcel:
    """All that crosses torch's queue. Its contents are the arguments of `_unwrap`."""

    def __init__(self, *contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrap, self._contents


def _unwrap(
    route: Route,
    pickled: bytes,
    arena: str,
    slot: int,
    views: Sequence[View],
    dropped: Sequence[str],
) -> Any:
    """The batch, in the trainer. `dropped` names the arenas that its worker has given up."""
    receiver = _receiver_of(route)
    if receiver is None:
        return None  # its iterator is shutting down, and takes no more batches
    for each in dropped:
        receiver.forget(each)
    try:
        buffer = receiver.open(arena, slot)
    except NotFoundError:
        raise RuntimeError(
            "DataLoader worker exited unexpectedly, or the shmtensor daemon was restarted"
        ) from None
    unpickler = _BatchUnpickler(io.BytesIO(pickled))
    unpickler.tensors = _tensors_in(buffer, [(offset, Layout(*rest)) for offset, *rest in views])
    return unpickler.load()


def _tensors_in(buffer: Buffer, views: list[tuple[int, Layout]]) -> list[Tensor]:
    """A batch's tensors: views of its slot, except for the small ones."""
    small = _worth_copying(views, buffer.size)
    found = []
    for index, (offset, layout) in enumerate(views):
        if index in small:
            found.append(tensors.over_buffer(buffer[offset:][: layout.extent].copy(), 0, layout))
        else:
            found.append(tensors.over_buffer(buffer, offset, layout))
            # `share_memory_()` gives a storage new memory and drops the old. This reference keeps
            # the slot in use even then, as a NumPy view may still point into it.
            vars(found[-1].untyped_storage())["_shmtensor_slot"] = buffer
    return found


def _worth_copying(views: list[tuple[int, Layout]], slot_size: int) -> set[int]:
    """Which tensors to copy out of the slot: the smallest ones that overlap no other.

    A trainer often keeps a batch's labels or masks. As views, they would keep the whole slot.
    """
    if slot_size < _LARGE_SLOT:
        return set()
    spans = sorted((offset, offset + layout.extent, n) for n, (offset, layout) in enumerate(views))
    alone = []
    reached = 0
    for (start, stop, index), following in zip(spans, [*spans[1:], (slot_size,)], strict=True):
        if reached <= start and stop <= following[0]:
            alone.append((stop - start, index))
        reached = max(reached, stop)
    chosen = set()
    total = 0
    for nbytes, index in sorted(alone):
        total += nbytes
        if total > slot_size // 4:
            break
        chosen.add(index)
    return chosen
