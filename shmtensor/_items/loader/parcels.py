"""A parcel: a batch's pickle without its tensors, and where in a slot those lie.

Unpickling a parcel gives the batch itself, so torch's code in the trainer never sees one.
"""

import functools
import io
import operator
import pickle
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from shmtensor._frameworks.torch import tensors
from shmtensor._items.arena_layout import MARKS, QUEUED
from shmtensor._items.loader import receipts
from shmtensor._items.receiver import Receiver
from shmtensor._items.slots import Slot
from shmtensor._session.connection import Connection
from shmtensor._tree.leaves import Buffer
from shmtensor._tree.manifest import Layout
from shmtensor._units import KIB
from shmtensor._wire.limits import new_id
from shmtensor.errors import NotFoundError

View = tuple[Any, ...]  # an offset in the slot, torch's dtype, then a Layout's other fields
Viewer = Callable[[Buffer, int], Tensor]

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
        _lasting_receivers.setdefault(route, Receiver(route, forgets=True))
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
    """All that crosses torch's queue. One that is dropped before it is pickled frees its slot."""

    def __init__(self, route: Route, pickled: bytes, slot: Slot, views: tuple[View, ...]) -> None:
        self._slot = slot
        receipt = receipts.Blank(route, slot.arena.id, slot.number)
        self._contents = (receipt, pickled, _packed(views))
        mark = functools.partial(slot.arena.flags.__setitem__, MARKS + slot.number, QUEUED)
        self._marking: Iterator[Any] = filter(None, map(operator.call, [mark]))  # yields nothing

    def __reduce__(self) -> tuple[Any, ...]:
        if self._slot.arena.is_inherited:
            raise receipts.forked()
        # The pickler runs `_marking` last, as a list of items to append. No bytecode of ours comes
        # after that, so no exception can leave the slot marked for a parcel that is never sent.
        return _unwrap, self._contents, None, self._marking


@functools.lru_cache(64)
def _packed(views: tuple[View, ...]) -> bytes:
    """Most batches lie as an earlier one did, so both sides remember their work on the views."""
    named = [
        (offset, tensors.dtype_name(dtype), tuple(shape), *rest)
        for offset, dtype, shape, *rest in views
    ]
    return pickle.dumps(named)


def _unwrap(receipt: receipts.Receipt, pickled: bytes, views: bytes) -> Any:
    """The batch, in the trainer."""
    try:
        buffer = receipts.redeem(receipt, _receiver_of)
    except NotFoundError:
        raise RuntimeError(
            "DataLoader worker exited unexpectedly, or the shmtensor daemon was restarted"
        ) from None
    if buffer is None:
        return None  # its iterator is shutting down, and takes no more batches
    unpickler = _BatchUnpickler(io.BytesIO(pickled))
    unpickler.tensors = _tensors_in(buffer, views)
    return unpickler.load()


def _tensors_in(buffer: Buffer, views: bytes) -> list[Tensor]:
    """A batch's tensors: views of its slot, except for the small ones."""
    found = []
    for view, start, stop, is_small in _steps(views, buffer.size):
        if is_small:
            found.append(view(buffer[start:stop].copy(), 0))
        else:
            tensor = view(buffer, start)
            # `share_memory_()` gives a storage new memory and drops the old. This reference keeps
            # the slot in use even then, as a NumPy view may still point into it.
            vars(tensor.untyped_storage())["_shmtensor_slot"] = buffer
            found.append(tensor)
    return found


@functools.lru_cache(64)
def _steps(packed: bytes, slot_size: int) -> list[tuple[Viewer, int, int, bool]]:
    """For each tensor: its viewer, where its bytes start and stop, and whether to copy them."""
    views = [(offset, Layout(*rest)) for offset, *rest in pickle.loads(packed)]
    small = _worth_copying(views, slot_size)
    return [
        (tensors.viewer(layout), offset, offset + layout.extent, index in small)
        for index, (offset, layout) in enumerate(views)
    ]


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
