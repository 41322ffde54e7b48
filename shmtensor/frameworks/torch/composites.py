"""Sparse and quantized tensors, taken apart into plain tensors and joined again with no copy."""

from typing import Any

import torch
from torch import Tensor

from shmtensor.errors import InvalidRequestError
from shmtensor.frameworks.torch import private
from shmtensor.leaves import Composite

_BY_ROW, _BY_COLUMN = ("sparse_csr", "sparse_bsr"), ("sparse_csc", "sparse_bsc")
_INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


def name_of(value: torch.dtype | torch.layout) -> str:
    return str(value).removeprefix("torch.")


def decompose(tensor: Tensor) -> Composite:
    if tensor.is_quantized:
        return _decompose_quantized(tensor)
    tensor, kind = tensor.detach(), name_of(tensor.layout)
    params: dict[str, Any] = {"shape": tuple(tensor.shape)}
    if kind == "sparse_coo":
        params["coalesced"] = tensor.is_coalesced()
        return Composite(kind, params, private.coo_parts(tensor))
    if kind in _BY_ROW:
        return Composite(
            kind, params, [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        )
    if kind in _BY_COLUMN:
        return Composite(
            kind, params, [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
        )
    raise InvalidRequestError(f"its layout, {kind}, has no plain bytes; call to_dense() on it")


def _decompose_quantized(tensor: Tensor) -> Composite:
    params: dict[str, Any] = {"dtype": name_of(tensor.dtype)}
    raw = torch.empty(0, dtype=_INTEGERS.get(tensor.dtype, torch.uint8), device="cpu")
    geometry = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    if tensor.dtype in _INTEGERS:
        raw.set_(tensor.untyped_storage(), *geometry)
    else:  # several elements to a byte, so its strides do not say which bytes it uses
        raw.set_(tensor.untyped_storage())
        params["packed"] = geometry
    if tensor.qscheme() == torch.per_tensor_affine:
        params |= {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
        return Composite("quantized", params, [raw])
    params["axis"] = tensor.q_per_channel_axis()
    parts = [raw, tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
    return Composite("quantized", params, parts)


def compose(kind: str, params: dict[str, Any], parts: list[Tensor]) -> Tensor:
    if kind == "quantized":
        return _compose_quantized(params, *parts)
    options: dict[str, Any] = {"size": params["shape"], "device": "cpu", "check_invariants": False}
    if kind == "sparse_coo":
        indices, values = parts
        return torch.sparse_coo_tensor(indices, values, is_coalesced=params["coalesced"], **options)
    if kind in _BY_ROW + _BY_COLUMN:
        starts, indices, values = parts
        layout = getattr(torch, kind)
        return torch.sparse_compressed_tensor(starts, indices, values, layout=layout, **options)
    raise InvalidRequestError(f"it is a {kind!r} tensor, which this shmtensor does not know")


def _compose_quantized(params: dict[str, Any], raw: Tensor, *channels: Tensor) -> Tensor:
    options = {"dtype": getattr(torch, params["dtype"]), "device": "cpu"}
    offset, shape, strides = params.get("packed", (0, raw.shape, raw.stride()))
    if channels:
        scales, zero_points = channels
        tensor = private.empty_per_channel_quantized(
            [0] * len(shape), scales=scales, zero_points=zero_points, axis=params["axis"], **options
        )
    else:
        tensor = private.empty_per_tensor_quantized(
            [0], scale=params["scale"], zero_point=params["zero_point"], **options
        )
    return tensor.set_(raw.untyped_storage(), raw.storage_offset() + offset, shape, strides)
