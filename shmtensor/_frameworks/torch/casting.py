"""Cast floating tensors on their way into a segment, with no copy in between."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shmtensor._frameworks.torch.scales import scaled_paths
from shmtensor._frameworks.torch.tensors import DTYPES, dtype_name
from shmtensor._segments.cuda_memory import GpuSource
from shmtensor._tree import nodes
from shmtensor._tree.leaves import SUBCLASS, Buffer, Deferred, Source
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor.errors import InvalidRequestError

_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "fp64": "float64",
}


def floating_dtype(dtype: object) -> torch.dtype:
    """From a torch or NumPy dtype, or a name such as 'bfloat16' or 'bf16'."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    found = DTYPES.get(_ALIASES.get(name, name))
    if found is None or not is_castable(found):
        raise InvalidRequestError(f"dtype must be a floating type such as bfloat16, not {dtype!r}")
    return found


def is_castable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and "float4" not in str(dtype)  # which packs two to a byte


def cast_floats(flat: nodes.Flat, dtype: torch.dtype, base: Manifest | None = None) -> None:
    """Have each floating tensor cast as it is written. Sparse and quantized ones are not cast.

    Nor are scaled FP8 codes and their scales. Tied tensors stay tied, and each keeps its memory
    format, such as channels-last. If `flat` has the changes of an update, `base` is what they
    change, which may hold the other half of such a pair.
    """
    for path, node in nodes.walk(flat.root):
        if type(node) is not int and node[:2] == ("composite", SUBCLASS):
            _refuse_to_cast(path, node[2], dtype)
    awaited: set[str] = set()
    views = {node for _, node in nodes.walk(flat.root) if type(node) is int}
    for view in views - _scaled_views(flat, base):
        leaf = flat.leaves[view]
        tensor = leaf.owner if isinstance(leaf, Source) else None
        if isinstance(tensor, torch.Tensor) and is_castable(tensor.dtype) and tensor.dtype != dtype:
            if isinstance(leaf, GpuSource) and leaf.device not in awaited:
                awaited.add(leaf.device)
                leaf.wait()
            flat.leaves[view] = replace(cast(tensor.detach(), dtype), device=leaf.device)


def scaled_keys(state: Mapping[Any, Any]) -> set[Any]:
    """The keys of a flat dict that `cast_floats` leaves as scaled FP8 codes, or as their scales."""
    dtypes: dict[nodes.Path, str] = {
        (key,): dtype_name(value.dtype) if torch.is_tensor(value) else ""
        for key, value in state.items()
    }
    return {path[0] for path in scaled_paths(dtypes)}


def _scaled_views(flat: nodes.Flat, base: Manifest | None) -> set[int]:
    """The leaves that are scaled FP8 codes, or their scales."""
    dtypes: dict[nodes.Path, str] = {}
    if base:
        for path, node in nodes.walk(base.tree):
            dtypes[path] = base.layouts[base.view_layouts[node]].dtype if type(node) is int else ""
    views = {path: view for view, path in enumerate(flat.paths)}
    # `flat.paths` lacks plain values, and the other names of a tied tensor. The root has those,
    # except in an update, where it is only a list of the changes.
    places = dict(nodes.walk(flat.root))
    if views.keys() <= places.keys():
        views |= {path: node for path, node in places.items() if type(node) is int}
        dtypes |= dict.fromkeys(places, "")
    dtypes |= {path: flat.leaves[view].layout.dtype for path, view in views.items()}
    return {views[path] for path in scaled_paths(dtypes) if path in views}


def _refuse_to_cast(path: nodes.Path, params: dict[str, Any], dtype: torch.dtype) -> None:
    """A subclass computes in its own dtype, so it would not work beside tensors that were cast."""
    own = DTYPES[params["dtype"]]
    if own != dtype and is_castable(own):
        raise InvalidRequestError(
            f"cannot cast {nodes.format_path(path)} from {own} to {dtype}: it is a "
            f"{params['class']}; cast the model before you quantize it, and omit dtype="
        )


def cast_bytes(source: Buffer, old: str, target: Buffer, new: str) -> None:
    """Fill `target` with the values in `source`. `old` and `new` name their dtypes."""
    torch.from_numpy(target).view(DTYPES[new]).copy_(torch.from_numpy(source).view(DTYPES[old]))


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> Deferred:
    """A leaf that writes the tensor as `dtype`. A contiguous one can be written part by part."""

    def write(target: torch.Tensor) -> None:
        target.copy_(tensor, non_blocking=target.is_cuda)

    def fill_part(buffer: Buffer, offset: int) -> None:
        target = torch.from_numpy(buffer).view(dtype)
        target.copy_(tensor.view(-1)[offset // dtype.itemsize :][: len(target)])

    leaf = deferred(tensor, dtype, write, source=tensor.device)
    is_divisible = tensor.is_cpu and tensor.is_contiguous() and tensor.numel()
    return replace(leaf, fill_part=fill_part) if is_divisible else leaf


def deferred(
    like: torch.Tensor,
    dtype: torch.dtype,
    write: Callable[[torch.Tensor], object],
    *,
    source: torch.device,
) -> Deferred:
    """A tensor with the shape and memory format of `like`, which `write` fills in the segment."""
    shape = tuple(like.shape)
    strides = torch.empty_like(like, device="meta").stride()

    def fill(raw: "Buffer | torch.Tensor") -> None:
        typed = (raw if isinstance(raw, torch.Tensor) else torch.from_numpy(raw)).view(dtype)
        write(typed.as_strided(shape, strides))

    layout = Layout(dtype_name(dtype), shape, strides)
    if source.type == "cuda":
        return Deferred(layout, fill, fill_on_gpu=fill, source_gpu=source.index)
    return Deferred(layout, fill)
