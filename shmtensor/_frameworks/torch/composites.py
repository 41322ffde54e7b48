"""Sparse and quantized tensors, taken apart into plain tensors and joined again with no copy."""

from typing import Any

import torch
from torch import Tensor

from shmtensor._frameworks.torch import private, subclasses
from shmtensor._tree.leaves import SUBCLASS, Composite
from shmtensor._tree.manifest import Layout, check_layout
from shmtensor.errors import InvalidRequestError

_BY_ROW = ("sparse_csr", "sparse_bsr")
_BY_COLUMN = ("sparse_csc", "sparse_bsc")
_INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_QUANTIZED = {n: getattr(torch, n) for n in ("qint8", "quint8", "qint32", "quint4x2", "quint2x4")}


def name_of(value: torch.dtype | torch.layout) -> str:
    return str(value).removeprefix("torch.")


def decompose(tensor: Tensor) -> Composite:
    """The parts of a sparse or quantized tensor, as views of its own memory."""
    if tensor.is_quantized:
        return _decompose_quantized(tensor)
    tensor = tensor.detach()
    kind = name_of(tensor.layout)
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
    """Its integers, and if it is quantized by channel, its scales and zero points."""
    params: dict[str, Any] = {"dtype": name_of(tensor.dtype)}
    raw = torch.empty(0, dtype=_INTEGERS.get(tensor.dtype, torch.uint8), device="cpu")
    geometry = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    _check_inside(tensor.untyped_storage(), tensor.dtype, *geometry)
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


def _check_inside(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: Any, *geometry: tuple[int, ...]
) -> None:
    """Check that a quantized view stays inside its storage, which torch 2.6 does not do."""
    count = Layout("uint8", geometry[0], geometry[1]).extent
    per_byte = {torch.quint4x2: 2, torch.quint2x4: 4}.get(dtype, 1)
    if count and not 0 <= offset <= storage.nbytes() // dtype.itemsize + -count // per_byte:
        raise InvalidRequestError("it is out of the bounds of its storage")


def compose(kind: str, params: dict[str, Any], parts: list[Tensor]) -> Tensor:
    """Join what `decompose` took apart, here or in `subclasses`.

    The daemon has checked each part's bounds, but not that the parts fit together.
    """
    if kind == SUBCLASS:
        return subclasses.compose(params, parts)
    if kind not in ("quantized", "sparse_coo", *_BY_ROW, *_BY_COLUMN):
        raise InvalidRequestError(f"it is a {kind!r} tensor, which this shmtensor does not know")
    try:
        if any(part.is_conj() or part.is_neg() for part in parts):  # torch would copy it
            raise ValueError("a part of it is a lazy conj or neg view")
        if kind == "quantized":
            return _compose_quantized(params, *parts)
        # Checking that the indices are in range would read them all. torch does that if the user
        # turns on `check_sparse_tensor_invariants`.
        scan = torch.sparse.check_sparse_tensor_invariants.is_enabled()
        return compose_sparse(kind, params, parts, scan=scan)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
        raise InvalidRequestError(
            f"a {kind} tensor is malformed ({cause}); publish the entry again"
        ) from None


def compose_sparse(kind: str, params: dict[str, Any], parts: list[Tensor], *, scan: bool) -> Tensor:
    """With `scan`, torch also reads every index, to check that it is in range."""
    options: dict[str, Any] = {"size": params["shape"], "device": "cpu", "check_invariants": scan}
    if min(params["shape"], default=0) < 0:
        raise ValueError(f"its shape is {params['shape']}")
    if kind == "sparse_coo":
        indices, values = parts
        if indices.dtype != torch.int64:  # torch would convert them, which is a copy
            raise ValueError(f"its indices are {indices.dtype}")
        return torch.sparse_coo_tensor(indices, values, is_coalesced=params["coalesced"], **options)
    starts, indices, values = parts
    _check_compressed(kind, params["shape"], starts, indices, values)
    layout = getattr(torch, kind)
    return torch.sparse_compressed_tensor(starts, indices, values, layout=layout, **options)


def _check_compressed(
    kind: str, shape: tuple[int, ...], starts: Tensor, indices: Tensor, values: Tensor
) -> None:
    """Check the parts' shapes. torch does so only in a slow check that also reads every index."""
    if starts.dtype != indices.dtype or starts.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"its indices are {starts.dtype} and {indices.dtype}")
    at = starts.dim() - 1  # where the rows are in the shape, after any batch dimensions
    count = indices.shape[-1]
    axis = int(kind in _BY_COLUMN)
    block = values.shape[at + 1 : at + 3] if kind in ("sparse_bsr", "sparse_bsc") else ()
    if block and (0 in block or shape[at] % block[0] or shape[at + 1] % block[1]):
        raise ValueError(f"blocks of {tuple(block)} do not tile its shape, {shape}")
    batch = shape[:at]
    lines = shape[at + axis] // (block[axis] if block else 1)
    expected = (*batch, lines + 1), (*batch, count), (*batch, count, *block, *shape[at + 2 :])
    found = (starts.shape, indices.shape, values.shape)
    if found != expected or len(shape) < at + 2:
        raise ValueError(f"its shape is {shape}, and its parts' are {[*map(tuple, found)]}")


def _compose_quantized(params: dict[str, Any], raw: Tensor, *channels: Tensor) -> Tensor:
    """torch cannot wrap integers, so make an empty quantized tensor and give it their storage."""
    dtype = _QUANTIZED[params["dtype"]]
    options = {"dtype": dtype, "device": "cpu"}
    if raw.dtype != _INTEGERS.get(dtype, torch.uint8):
        raise ValueError(f"it is {dtype}, and its integers are {raw.dtype}")
    if dtype in _INTEGERS:
        offset = 0
        shape: Any = raw.shape
        strides = raw.stride()
    else:
        offset, shape, strides = params["packed"]  # counted in elements, not bytes
        check_layout(Layout("uint8", shape, strides))
        _check_inside(raw.untyped_storage(), dtype, raw.storage_offset() + offset, shape, strides)
    if channels:
        scales, zero_points = channels
        count = shape[params["axis"]]
        if not all(each.shape == (count,) and each.is_contiguous() for each in channels):
            raise ValueError(f"it needs a scale and a zero point for each of {count} channels")
        tensor = private.empty_per_channel_quantized(
            [0] * len(shape), scales=scales, zero_points=zero_points, axis=params["axis"], **options
        )
    else:
        tensor = private.empty_per_tensor_quantized(
            [0], scale=params["scale"], zero_point=params["zero_point"], **options
        )
    return tensor.set_(raw.untyped_storage(), raw.storage_offset() + offset, shape, strides)
