"""Paddle's tensors, in host memory."""

from collections.abc import Sequence
from functools import partial

import paddle
from paddle import Tensor

from shmtensor._frameworks import Builder, numpy
from shmtensor._frameworks.numpy import compose
from shmtensor._segments.attachment import Attachment
from shmtensor._tree import dtypes
from shmtensor._tree.leaves import Source
from shmtensor._tree.manifest import NO_STORAGE, Layout, Manifest
from shmtensor.errors import DeviceError, InvalidRequestError

__all__ = ["check", "compose", "describe", "prepare"]

# Paddle takes uint16 to mean bfloat16, and cannot compute with the wider unsigned types.
_BUILTIN = dtypes.NUMPY_BUILTIN - {"uint16", "uint32", "uint64"}
_DTYPES = {
    name: getattr(paddle, name) for name in (*_BUILTIN, "bfloat16", "float8_e4m3fn", "float8_e5m2")
}
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def lacks_data(tensor: Tensor) -> bool:
    """Whether it has elements but no memory for them, as under `paddle.LazyGuard`."""
    return 0 not in tensor.shape and not tensor._is_initialized()


def describe(tensor: Tensor) -> Source:
    if not tensor.is_dense():
        raise InvalidRequestError("it is sparse or distributed; publish a plain dense tensor")
    if lacks_data(tensor):
        raise InvalidRequestError("it has no data, as under LazyGuard; load its values first")
    if 0 not in tensor.shape and not tensor.place.is_cpu_place():
        raise DeviceError(f"it is on {tensor.place}; move it with .cpu() first")
    if tensor.dtype not in DTYPE_NAMES:
        raise InvalidRequestError(f"its dtype, {tensor.dtype!r}, cannot be shared; use astype()")
    if min(tensor.strides, default=0) < 0:
        tensor = tensor.contiguous()  # a manifest has no reversed views
    layout = Layout(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), tuple(tensor.strides))
    return Source(layout, tensor.data_ptr(), tensor)


def check(layout: Layout) -> None:
    if layout.dtype not in _DTYPES:
        raise InvalidRequestError(f"Paddle has no {layout.dtype}; {numpy.elsewhere(layout.dtype)}")
    numpy.refuse_lazy(layout)


def prepare(manifest: Manifest, views: Sequence[int]) -> Builder:
    return partial(_build, manifest, views)


def _build(manifest: Manifest, views: Sequence[int], attachment: Attachment) -> list[Tensor]:
    tensors = []
    for view in views:
        layout = manifest.layouts[manifest.view_layouts[view]]
        dtype = _DTYPES[layout.dtype]
        storage = manifest.view_storages[view]
        if storage == NO_STORAGE:
            tensors.append(paddle.empty(layout.shape, dtype).cpu())
            continue
        buffer = attachment.buffers[manifest.storage_segments[storage]]
        offset = manifest.storage_offsets[storage] + manifest.view_offsets[view]
        # We cannot use from_dlpack. If two tensors have the same address, it frees only one of
        # them, and the lease would never end.
        raw = Tensor(buffer[offset : offset + layout.extent], paddle.CPUPlace(), zero_copy=True)
        tensors.append(raw.view(dtype).as_strided(layout.shape, layout.strides))
    return tensors
