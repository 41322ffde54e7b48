"""Describe torch tensors for publishing, and rebuild them from a manifest."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from shmtensor._frameworks.torch import composites, private, storages, subclasses
from shmtensor._segments import cuda
from shmtensor._segments.attachment import Attachment
from shmtensor._segments.cuda_ipc import GpuSource
from shmtensor._tree import dtypes
from shmtensor._tree.leaves import Buffer, Composite, Source
from shmtensor._tree.manifest import NO_STORAGE, Layout, Manifest, dense_size
from shmtensor.errors import DeviceError, InvalidRequestError

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in dtypes.ITEMSIZES if hasattr(torch, name)
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _NAMES:
        raise InvalidRequestError(f"its dtype, {dtype}, is not one that shmtensor knows")
    return _NAMES[dtype]


def layout_of(tensor: Tensor) -> Layout:
    name = dtype_name(tensor.dtype)
    return Layout(name, tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg())


def describe(tensor: Tensor) -> Source | Composite:
    """Where its bytes are, or its parts. Raises with the cause and the cure if it has none."""
    if tensor.is_nested:
        raise InvalidRequestError("it is a nested tensor; publish the list that unbind() gives")
    if subclasses.is_subclass(tensor):
        return subclasses.decompose(tensor)
    if tensor.is_meta:
        raise InvalidRequestError("it is a meta tensor, which has no data; load its values first")
    gpu = tensor.device.index if tensor.is_cuda else None
    if gpu is None and not tensor.is_cpu:
        raise DeviceError(f"it is on {tensor.device}; move it with .cpu() first")
    if tensor.is_quantized or tensor.layout != torch.strided:
        if gpu is not None:
            raise DeviceError(
                "a sparse or quantized tensor is shared on the host; call .cpu() on it"
            )
        return composites.decompose(tensor)
    layout = layout_of(tensor)
    storage = tensor.untyped_storage()
    extent = dense_size(layout) or layout.extent
    if extent and (
        not storage.data_ptr()
        or tensor.storage_offset() * tensor.element_size() + extent > storage.nbytes()
    ):
        raise InvalidRequestError("its storage has been freed or shrunk; gather its values first")
    if gpu is None:
        return Source(layout, tensor.data_ptr(), tensor, private.identity(storage))
    return GpuSource(
        layout, tensor.data_ptr(), tensor, private.identity(storage), cuda.name_of(gpu)
    )


def check(layout: Layout) -> None:
    if layout.dtype not in DTYPES:
        cure = "upgrade torch" if layout.dtype in dtypes.ITEMSIZES else "use framework='numpy'"
        raise InvalidRequestError(f"torch {torch.__version__} has no {layout.dtype}; {cure}")


def over_storage(storage: UntypedStorage, offset: int, layout: Layout) -> Tensor:
    """A tensor that starts `offset` bytes into the storage."""
    tensor = torch.empty(0, dtype=DTYPES[layout.dtype], device=storage.device)
    tensor.set_(storage, offset // layout.itemsize, layout.shape, layout.strides)
    return _with_flags(tensor, layout)


def _with_flags(tensor: Tensor, layout: Layout) -> Tensor:
    tensor = tensor.conj() if layout.conj else tensor
    return private.neg_view(tensor) if layout.neg else tensor


# The array's shape, dtype and strides in bytes; and if NumPy lacks the tensor's dtype, so that the
# array has integers of that size, the dtype to view them as.
_Recipe = tuple[tuple[int, ...], np.dtype[Any], tuple[int, ...] | None, torch.dtype | None]


@functools.lru_cache(4096)
def _recipe(layout: Layout) -> _Recipe | None:
    """How to build a view through NumPy, which takes half the time of any way within torch."""
    if layout.conj or layout.neg or layout.dtype not in DTYPES:
        return None
    strides = (
        None if layout == Layout.contiguous(layout.dtype, layout.shape) else layout.byte_strides
    )
    if layout.dtype in dtypes.NUMPY_BUILTIN:
        return layout.shape, np.dtype(layout.dtype), strides, None
    return layout.shape, np.dtype(f"i{layout.itemsize}"), strides, DTYPES[layout.dtype]


def over_buffer(buffer: Buffer, offset: int, layout: Layout) -> Tensor:
    """One tensor, with a storage of its own."""
    return viewer(layout)(buffer, offset)


@functools.lru_cache(1024)
def viewer(layout: Layout) -> Callable[[Buffer, int], Tensor]:
    """As `over_buffer`, for many tensors of one layout."""
    recipe = _recipe(layout)
    if recipe is None or 0 in layout.shape:
        return lambda buffer, offset: over_storage(
            storages.over_range(buffer, offset, layout.extent), 0, layout
        )
    shape, carrier, strides, dtype = recipe

    def view(buffer: Buffer, offset: int) -> Tensor:
        tensor = torch.from_numpy(np.ndarray(shape, carrier, buffer, offset, strides))
        return tensor if dtype is None else tensor.view(dtype)

    return view


def simple_bytes(tensor: Any) -> tuple[int, str] | None:
    """The address and the dtype of a plain, contiguous tensor in host memory. Else None."""
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    dtype = _SIMPLE_DTYPES.get(tensor.dtype)
    if not dtype or tensor.is_nested or tensor.is_neg() or not tensor.is_contiguous():
        return None
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    if not start:  # its storage has been freed
        return None
    address = tensor.data_ptr()
    if 0 < address <= start + storage.nbytes() - tensor.nbytes:
        return address, dtype
    return None


_SIMPLE_DTYPES = {dtype: name for name, dtype in DTYPES.items() if not dtype.is_complex}


def dense_bytes(tensor: Tensor) -> tuple[str, Buffer]:
    """A tensor's dtype, and its values in row-major order."""
    leaf = describe(tensor)
    if not isinstance(leaf, Source):
        raise InvalidRequestError(f"it is a {leaf.kind} tensor; convert it to a plain one")
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return leaf.layout.dtype, dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()


def rebuild(manifest: Manifest, views: Sequence[int], attachment: Attachment) -> list[Tensor]:
    """A tensor for each view. Most take the quick way of `_each_alone`."""
    view_storages = manifest.view_storages
    view_offsets = manifest.view_offsets
    segments = manifest.storage_segments
    starts = manifest.storage_offsets
    shared = attachment.mode == "shared"
    opened: dict[int, UntypedStorage] = {}

    def over_its_storage(view: int) -> Tensor:
        """The general way, in which views of one storage get one storage here too."""
        layout = manifest.layouts[manifest.view_layouts[view]]
        storage = view_storages[view]
        if storage == NO_STORAGE:
            return over_storage(UntypedStorage(device="cpu"), 0, layout)
        segment = segments[storage]
        start = starts[storage]
        if 0 in layout.shape and segment in attachment.devices:  # its one byte only names the GPU
            device = f"cuda:{cuda.index_of(attachment.devices[segment])}"
            return over_storage(UntypedStorage(device=device), 0, layout)
        if shared:
            if segment not in opened:
                opened[segment] = storages.over_segment(attachment, segment)
            return over_storage(opened[segment], start + view_offsets[view], layout)
        if storage not in opened:
            size = manifest.storage_sizes[storage]
            if segment not in attachment.devices:
                opened[storage] = storages.over_range(attachment.buffers[segment], start, size)
            else:
                opened[storage] = storages.over_gpu(attachment, segment, start, size)
        return over_storage(opened[storage], view_offsets[view], layout)

    if shared or attachment.devices:
        return [over_its_storage(view) for view in views]

    recipes = [_recipe(layout) for layout in manifest.layouts]
    crowded = {NO_STORAGE}  # the storages that do not belong to exactly one view
    used = set(view_storages)
    if len(used) < len(view_storages):
        crowded.update(storage for storage, count in Counter(view_storages).items() if count > 1)
    if all(recipes) and crowded.isdisjoint(used):
        return _each_alone(manifest, views, recipes, attachment)
    alone = [
        view
        for view in views
        if recipes[manifest.view_layouts[view]] and view_storages[view] not in crowded
    ]
    built = dict(zip(alone, _each_alone(manifest, alone, recipes, attachment), strict=True))
    return [built[view] if view in built else over_its_storage(view) for view in views]


def _each_alone(
    manifest: Manifest, views: Sequence[int], recipes: list[Any], attachment: Attachment
) -> list[Tensor]:
    """Build the views that have a storage to themselves, which is the usual case.

    This is most of the time of a large `get`, so each loop is a `map` or an `itemgetter`, which
    runs in C.
    """
    if not views:
        return []
    of_views = _picker(views)
    of_storages = _picker(of_views(manifest.view_storages))
    of_layouts = _picker(of_views(manifest.view_layouts))
    columns = zip(*(recipe or (None,) * 4 for recipe in recipes), strict=True)
    shapes, carriers, strides, casts = map(of_layouts, columns)
    buffers = _picker(of_storages(manifest.storage_segments))(attachment.buffers)
    starts = of_storages(manifest.storage_offsets)
    offsets = of_views(manifest.view_offsets)
    places = map(operator.add, starts, offsets) if any(offsets) else starts
    array: Any = np.ndarray
    tensors = map(torch.from_numpy, map(array, shapes, carriers, buffers, places, strides))
    if not any(casts):
        return list(tensors)
    return [t if cast is None else t.view(cast) for t, cast in zip(tensors, casts, strict=True)]


def _picker(indexes: Sequence[int]) -> Callable[[Any], Sequence[Any]]:
    """A function that takes these items from a sequence. `itemgetter` gives a single one bare."""
    return operator.itemgetter(*indexes) if len(indexes) > 1 else lambda items: [items[indexes[0]]]
