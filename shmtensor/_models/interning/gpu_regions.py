"""Storages that lie in read-only memory on a GPU, and get private memory before a write.

As a rule a storage is copied into torch's own memory, alone. But a CUDA graph goes on reading the
addresses that it captured. So while there is one, the whole segment is replaced where it lies.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage

from shmtensor._frameworks.torch import private, storages
from shmtensor._models.interning import finding, pause
from shmtensor._models.interning.finding import Used
from shmtensor._models.torch import write_barrier, writes
from shmtensor._segments import cuda_graphs
from shmtensor._segments.cuda_memory import GpuMemory
from shmtensor.errors import InvalidRequestError

_REGION = "_shmtensor_region"  # the attribute with which a storage keeps its region alive


class GpuRegion:
    """A read-only segment, and the storages that this process has in it."""

    def __init__(self, memory: GpuMemory) -> None:
        self.memory = memory
        self.sizes: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._taken = 0  # the bytes of all that have ever been here
        _regions.add(self)

    def add(self, storage: UntypedStorage) -> None:
        self.sizes[storage] = storage.nbytes()
        self._taken += storage.nbytes()
        setattr(storage, _REGION, self)

    @property
    def is_mostly_unused(self) -> bool:
        return 2 * sum(self.sizes.values()) < self._taken

    def make_writable(self, storage: UntypedStorage) -> None:
        with cuda_graphs.between_captures():
            if torch.cuda.is_current_stream_capturing():
                raise InvalidRequestError(
                    "a CUDA graph that is being captured writes to a weight that is shared "
                    "read-only; run the same code once before the capture"
                )
            if any_graph_exists() or not private.can_swap_memory():
                self._replace_in_place()
            else:
                self.move_out([storage])
                self.let_go_if_unused()

    def let_go_if_unused(self) -> None:
        """A few tensors must not keep the whole entry. If there is no room for them, they do."""
        if self.is_mostly_unused:
            with contextlib.suppress(torch.OutOfMemoryError):
                self.move_out(list(self.sizes))

    def move_out(self, leaving: list[UntypedStorage]) -> None:
        for storage in leaving:
            copy = storage.clone()
            self.memory.synchronize()  # the next to use it may be on another stream
            private.swap_memory(storage, copy)
            self.sizes.pop(storage, None)
            storages.untag(storage)
            delattr(storage, _REGION)
        if leaving and not self.sizes:
            outlast_operations(self.memory, leaving[0].device)

    def _replace_in_place(self) -> None:
        """Each storage keeps this region, since its addresses last only as long as the region."""
        from shmtensor._models.interning import gpu_remapping  # which needs cuda-bindings

        gpu_remapping.make_private(self.memory)
        for storage in list(self.sizes):
            storages.untag(storage)
        self.sizes.clear()


_regions: weakref.WeakSet[GpuRegion] = weakref.WeakSet()
_retired: list[tuple[object, torch.device]] = []  # old memory that an operation may still be using


def guard(used: Iterable[Used]) -> None:
    """From now on, a write to one of these tensors first gives its storage private memory."""
    _install()
    writes.guard([tensor for each in used for tensor in (*each.tensors.values(), *each.wrappers)])


def watch(used: Iterable[Used]) -> None:
    """Treat those that lie in a read-only segment as if they had been interned there."""
    regions: dict[GpuMemory, GpuRegion] = {}
    watched = []
    for each in used:
        place = storages.locate(each.storage)
        memory = place.gpu_memory if place else None
        if memory and memory.mode == "read_only" and not hasattr(each.storage, _REGION):
            if memory not in regions:
                regions[memory] = GpuRegion(memory)
            regions[memory].add(each.storage)
            watched.append(each)
    if watched:
        guard(watched)


def let_go_of_unused() -> None:
    if not _regions:
        return
    with write_barrier.writing, cuda_graphs.between_captures():
        if private.can_swap_memory() and not any_graph_exists():
            for region in list(_regions):
                region.let_go_if_unused()


def outlast_operations(old_memory: object, device: torch.device) -> None:
    """Keep it until its kernels have run, and those that other threads are about to launch."""
    _retired.append((old_memory, device))
    with contextlib.suppress(pause.BusyError):  # the memory then stays until the next call
        if pause.computing_threads():
            pause.wait_for_sleepers()
        for each in {device for _, device in _retired}:
            torch.cuda.synchronize(each)
        _retired.clear()


def any_graph_exists() -> bool:
    """A graph may read any address, as not all of its work need have come from a module."""
    return cuda_graphs.any_exists(pause.computing_threads)


def _rescue(tensors: list[Tensor]) -> None:
    with write_barrier.writing, private.plain_calls():
        for used in finding.find(tensors).on_gpus.values():
            _make_writable(used.storage)


def _make_writable(storage: UntypedStorage) -> None:
    region = getattr(storage, _REGION, None)
    if region and storage in region.sizes:
        region.make_writable(storage)


def _rescuing_first(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that writes past the barrier, or that lends the memory to code which may."""

    @functools.wraps(method)
    def rescuing(self: Tensor | UntypedStorage, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, Tensor):
            storages.try_to_make_writable([self])
        elif self.is_cuda:
            with write_barrier.writing:
                _make_writable(self)
        return method(self, *args, **kwargs)

    return rescuing


def _sending_torchs_own(reduce: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """torch.multiprocessing lets both sides write, and can share only torch's own memory."""

    def reduce_tensor(tensor: Tensor) -> Any:
        if tensor.is_cuda and tensor.layout == torch.strided and private.can_swap_memory():
            storage = tensor.untyped_storage()
            with write_barrier.writing, cuda_graphs.between_captures():
                region = getattr(storage, _REGION, None)
                if region and any_graph_exists():
                    raise InvalidRequestError(
                        "cannot send an interned weight to another process while a CUDA graph "
                        "may be reading it; send a clone(), or send it before the capture"
                    )
                if region:
                    region.move_out([storage])
        return reduce(tensor)

    return reduce_tensor


@functools.cache
def _install() -> None:
    storages.rescues.append(_rescue)
    Tensor.__dlpack__ = _rescuing_first(Tensor.__dlpack__)  # type: ignore[method-assign]
    for name in ("copy_", "fill_", "__setitem__"):
        setattr(UntypedStorage, name, _rescuing_first(getattr(UntypedStorage, name)))
    for kind in (Tensor, torch.nn.Parameter):
        reduce = cast(Any, ForkingPickler)._extra_reducers[kind]
        ForkingPickler.register(kind, _sending_torchs_own(reduce))
