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
from shmtensor._items.arena_layout import QUEUED
from shmtensor._items.loader.batch_pool import BatchPool
from shmtensor._items.loader.parcels import BatchPickler, Parcel, Route, View, is_ordinary
from shmtensor._os import libc, unpatched
from shmtensor._os.threads import start_thread
from shmtensor._session.connection import Connection
from shmtensor._tree.devices import HOST, aligned
from shmtensor._tree.manifest import NO_STORAGE, Layout
from shmtensor._tree.nodes import Flat
from shmtensor._tree.plan import Plan, Plans

_PATIENCE = 32  # batches in a row with no tensor, after which we search only one in so many


class Sender:
    """Runs in a worker. What it returns unpickles, in the trainer, as the batch itself."""

    def __init__(
        self, connection: Connection, key: str | None, collate_fn: Callable[..., Any]
    ) -> None:
        """`key` is that of the trainer's receiver, if one has been made for this sender."""
        self._route: Route = key or connection
        self._collate_fn = collate_fn
        self._pool = BatchPool(connection)
        self._slot: slots.Slot | None = None
        self._used = 0  # bytes of this batch, which may be more than its slot has
        self._stacked: set[int] = set()  # addresses of what found no room in the slot
        self._without_tensors = 0  # batches in a row
        self._thread: int | None = None  # the one that is collating
        self._stock_stack: Callable[..., Any] | None = None  # torch's step, which `_stack` replaces

    def __call__(self, samples: Any) -> Any:
        # To find a batch's tensors we must pickle it, which is wasted if it has none. So after a
        # long run of batches without tensors, we only look at one now and then.
        self._without_tensors += 1
        if self._without_tensors > _PATIENCE and self._without_tensors % _PATIENCE:
            return self._collate_fn(samples)
        if self._stock_stack is None:  # this is the worker's first batch
            trainer = multiprocessing.parent_process()
            if trainer and trainer.pid:
                start_thread(_exit_with, (trainer.pid,))
            self._stock_stack = private.replace_tensor_collation(self._stack)
        self._slot = self._pool.take_like_the_last()
        self._used = 0
        self._stacked.clear()
        try:
            self._thread = threading.get_ident()
            return self._wrap(self._collate_fn(samples))
        finally:
            self._slot = None
            self._thread = None

    def _stack(self, samples: Sequence[Tensor], **options: Any) -> Any:
        """`default_collate`'s step for tensors, also when a custom `collate_fn` calls it."""
        first = samples[0]
        if self._thread != threading.get_ident() or not is_ordinary(first):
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
        """A parcel, with all of the batch's tensors in one slot. Or the batch, if it has none."""
        file = io.BytesIO()
        pickler = BatchPickler(file)
        pickler.dump(batch)
        found = pickler.tensors
        if not found:
            return batch
        self._without_tensors = 0
        slot = self._slot
        placed = _place(found, slot, self._used) if slot else None
        if slot and placed:
            views, nbytes = placed
        else:
            nbytes = self._room_for(found)
            slot = self._pool.take(nbytes)
            placed = _place(found, slot, 0)
            assert placed
            views, _ = placed
        self._pool.expect(nbytes)
        slot.mark(QUEUED)
        dropped = self._pool.dropped
        self._pool.dropped = []
        return Parcel(self._route, file.getvalue(), slot.arena.id, slot.number, views, dropped)

    def _room_for(self, found: list[Tensor]) -> int:
        """Enough for this batch, and for the next one like it to be collated in place."""
        others = [tensor for tensor in found if tensor.data_ptr() not in self._stacked]
        _, of_all = _plan(found)
        _, of_others = _plan(others)
        return max(of_all.size, aligned(self._used) + of_others.size)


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


@functools.lru_cache(1024)
def _stacked_layout(dtype: torch.dtype, count: int, shape: torch.Size) -> tuple[Layout, int]:
    """The layout of `count` such tensors when they are stacked, and its bytes."""
    layout = Layout.contiguous(tensors.dtype_name(dtype), (count, *shape))
    return layout, layout.extent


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
    views = [(tensor.data_ptr() - base, *tensors.layout_of(tensor)) for tensor in found]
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
        views[index] = (offset, *manifest.layouts[manifest.view_layouts[view]])
    return views, start + plan.size
