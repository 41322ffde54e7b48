"""Tensors that lie in a weight's memory, and their counterparts over another weight."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shmtensor._frameworks.torch import private

_STAND_IN = "_shmtensor_stand_in"


class Extent(NamedTuple):
    """The bytes of a storage from a tensor's first element to its last."""

    storage: int
    start: int  # in bytes
    stop: int


def extent_of(tensor: Tensor) -> Extent | None:
    """None for a tensor with no elements, or one that is not plain and strided."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return None
    if tensor.is_nested or tensor.is_quantized or not tensor.numel():
        return None
    storage = tensor.untyped_storage()
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * step for size, step in _steps(tensor))
    identity = private.identity(getattr(storage, _STAND_IN, storage))
    return Extent(identity, first * tensor.element_size(), (last + 1) * tensor.element_size())


def is_itself(target: Tensor, source: Tensor) -> bool:
    """Whether torch leaves such a copy out, for which the two need the very same storage."""
    if target is source:
        return True
    extent = extent_of(target)
    if extent is None or extent != extent_of(source):
        return False
    first, second = (
        (each.dtype, each.shape, each.stride(), each.is_conj(), each.is_neg())
        for each in (target, source)
    )
    return first == second


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """The length and the stride of each dimension whose stride matters."""
    return [pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] > 1]


def stand_in(tensor: Tensor) -> Tensor:
    """A tensor on the meta device. The views of `tensor` count as views of it from now on."""
    if extent_of(tensor) is None:
        return tensor.detach().to("meta")
    storage = tensor.untyped_storage()
    if not hasattr(storage, _STAND_IN):
        setattr(storage, _STAND_IN, torch.UntypedStorage(storage.nbytes(), device="meta"))
    empty = torch.empty(0, dtype=tensor.dtype, device="meta")
    offset = tensor.storage_offset()
    return empty.set_(getattr(storage, _STAND_IN), offset, tensor.shape, tensor.stride())


class WeightIndex:
    """Finds the weights whose memory a tensor overlaps."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._by_storage: dict[int, list[tuple[str, Extent]]] = defaultdict(list)
        for name, weight in weights.items():
            span = extent_of(weight)
            if span:
                self._by_storage[span.storage].append((name, span))

    def overlapping(self, tensor: Tensor) -> list[str]:
        span = extent_of(tensor)
        if span is None:
            return []
        candidates = self._by_storage.get(span.storage, ())
        return [name for name, at in candidates if at.start < span.stop and span.start < at.stop]


def moved(view: Tensor, old: Tensor, new: Tensor) -> Tensor | None:
    """The tensor that is to `new` what `view` is to `old`, if strides can express it."""
    inner = extent_of(view)
    outer = extent_of(old)
    assert inner and outer  # noqa: PT018
    is_alike = (view.shape, view.stride(), view.dtype) == (old.shape, old.stride(), old.dtype)
    if inner == outer and is_alike:  # it is the whole weight
        if view.is_conj() == old.is_conj():
            return new.detach()
        return new.detach().conj()
    has_gaps = outer.stop - outer.start != old.numel() * old.element_size()
    if has_gaps or inner.start < outer.start or inner.stop > outer.stop:
        return None
    if extent_of(new) is None or _steps(old) != _steps(new) or old.is_conj() or new.is_conj():
        return None
    if view.dtype != old.dtype and new.dtype != old.dtype:  # its bytes now mean something else
        return None
    result = new.new_empty(0, dtype=new.dtype if view.dtype == old.dtype else view.dtype)
    offset, rest = divmod(int(new.storage_offset()) * new.element_size(), result.element_size())
    offset += (inner.start - outer.start) // view.element_size()
    if rest or view.is_neg() or (inner.start - outer.start) % view.element_size():
        return None
    result.set_(new.untyped_storage(), offset, view.shape, view.stride())
    return result.conj() if view.is_conj() else result


def is_computed(tensor: Tensor) -> bool:
    """Whether autograd knows the tensor as the result of an operation."""
    try:
        return tensor.grad_fn is not None
    except RuntimeError:  # it is a view that was made under no_grad, and its base has changed
        return False


def tracking(view: Tensor, result: Tensor, weight: Tensor) -> Tensor:
    """The `result` of moving a view, through which gradients reach `weight` if they did before."""
    had_gradients = is_computed(view) or (isinstance(view, nn.Parameter) and view.requires_grad)
    if had_gradients and result.dtype == weight.dtype and not result.is_conj():
        return weight.as_strided(result.shape, result.stride(), result.storage_offset())
    return result
