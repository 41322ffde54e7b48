"""Describe torch tensors for publishing, and rebuild them from a manifest."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from shmtensor._frameworks import Builder, arrays
from shmtensor._frameworks.torch import composites, private, storages, subclasses
from shmtensor._segments import cuda
from shmtensor._segments.attachment import Attachment
from shmtensor._segments.cuda_memory import GpuSource
from shmtensor._tree import dtypes
from shmtensor._tree.leaves import Buffer, Composite, Source
from shmtensor._tree.manifest import NO_STORAGE, Layout, Manifest, dense_size
from shmtensor.errors import DeviceError, InvalidRequestError

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name) for name in dtypes.ITEMSIZES if hasattr(torch, name)
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# The dtypes that NumPy lacks. Their arrays have integers of that size, which torch views as these.
_CASTS = {name: dtype for name, dtype in DTYPES.items() if name not in dtypes.NUMPY_BUILTIN}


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


@functools.lru_cache(4096)
def _form(layout: Layout) -> arrays.Form | None:
    """How to build a view through NumPy, which takes half the time of any way within torch."""
    if layout.conj or layout.neg or layout.dtype not in DTYPES:
        return None
    carrier = f"i{layout.itemsize}" if layout.dtype in _CASTS else layout.dtype
    return arrays.Form.of(layout, np.dtype(carrier))


def over_buffer(buffer: Buffer, offset: int, layout: Layout) -> Tensor:
    """One tensor, with a storage of its own."""
    return viewer(layout)(buffer, offset)


@functools.lru_cache(1024)
def viewer(layout: Layout) -> Callable[[Buffer, int], Tensor]:
    """As `over_buffer`, for many tensors of one layout."""
    form = _form(layout)
    if form is None or 0 in layout.shape:
        return lambda buffer, offset: over_storage(
            storages.over_range(buffer, offset, layout.extent), 0, layout
        )
    shape, carrier, strides = form
    dtype = _CASTS.get(layout.dtype)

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


def prepare(manifest: Manifest, views: Sequence[int]) -> Builder:
    """Views that have a storage to themselves, which is usual, take the quick way through NumPy."""
    view_storages = manifest.view_storages
    forms = [_form(layout) for layout in manifest.layouts]
    crowded = {NO_STORAGE}  # the storages that do not belong to exactly one view
    used = set(view_storages)
    if len(used) < len(view_storages):
        crowded.update(storage for storage, count in Counter(view_storages).items() if count > 1)
    alone = views
    others: list[int] = []
    if not (all(forms) and crowded.isdisjoint(used)):
        alone = []
        for view in views:
            is_alone = forms[manifest.view_layouts[view]] and view_storages[view] not in crowded
            (alone if is_alone else others).append(view)
    build_arrays = arrays.prepare(manifest, alone, forms)
    casts: Sequence[torch.dtype | None] = [_CASTS.get(each.dtype) for each in manifest.layouts]
    if any(casts):
        casts = arrays.picker(arrays.picker(alone)(manifest.view_layouts))(casts)
    has_casts = any(casts)

    def build(attachment: Attachment) -> list[Tensor]:
        if attachment.mode == "shared" or attachment.devices:
            return _over_their_storages(manifest, views, attachment)
        tensors = list(map(torch.from_numpy, build_arrays(attachment)))
        if has_casts:
            pairs = zip(tensors, casts, strict=True)
            tensors = [tensor if cast is None else tensor.view(cast) for tensor, cast in pairs]
        if not others:
            return tensors
        tensors += _over_their_storages(manifest, others, attachment)
        built = dict(zip([*alone, *others], tensors, strict=True))
        return [built[view] for view in views]

    return build


def _over_their_storages(
    manifest: Manifest, views: Sequence[int], attachment: Attachment
) -> list[Tensor]:
    """The general way, in which views of one storage get one storage here too."""
    view_storages = manifest.view_storages
    view_offsets = manifest.view_offsets
    segments = manifest.storage_segments
    starts = manifest.storage_offsets
    shared = attachment.mode == "shared"
    opened: dict[int, UntypedStorage] = {}

    def over_its_storage(view: int) -> Tensor:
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

    return [over_its_storage(view) for view in views]
