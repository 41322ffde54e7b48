"""Pointing a Paddle layer's parameters and buffers at other tensors: all of them, or none."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from shmtensor._frameworks.paddle import DTYPE_NAMES, lacks_data
from shmtensor.errors import InvalidRequestError

_MAX_DEPTH = 8  # of the containers in which we look for views


def named_tensors(layer: Layer) -> dict[str, Tensor]:
    """All parameters and buffers. A tied one appears under each of its names."""
    if isinstance(layer, paddle.DataParallel):
        layer = layer._layers
    return dict(layer.named_parameters(remove_duplicate=False)) | {
        name: buffer
        for name, buffer in layer.named_buffers(remove_duplicate=False)
        if buffer.shape or not lacks_data(buffer)  # an RNN has a blank one, for cuDNN's use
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
        kinds = {DTYPE_NAMES.get(each.dtype, "") for each in (tensor, targets[name])}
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
    """Raise if an attribute holds a view of a weight.

    Paddle cannot lay a view over other memory, so it would go on showing the old values.
    """
    own = set(map(id, weights.values()))
    real = [w for w in weights.values() if not lacks_data(w)]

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
    """Point the layer at `tensors`. If any does not fit, raise and change nothing."""
    for target, tensor in match(layer, tensors):
        target.data = tensor  # set_state_dict would copy
