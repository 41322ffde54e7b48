"""A batch's way from a worker to the trainer: its tensors in a slot, and the rest as a pickle."""

import errno
import functools
import io
import itertools
import multiprocessing
import os
import pickle
import select
import threading
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from shmtensor._frameworks.torch import private, tensors
from shmtensor._frameworks.trees import flatten
from shmtensor._items import slots
from shmtensor._items.arena_layout import QUEUED
from shmtensor._items.loader.batch_pool import BatchPool
from shmtensor._os import libc, unpatched
from shmtensor._os.threads import start_thread
from shmtensor._session.connection import Connection
from shmtensor._tree.devices import HOST, aligned
from shmtensor._tree.leaves import Buffer
from shmtensor._tree.manifest import NO_STORAGE, Layout
from shmtensor._tree.nodes import Flat
from shmtensor._tree.plan import Plan, Plans
from shmtensor._units import KIB
from shmtensor._wire.limits import new_id
from shmtensor.errors import NotFoundError

_View = tuple[Any, ...]  # an offset in the slot, then the fields of a Layout

_PATIENCE = 32
_LARGE_SLOT = 16 * KIB

_receivers: weakref.WeakValueDictionary[str, slots.Receiver] = weakref.WeakValueDictionary()
# For loaders that are not ours. We cannot see their iterators end, so these forget idle arenas.
_lasting_receivers: dict[Connection, slots.Receiver] = {}


def open_route(connection: Connection, collate_fn: Callable[..., Any]) -> tuple["Sender", object]:
    """A `collate_fn` for the workers, and an object to keep for as long as they send."""
    key = new_id()
    receiver = _receivers[key] = slots.Receiver(connection)
    return Sender(connection, key, collate_fn), receiver


class Sender:
    """Runs in a worker. What it returns unpickles, in the trainer, as the batch itself."""

    # None if a trainer of the first release has pickled this. That trainer cannot read our slots.
    _route: str | Connection | None = None

    def __init__(
        self, connection: Connection, key: str | None, collate_fn: Callable[..., Any]
    ) -> None:
        """`key` is that of the trainer's receiver, if one has been made for this sender."""
        self._route, self._collate_fn = key or connection, collate_fn
        self._pool = BatchPool(connection)
        self._slot: slots.Slot | None = None
        self._used = 0  # bytes of this batch, which may be more than its slot has
        self._stacked: set[int] = set()  # addresses of what found no room in the slot
        self._without_tensors = 0  # batches in a row
        self._thread: int | None = None  # the one that is collating
        self._stock_stack: Callable[..., Any] | None = None

    def __call__(self, samples: Any) -> Any:
        # To find a batch's tensors we must pickle it, which is wasted if it has none. So after a
        # long run of batches without tensors, we only look at one now and then.
        self._without_tensors += 1
        is_skipped = self._without_tensors > _PATIENCE and self._without_tensors % _PATIENCE
        if is_skipped or self._route is None:
            return self._collate_fn(samples)
        if self._stock_stack is None:
            if (trainer := multiprocessing.parent_process()) and trainer.pid:
                start_thread(_exit_with, (trainer.pid,))
            self._stock_stack = private.replace_tensor_collation(self._stack)
        self._slot, self._used = self._pool.take_like_the_last(), 0
        self._stacked.clear()
        try:
            self._thread = threading.get_ident()
            return self._wrap(self._collate_fn(samples))
        finally:
            self._slot = self._thread = None

    def _stack(self, samples: Sequence[Tensor], **options: Any) -> Any:
        """`default_collate`'s step for tensors, also when a custom `collate_fn` calls it."""
        first = samples[0]
        if self._thread != threading.get_ident() or not _is_ordinary(first):
            assert self._stock_stack
            return self._stock_stack(samples, **options)
        if type(first) is not Tensor or not first.numel():
            return torch.stack(list(samples), out=first.new_empty((len(samples), *first.shape)))
        layout, nbytes = _stacked_layout(first.dtype, len(samples), first.shape)
        offset = aligned(self._used)
        self._used = offset + nbytes
        if self._slot and self._used <= self._slot.arena.slot_size:
            out = tensors.over_buffer(np.asarray(self._slot), offset, layout)
        else:
            out = first.new_empty(layout.shape)
            self._stacked.add(out.data_ptr())
        return torch.stack(list(samples), out=out)

    def _wrap(self, batch: Any) -> Any:
        file = io.BytesIO()
        pickler = _BatchPickler(file)
        pickler.dump(batch)
        found, slot = pickler.tensors, self._slot
        if not found:
            return batch
        self._without_tensors = 0
        if not slot or (placed := _place(found, slot, self._used)) is None:
            # Large enough for this batch, and for the next one like it to be collated in place.
            others = [tensor for tensor in found if tensor.data_ptr() not in self._stacked]
            needed = max(_plan(found)[1].size, aligned(self._used) + _plan(others)[1].size)
            slot = self._pool.take(needed)
            placed = _place(found, slot, 0)
            assert placed
            placed = (placed[0], needed)
        views, nbytes = placed
        self._pool.expect(nbytes)
        slot.mark(QUEUED)
        dropped, self._pool.dropped = self._pool.dropped, []
        return _Parcel(self._route, file.getvalue(), slot.arena.id, slot.number, views, dropped)


def _exit_with(trainer: int) -> None:
    """End this worker when the trainer dies. Otherwise it would keep its slots for ever.

    torch has a watchdog for this, but it misses a death that comes before the worker has started,
    and every death under the forkserver start method.
    """
    try:
        death = unpatched.poll()
        death.register(libc.pidfd_open(trainer), select.POLLIN)
        death.poll()
    except OSError as error:
        if error.errno != errno.ESRCH:  # before Linux 5.3, or a sandbox forbids it
            return
    os._exit(0)


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


@functools.lru_cache(1024)
def _stacked_layout(dtype: torch.dtype, count: int, shape: torch.Size) -> tuple[Layout, int]:
    layout = Layout.contiguous(tensors.dtype_name(dtype), (count, *shape))
    return layout, layout.extent


def _plan(found: list[Tensor]) -> tuple[Flat, Plan]:
    flat = flatten(found)
    return flat, Plans(flat, HOST)[HOST]


def _place(found: list[Tensor], slot: slots.Slot, used: int) -> tuple[list[_View], int] | None:
    """Copy the tensors that are not yet in the slot into it, after its first `used` bytes.

    Returns where every tensor is, and the bytes now used. None if they do not fit.
    """
    base, size = slot.address, slot.arena.slot_size
    views = [(tensor.data_ptr() - base, *tensors.layout_of(tensor)) for tensor in found]
    outside = [index for index, view in enumerate(views) if not 0 <= view[0] < size]
    if not outside:
        return views, used
    (flat, plan), start = _plan([found[index] for index in outside]), aligned(used)
    if start + plan.size > size:
        return None
    for offset, address, nbytes in plan.copies:
        libc.memmove(base + start + offset, address, nbytes)
    for offset, leaf in plan.deferred:
        leaf.fill(np.asarray(slot)[start + offset :][: leaf.layout.extent])
    manifest = plan.manifest
    for index, view in zip(outside, flat.root[1], strict=True):
        storage, offset = manifest.view_storages[view], manifest.view_offsets[view]
        offset += 0 if storage == NO_STORAGE else start + manifest.storage_offsets[storage]
        views[index] = (offset, *manifest.layouts[manifest.view_layouts[view]])
    return views, start + plan.size


def _tensor_at(index: int) -> Tensor:
    """Stands for a tensor in the pickle. `_BatchUnpickler` puts the real lookup in its place."""
    raise pickle.UnpicklingError("only its own DataLoader can unpickle a batch")


class _BatchPickler(ForkingPickler):
    """Takes every host tensor out, from however deep in whatever object."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.tensors: list[Tensor] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Tensor and _is_ordinary(value) and not value.requires_grad:
            self.tensors.append(value)
            return _tensor_at, (len(self.tensors) - 1,)
        if kind is UntypedStorage and value.device.type == "cpu":  # of any other kind of tensor
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value)
            return _storage_of, (whole,)
        return NotImplemented


def _storage_of(tensor: Tensor) -> UntypedStorage:
    return tensor.untyped_storage()


class _BatchUnpickler(pickle.Unpickler):
    tensors: list[Tensor]

    def find_class(self, module: str, name: str) -> Any:
        if name == _tensor_at.__name__ and module == __name__:
            return self.tensors.__getitem__
        return super().find_class(module, name)


class _Parcel:
    """All that crosses the queue."""

    def __init__(self, *contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrap, self._contents


def _unwrap(
    route: str | Connection,
    pickled: bytes,
    arena: str,
    slot: int,
    views: Sequence[_View],
    dropped: Sequence[str],
) -> Any:
    unpickler = _BatchUnpickler(io.BytesIO(pickled))
    receiver: slots.Receiver | None
    if isinstance(route, Connection):
        if (receiver := _lasting_receivers.get(route)) is None:
            receiver = _lasting_receivers[route] = slots.Receiver(route, forgets=True)
    elif (receiver := _receivers.get(route)) is None:
        return None  # its iterator is shutting down, and takes no more batches
    for each in dropped:
        receiver.forget(each)
    try:
        buffer = receiver.open(receiver.claim(arena), slot)
    except NotFoundError:
        raise RuntimeError(
            "DataLoader worker exited unexpectedly, or the shmtensor daemon was restarted"
        ) from None
    unpickler.tensors = _tensors_in(buffer, [(offset, Layout(*rest)) for offset, *rest in views])
    return unpickler.load()


def _tensors_in(buffer: Buffer, views: list[tuple[int, Layout]]) -> list[Tensor]:
    small, found = _worth_copying(views, buffer.size), []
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
    alone, reached = [], 0
    for (start, stop, index), following in zip(spans, [*spans[1:], (slot_size,)], strict=True):
        if reached <= start and stop <= following[0]:
            alone.append((stop - start, index))
        reached = max(reached, stop)
    alone.sort()
    totals = itertools.accumulate(nbytes for nbytes, _ in alone)
    return {
        index for (_, index), total in zip(alone, totals, strict=True) if total <= slot_size // 4
    }
