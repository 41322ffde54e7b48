"""A module's parameters and buffers by name."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shmtensor._frameworks.torch import tensors
from shmtensor._frameworks.torch.subclasses import is_subclass
from shmtensor._models.torch import private_nn
from shmtensor._tree.needs import listing as listing
from shmtensor.errors import InvalidRequestError

Model = nn.Module | Mapping[str, Any]


class TensorSlot(NamedTuple):
    """A place for a parameter or a buffer: `tensor` is the `attribute` of `owner`."""

    owner: nn.Module
    attribute: str
    tensor: Tensor
    is_parameter: bool


def submodules(model: Model) -> dict[str, nn.Module]:
    """Every module, by its tensors' prefix. Wrappers, such as DDP, add nothing to the names."""
    found = dict(pair for prefix, root in roots("", model) for pair in _descend(prefix, root))
    if not found:
        raise InvalidRequestError(
            f"expected a torch module, or a dict with some in it, not this {type(model).__name__}"
        )
    return found


def roots(prefix: str, value: object) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules in a value. Other things, such as a tokenizer, are passed over."""
    if isinstance(value, nn.Module):
        yield prefix, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from roots(f"{prefix}{key}.", item)


def _descend(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    inner = private_nn.wrapped_module(module)
    if inner is not None:
        yield from _descend(prefix, inner)
        return
    yield prefix, module
    for name, child in private_nn.children(module):
        yield from _descend(f"{prefix}{name}.", child)


def slots(model: Model) -> dict[str, TensorSlot]:
    """Every parameter and buffer by name, even the buffers that `state_dict()` leaves out."""
    return slots_of(submodules(model))


def slots_of(parts: dict[str, nn.Module]) -> dict[str, TensorSlot]:
    """As `slots`, from the result of `submodules`."""
    found = {}
    for prefix, module in parts.items():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            found[prefix + name] = TensorSlot(module, name, parameter, True)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            found[prefix + name] = TensorSlot(module, name, buffer, False)
    return found


def named_tensors(model: Model) -> dict[str, Tensor]:
    return {name: slot.tensor for name, slot in slots(model).items()}


def repacked(model: Model) -> dict[str, Any]:
    """Weights that torch keeps in a form of its own, in neither parameters nor buffers."""
    found: dict[str, Any] = {}
    for prefix, module in submodules(model).items():
        for name in private_nn.packed_attributes(module):
            found[prefix + name] = getattr(module, name)
        if private_nn.is_frozen(module):
            constants = list(private_nn.script_constants(module))
            found[f"{prefix}<the constants of a frozen module>"] = constants
    return found


def repacked_digests(model: Model) -> dict[str, str]:
    """A digest of each, by which a follower can tell that the publisher's has changed."""
    return {name: _digest(value) for name, value in repacked(model).items()}


def _digest(value: Any) -> str:
    if isinstance(value, torch.ScriptObject):
        value = value.__getstate__() if hasattr(value, "__getstate__") else None
    if isinstance(value, Tensor) and value.is_quantized:
        value = value.dequantize()
    if isinstance(value, Tensor):
        return hashlib.sha256(tensors.dense_bytes(value.to_dense())[1].data).hexdigest()
    parts = list(map(_digest, value)) if isinstance(value, list | tuple) else value
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def refuse_repacked(model: Model) -> None:
    """Raise if the model has weights that no entry can hold."""
    names = list(repacked(model))
    if names:
        raise InvalidRequestError(
            f"torch keeps {listing(names)} in a private form, which each process must pack for "
            "itself; pass keep_private=True to leave a copy of those in each process and share "
            "the rest, or quantize with torchao, whose weights stay shared"
        )


def refuse_flat_shards(model: Model) -> None:
    """FSDP1 shows each rank's flattened share of the parameters under the parameters' names."""
    for _, root in roots("", model):
        for module in root.modules():
            is_fsdp1 = type(module).__name__ == "FullyShardedDataParallel"
            if is_fsdp1 and "SUMMON" not in str(module.training_state):
                raise InvalidRequestError(
                    "under FullyShardedDataParallel (FSDP1) a rank has only pieces of the weights; "
                    "call this inside FullyShardedDataParallel.summon_full_params(), or use FSDP2"
                )


def parameter_like(old: Tensor, tensor: Tensor) -> nn.Parameter:
    """A Parameter over `tensor`, with the attributes and the `requires_grad` of `old`.

    A subclass has its inner tensors in its attributes, so those must not be carried over.
    """
    is_quantizing = is_subclass(tensor) and not is_subclass(old)
    parameter = nn.Parameter(tensor, old.requires_grad and not is_quantizing)
    if not is_subclass(old):
        parameter.__dict__ = vars(old) | vars(parameter)
    return parameter


def tree_to_share(tree_or_module: object) -> object:
    """What `share` publishes: for a module, a dict of its parameters and buffers."""
    if not isinstance(tree_or_module, nn.Module):
        return tree_or_module
    packed = list(repacked(tree_or_module))
    if packed:
        raise InvalidRequestError(
            f"cannot share {packed[0]}: torch keeps it in a private form; "
            "share a dict of the module's other tensors"
        )
    return named_tensors(tree_or_module)
