"""A worker's side: collating a batch straight into a slot, and copying in what lands elsewhere."""

import errno
import functools
import io
import multiprocessing
import os
import select
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shmtensor._frameworks.torch import private, tensors
from shmtensor._frameworks.trees import flatten
from shmtensor._items import slots
from shmtensor._items.loader.batch_pool import BatchPool
from shmtensor._items.loader.parcels import BatchPickler, Parcel, Route, View, Viewer, is_ordinary
from shmtensor._os import libc, unpatched
from shmtensor._os.threads import start_thread
from shmtensor._session.connection import Connection
from shmtensor._tree.devices import HOST, aligned
from shmtensor._tree.manifest import NO_STORAGE, Layout
from shmtensor._tree.nodes import Flat
from shmtensor._tree.plan import Plan, Plans

_PATIENCE = 32  # batches in a row with no tensor, after which we search only one in so many


class _Collation:
    """One batch's slot, and what has been stacked for it so far."""

    def __init__(self, slot: slots.Slot | None) -> None:
        self.slot = slot
        self.used = 0  # bytes, which may be more than the slot has
        self.stacked: set[int] = set()  # addresses of what found no room in the slot
        self._buffer = np.asarray(slot) if slot else np.empty(0, np.uint8)

    def stack(self, samples: Sequence[Tensor]) -> Tensor:
        first = samples[0]
        view, shape, nbytes = _stacked(first.dtype, len(samples), first.shape)
        offset = aligned(self.used)
        self.used = offset + nbytes
        if self.used <= self._buffer.size:
            out = view(self._buffer, offset)
        else:
            out = first.new_empty(shape)
            self.stacked.add(out.data_ptr())
        return torch.stack(list(samples), out=out)

    def room_for(self, found: list[Tensor]) -> int:
        """Enough for this batch, and for the next one like it to be collated in place."""
        others = [tensor for tensor in found if tensor.data_ptr() not in self.stacked]
        _, of_all = _plan(found)
        _, of_others = _plan(others)
        return max(of_all.size, aligned(self.used) + of_others.size)


class Sender:
    """Runs in a worker. What it returns unpickles, in the trainer, as the batch itself."""

    def __init__(
        self, connection: Connection, key: str | None, collate_fn: Callable[..., Any]
    ) -> None:
        """`key` is that of the trainer's receiver, if one has been made for this sender."""
        self._route: Route = key or connection
        self._collate_fn = collate_fn
        self._pool = BatchPool(connection)
        self._collations: dict[int, _Collation] = {}  # by the thread that is collating
        self._without_tensors = 0  # batches in a row
        self._stock_stack: Callable[..., Any] | None = None  # torch's step, which `_stack` replaces

    def __call__(self, samples: Any) -> Any:
        # To find a batch's tensors we must pickle it, which is wasted if it has none. So after a
        # long run of batches without tensors, we only look at one now and then.
        self._without_tensors += 1
        if self._without_tensors > _PATIENCE and self._without_tensors % _PATIENCE:
            return self._collate_fn(samples)
        if self._stock_stack is None:  # this is the worker's first batch
            watch_trainer(os.getpid())  # with a `SlotCollator`, no code of ours has run earlier
            self._stock_stack = private.replace_tensor_collation(self._stack)
        collation = _Collation(self._pool.take_like_the_last())
        thread = threading.get_ident()
        try:
            self._collations[thread] = collation
            batch = self._collate_fn(samples)
        finally:
            self._collations.pop(thread, None)
        return self._wrap(batch, collation)

    def _stack(self, samples: Sequence[Tensor], **options: Any) -> Any:
        """`default_collate`'s step for tensors, also when a custom `collate_fn` calls it."""
        first = samples[0]
        thread = threading.get_ident()
        # While we have it out, a signal handler that collates cannot take the same bytes.
        collation = self._collations.pop(thread, None) if is_ordinary(first) else None
        assert self._stock_stack
        if collation is None:
            return self._stock_stack(samples, **options)
        try:
            if type(first) is not Tensor or not first.numel():
                return torch.stack(list(samples), out=first.new_empty((len(samples), *first.shape)))
            return collation.stack(samples)
        except TypeError:  # a sample is no tensor, for which torch's step has an error of its own
            return self._stock_stack(samples, **options)
        finally:
            self._collations[thread] = collation

    def _wrap(self, batch: Any, collation: _Collation) -> Any:
        """A parcel, with all of the batch's tensors in one slot. Or the batch, if it has none."""
        file = io.BytesIO()
        pickler = BatchPickler(file)
        pickler.dump(batch)
        found = pickler.tensors
        if not found:
            return batch
        self._without_tensors = 0
        slot = collation.slot
        placed = _place(found, slot, collation.used) if slot else None
        if slot and placed:
            views, nbytes = placed
        else:
            nbytes = collation.room_for(found)
            slot = self._pool.take(nbytes)
            placed = _place(found, slot, 0)
            assert placed
            views, _ = placed
        self._pool.expect(nbytes)
        return Parcel(self._route, file.getvalue(), slot, tuple(views))


@functools.cache
def watch_trainer(worker: int) -> None:
    """End this worker when the trainer dies. Otherwise it would keep its memory for ever.

    torch has a watchdog for this, but it misses a death that comes before the worker has started,
    and every death under the forkserver start method. `worker` is this process's pid, so that
    each process gets one watch.
    """
    trainer = multiprocessing.parent_process()
    if trainer and trainer.pid:
        start_thread(_exit_with, (trainer.pid,))


def _exit_with(trainer: int) -> None:
    try:
        death = unpatched.poll()
        death.register(libc.pidfd_open(trainer), select.POLLIN)
        death.poll()
    except OSError as error:
        if error.errno != errno.ESRCH:  # before Linux 5.3, or a sandbox forbids it
            return
    os._exit(0)


@functools.lru_cache(1024)
def _stacked(
    dtype: torch.dtype, count: int, shape: torch.Size
) -> tuple[Viewer, tuple[int, ...], int]:
    """For `count` such tensors when they are stacked: the viewer, the shape and the bytes."""
    layout = Layout.contiguous(tensors.dtype_name(dtype), (count, *shape))
    return tensors.viewer(layout), layout.shape, layout.extent


def _plan(found: list[Tensor]) -> tuple[Flat, Plan]:
    """Lay the tensors out as a put would, so that views of one storage still share their bytes."""
    flat = flatten(found)
    return flat, Plans(flat, HOST)[HOST]


def _place(found: list[Tensor], slot: slots.Slot, used: int) -> tuple[list[View], int] | None:
    """Copy the tensors that are not yet in the slot into it, after its first `used` bytes.

    Returns where every tensor is, and the bytes now used. None if they do not fit.
    """
    base = slot.address
    size = slot.arena.slot_size
    views: list[View] = [
        (
            each.data_ptr() - base,
            each.dtype,
            each.shape,
            each.stride(),
            each.is_conj(),
            each.is_neg(),
        )
        for each in found
    ]
    outside = [index for index, view in enumerate(views) if not 0 <= view[0] < size]
    if not outside:
        return views, used
    flat, plan = _plan([found[index] for index in outside])
    start = aligned(used)
    if start + plan.size > size:
        return None
    for offset, address, nbytes in plan.copies:
        libc.memmove(base + start + offset, address, nbytes)
    for offset, leaf in plan.deferred:
        leaf.fill(np.asarray(slot)[start + offset :][: leaf.layout.extent])
    manifest = plan.manifest
    for index, view in zip(outside, flat.root[1], strict=True):
        storage = manifest.view_storages[view]
        offset = manifest.view_offsets[view]
        if storage != NO_STORAGE:
            offset += start + manifest.storage_offsets[storage]
        dtype, *rest = manifest.layouts[manifest.view_layouts[view]]
        views[index] = (offset, tensors.DTYPES[dtype], *rest)
    return views, start + plan.size
