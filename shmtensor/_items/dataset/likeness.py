"""Whether two samples are the same, bit for bit. Unlike `==`, it takes arrays, and NaN."""

import copyreg
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmtensor._items import sample_types
from shmtensor._tree.manifest import MAX_DEPTH
from shmtensor._tree.node_types import imported

_BY_VALUE = (type(None), bool, int, str, bytes, set, frozenset, type, types.FunctionType)


def are_same(one: Any, other: Any) -> bool:
    return _compare(one, other, {}, 4 * MAX_DEPTH)


def _compare(one: Any, other: Any, met: dict[tuple[int, int], Any], depth: int) -> bool:
    if one is other or (id(one), id(other)) in met or depth == 0:
        return True
    kind = type(one)
    if kind is not type(other):
        return False
    if kind in _BY_VALUE:
        return bool(one == other)
    if kind in (float, complex):
        return repr(one) == repr(other)
    met[id(one), id(other)] = (one, other)  # which keeps others from getting their ids
    ones = _parts(one)
    others = _parts(other)
    if len(ones) != len(others):
        return False
    return all(_compare(a, b, met, depth - 1) for a, b in zip(ones, others, strict=True))


def _parts(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        # Not in the dict's own order, which differs between processes if it came from a set.
        return sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, Iterator):
        return list(value)
    if type(value) is np.ndarray or isinstance(value, np.generic):
        array: Any = np.asarray(value)
        if array.dtype.names:  # the padding between its fields may be anything
            return [array.dtype.names, *(array[name] for name in array.dtype.names)]
        data = value.tolist() if value.dtype.hasobject else value.tobytes()
        return [str(value.dtype), value.shape, data]
    if isinstance(value, imported("torch", "Tensor")):
        return _tensor_parts(value)
    if isinstance(value, imported("PIL.Image", "Image")):
        return _image_parts(value)
    row = sample_types.type_of(value)
    if row is not None and row.name not in ("dataclass", "enum", "TensorDict"):
        return list(row.split(value))
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except TypeError:  # only its codec knows what is in it
        return []
    return [reduced] if isinstance(reduced, str) else list(reduced[1:])


def _image_parts(image: Any) -> list[Any]:
    frames = getattr(image, "n_frames", 1)
    return [image.mode, image.size, image.tobytes(), image.getpalette(), frames]


def _tensor_parts(tensor: Any) -> list[Any]:
    import torch

    if tensor.is_nested:
        return list(tensor.unbind())
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).view(-1)
    return [str(tensor.dtype), tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes()]
