"""Tensor subclasses, such as torchao's quantized weights, taken apart and joined with no copy.

torch's own protocol does the work. `__tensor_flatten__` gives the names of a subclass's inner
tensors and a context, and `__tensor_unflatten__` builds it from those again. An inner tensor may be
a subclass too.
"""

import base64
import platform
import re
import sys
from typing import Any

import torch
from torch import Tensor

from shmtensor._frameworks.torch import private
from shmtensor._tree import allowed, labels
from shmtensor._tree.leaves import SUBCLASS, Composite
from shmtensor.errors import InvalidRequestError

# torchao and optimum-quanto have these words in the names of the classes whose bytes are arranged
# for the kernels of the CPU that packed them.
_PACKED_FOR_ONE_CPU = re.compile(rb"Opaque|CPU|TinyGemm")
# An attribute of such a tensor. `torch.save` writes it, as plain text, so that a file also says
# where it was packed. Saved files have this name, so it must not change.
_PACKED_ON = "_shmtensor_packed_on"


def is_subclass(tensor: Tensor) -> bool:
    """Whether its class is any but torch's plain Tensor and Parameter."""
    return type(tensor) not in (Tensor, torch.nn.Parameter)


def decompose(tensor: Tensor) -> Composite:
    """Its plain inner tensors, with a recipe for building it from them again."""
    parts: list[Tensor] = []
    recipe = labels.pack(_recipe(tensor, parts))
    params = {
        "class": allowed.name_of(type(tensor)),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "shape": tuple(tensor.shape),
        "recipe": labels.as_text(recipe),
    }
    if parts and parts[0].is_cpu and _PACKED_FOR_ONE_CPU.search(recipe):
        params["cpu"] = getattr(tensor, _PACKED_ON, _this_cpu())
    return Composite(SUBCLASS, params, parts)


def _recipe(tensor: Any, parts: list[Tensor]) -> Any:
    """How to build a tensor from `parts`, to which its plain tensors are added."""
    if not is_subclass(tensor):
        if tensor.is_quantized or tensor.layout != torch.strided:
            raise InvalidRequestError("it has a sparse or quantized tensor inside; make that dense")
        parts.append(tensor)
        return len(parts) - 1
    _refuse_hopeless(tensor)
    name = allowed.checked_name(tensor)
    attributes, context = tensor.__tensor_flatten__()
    inner = {each: _recipe(getattr(tensor, each), parts) for each in attributes}
    return [name, inner, context, [*tensor.shape], [*tensor.stride()]]


def _refuse_hopeless(tensor: Tensor) -> None:
    """Refuse the subclasses for which `allow_types` would be no cure."""
    kind = type(tensor)
    if hasattr(tensor, "full_tensor"):
        raise InvalidRequestError(
            f"it is a {kind.__name__}, of which this rank has only a shard; on every rank, gather "
            "it with full_tensor(), and publish the result"
        )
    if kind.__module__.startswith("bitsandbytes."):
        raise InvalidRequestError(
            f"it is a {kind.__name__}: bitsandbytes keeps its quantization state outside the "
            "tensor, and may repack the weight into private memory; quantize with torchao instead"
        )
    if torch.nn.parameter.is_lazy(tensor):
        raise InvalidRequestError(f"it is an {kind.__name__}; run the module once, to fill it")
    if not hasattr(tensor, "__tensor_flatten__"):
        raise InvalidRequestError(
            f"it is a {kind.__name__}, which has no __tensor_flatten__, so its own state would be "
            "lost; replace it with plain tensors or Parameters"
        )


def compose(params: dict[str, Any], parts: list[Tensor]) -> Tensor:
    """Build the tensor again. Its class must be one that this process allows."""
    cpu = params.get("cpu")
    if cpu and cpu != _this_cpu():
        raise InvalidRequestError(
            f"its bytes are packed for one kind of CPU, {cpu}, and this process has {_this_cpu()}; "
            "quantize the model on this kind, or with a scheme that any CPU can read, such as "
            "torchao's IntxWeightOnlyConfig"
        )
    with labels.malformed("its tensor subclass"):
        tensor = _build(labels.unpack(base64.b64decode(params["recipe"])), parts)
    if cpu:
        setattr(tensor, _PACKED_ON, cpu)
    return tensor


def _build(recipe: Any, parts: list[Tensor]) -> Tensor:
    """Follow what `_recipe` wrote. A number stands for that one of the `parts`."""
    if type(recipe) is int:
        return parts[recipe]
    name, inner, context, shape, strides = recipe
    kind: Any = allowed.require(name)
    tensors = {attribute: _build(each, parts) for attribute, each in inner.items()}
    tensor: Tensor = kind.__tensor_unflatten__(tensors, context, torch.Size(shape), tuple(strides))
    return tensor


def _this_cpu() -> str:
    """What torch goes by when it picks a way to pack weights."""
    amx = " with AMX" if private.has_amx() else ""
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}{amx}"


def join_saved_by_torchao(tensors: dict[str, Any], metadata: dict[str, str]) -> dict[str, Any]:
    """In safetensors, torchao saves each inner tensor by itself, and the rest in the metadata."""
    if "torchao" not in sys.modules:
        raise InvalidRequestError("its weights were quantized by torchao; import torchao first")
    from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

    with labels.malformed("what torchao saved"):
        joined, rest = unflatten_tensor_state_dict(tensors, metadata)
    return {**joined, **rest}
