"""Paddle's tensors, and its layers."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from shmtensor._frameworks import numpy
from shmtensor._frameworks.numpy import compose
from shmtensor._segments.attachment import Attachment
from shmtensor._tree import dtypes
from shmtensor._tree.leaves import Source
from shmtensor._tree.manifest import NO_STORAGE, Layout, Manifest
from shmtensor.errors import DeviceError, InvalidRequestError

__all__ = ["bind", "check", "compose", "describe", "named_tensors", "rebuild"]

# Paddle takes uint16 to mean bfloat16, and cannot compute with the wider unsigned types.
_BUILTIN = dtypes.NUMPY_BUILTIN - {"uint16", "uint32", "uint64"}
_DTYPES = {
    name: getattr(paddle, name) for name in (*_BUILTIN, "bfloat16", "float8_e4m3fn", "float8_e5m2")
}
_MAX_DEPTH = 8
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def _lacks_data(tensor: Tensor) -> bool:
    return 0 not in tensor.shape and not tensor._is_initialized()


def describe(tensor: Tensor) -> Source:
    if not tensor.is_dense():
        raise InvalidRequestError("it is sparse or distributed; publish a plain dense tensor")
    if _lacks_data(tensor):
        raise InvalidRequestError("it has no data, as under LazyGuard; load its values first")
    if 0 not in tensor.shape and not tensor.place.is_cpu_place():
        raise DeviceError(f"it is on {tensor.place}; move it with .cpu() first")
    if tensor.dtype not in _NAMES:
        raise InvalidRequestError(f"its dtype, {tensor.dtype!r}, cannot be shared; use astype()")
    if min(tensor.strides, default=0) < 0:
        tensor = tensor.contiguous()  # a manifest has no reversed views
    layout = Layout(_NAMES[tensor.dtype], tuple(tensor.shape), tuple(tensor.strides))
    return Source(layout, tensor.data_ptr(), tensor)


def check(layout: Layout) -> None:
    if layout.dtype not in _DTYPES:
        raise InvalidRequestError(f"Paddle has no {layout.dtype}; {numpy.elsewhere(layout.dtype)}")
    numpy.refuse_lazy(layout)


def rebuild(manifest: Manifest, views: Sequence[int], attachment: Attachment) -> list[Tensor]:
    tensors = []
    for view in views:
        layout = manifest.layouts[manifest.view_layouts[view]]
        dtype, storage = _DTYPES[layout.dtype], manifest.view_storages[view]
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


def named_tensors(layer: Layer) -> dict[str, Tensor]:
    """All parameters and buffers. A tied one appears under each of its names."""
    if isinstance(layer, paddle.DataParallel):
        layer = layer._layers
    return dict(layer.named_parameters(remove_duplicate=False)) | {
        name: buffer
        for name, buffer in layer.named_buffers(remove_duplicate=False)
        if buffer.shape or not _lacks_data(buffer)  # an RNN has a blank one, for cuDNN's use
    }


def match(layer: Layer, tensors: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Pair each of the layer's tensors with its new one. Raises unless all of them fit."""
    targets = named_tensors(layer)
    chosen: dict[int, str] = {}  # by the target's id, so that one name of a tie is enough
    for name, tensor in tensors.items():
        if name not in targets:
            raise InvalidRequestError(f"{name!r}: the layer has no such tensor")
        if tensor.shape != targets[name].shape:
            raise InvalidRequestError(
                f"{name!r}: its shape is {list(tensor.shape)} in the entry, "
                f"and {list(targets[name].shape)} in the layer"
            )
        kinds = {_NAMES.get(each.dtype, "") for each in (tensor, targets[name])}
        if len(kinds) > 1 and not all("float" in each for each in kinds):
            raise InvalidRequestError(f"{name!r}: the entry and the layer have {sorted(kinds)}")
        first = chosen.setdefault(id(targets[name]), name)
        if tensors[first] is not tensor:
            raise InvalidRequestError(
                f"{name!r}: the layer ties it to {first!r}, and the entry does not"
            )
    for name, target in targets.items():
        if id(target) not in chosen:
            raise InvalidRequestError(f"{name!r}: the entry has no such tensor")
    _refuse_views(layer, targets)
    return [(targets[name], tensors[name]) for name in chosen.values()]


def _refuse_views(layer: Layer, weights: dict[str, Tensor]) -> None:
    """Paddle cannot lay a view over other memory, so it would keep the old values."""
    own, real = set(map(id, weights.values())), [w for w in weights.values() if not _lacks_data(w)]

    def has_view(value: Any, depth: int) -> bool:
        if isinstance(value, Tensor):
            return id(value) not in own and any(map(value._is_shared_buffer_with, real))
        items = value.values() if type(value) is dict else value
        is_container = depth and type(value) in (dict, list, tuple)
        return bool(is_container) and any(has_view(item, depth - 1) for item in items)

    for prefix, part in layer.named_sublayers(include_self=True):
        for key, value in vars(part).items():
            if key != "_flat_weight" and has_view(value, _MAX_DEPTH):  # an RNN's is for cuDNN
                raise InvalidRequestError(
                    f"{f'{prefix}.{key}'.lstrip('.')!r}: it holds a view of a weight, which would "
                    "keep its old values; compute it in forward()"
                )


def bind(layer: Layer, tensors: dict[str, Any]) -> None:
    for target, tensor in match(layer, tensors):
        target.data = tensor  # set_state_dict would copy
