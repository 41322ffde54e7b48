"""What a trainer's module changes, under the names and in the dtypes of an entry."""

import copy
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shmtensor._frameworks.torch import casting
from shmtensor._frameworks.torch.subclasses import is_subclass
from shmtensor._models.torch import modules, private_nn
from shmtensor._models.torch.modules import Model
from shmtensor._segments import cuda
from shmtensor.errors import InvalidRequestError

Gather = Callable[[Tensor], Tensor]  # gives the whole of a tensor that may be sharded

# What PEFT adds to the names of a model's own tensors, and what its adapter files leave out.
_ADDED_BY_PEFT = re.compile(r"^base_model\.model\.|\b(base_layer|modules_to_save\.[^.]+)\.")
_LEFT_OUT_OF_FILES = re.compile(
    r"(?<=_[AB])\.[^.]+|(?<=lora_magnitude_vector)\..*|\bmodules_to_save\.[^.]+\."
)


class _Trained(NamedTuple):
    """A changed tensor. `compute` gives its whole value, which may take a gather or a merge."""

    tensor: Tensor  # in the module; it has the shape of the result
    compute: Callable[[], Tensor]
    is_merged: bool = False


def changes(model: Model, old: Any, gather: Gather, dtype: object) -> dict[str, Any]:
    """The trained parameters and the changed buffers, for an update of the entry `old`."""
    if not (isinstance(old, dict) and all(isinstance(each, Tensor) for each in old.values())):
        raise InvalidRequestError(
            "the entry is not a flat dict of tensors; publish the module with put_module()"
        )
    modules.refuse_flat_shards(model)
    parts = modules.submodules(model)
    slots = modules.slots_of(parts)
    if not any(slot.tensor.requires_grad for slot in slots.values()):
        raise InvalidRequestError(
            "the module trains nothing, as no parameter has requires_grad; "
            "publish all of it with put_module()"
        )
    keys = _keys_in_entry(slots, old)
    shared = {id(slots[name].tensor) for name in keys}
    found: dict[str, _Trained] = {}
    lacking = []
    for name, (owner, attribute, tensor, is_parameter) in slots.items():
        if name not in keys:
            if tensor.requires_grad and id(tensor) not in shared:
                lacking.append(name)
        elif tensor.requires_grad or (
            not is_parameter
            and private_nn.is_persistent(owner, attribute)
            and not _is_same(gather(tensor), old[keys[name]])
        ):
            found[keys[name]] = _Trained(tensor, partial(gather, tensor))
    # A PEFT layer whose adapters the entry lacks is pushed with them merged into its base.
    for prefix, layer in parts.items():
        if not (hasattr(layer, "get_base_layer") and hasattr(layer, "merge")):
            continue
        absent = {prefix + name for name, _ in layer.named_parameters()} - keys.keys()
        # An adapter that is frozen counts too, if the entry has the base that it changes.
        if absent and (f"{prefix}base_layer.weight" in keys or not absent.isdisjoint(lacking)):
            lacking = [name for name in lacking if not name.startswith(prefix)]
            for name, change in _merged(prefix, layer, gather):
                if name in keys:
                    found[keys[name]] = change
                else:
                    lacking.append(name)
    if lacking:
        raise InvalidRequestError(
            f"the entry lacks {modules.listing(lacking)}, which the module trains; "
            "publish all of it with put_module()"
        )
    once = _once_per_tie(found, old, {key: slots[name].tensor for name, key in keys.items()})
    for index in {change.tensor.device.index for change in once.values() if change.tensor.is_cuda}:
        cuda.synchronize(index)  # the optimizer's step may still be running, on another stream
    lock = threading.Lock()  # a segment is filled on several threads
    return {key: _leaf(key, change, old[key], dtype, lock) for key, change in once.items()}


def _keys_in_entry(slots: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, str]:
    """The entry's key for each of the module's tensors that it has."""
    known = {private_nn.unwrapped_name(str(key)): key for key in old}
    found = {}
    for name in slots:
        spellings = (name, _ADDED_BY_PEFT.sub("", name), _LEFT_OUT_OF_FILES.sub("", name))
        # An entry made from the state dict of DistributedDataParallel has its prefix.
        for spelling in (*spellings, f"module.{name}"):
            if spelling in known:
                found[name] = known[spelling]
                break
    return found


def _is_same(tensor: Tensor, old: Tensor) -> bool:
    return torch.equal(tensor.detach().to(old.device, old.dtype), old)


def _merged(prefix: str, layer: Any, gather: Gather) -> Iterator[tuple[str, _Trained]]:
    """The weights of a PEFT layer's base, with its active adapters merged into a copy of them."""

    def compute(attribute: str) -> Tensor:
        whole = {id(p): nn.Parameter(gather(p).clone(), False) for p in layer.parameters()}
        twin = copy.deepcopy(layer, whole)
        if not twin.merged:
            twin.merge()
        merged: Tensor = getattr(twin.get_base_layer(), attribute)
        return merged

    for attribute, tensor in layer.get_base_layer().named_parameters(recurse=False):
        if is_subclass(tensor) and not hasattr(tensor, "full_tensor"):
            raise InvalidRequestError(
                f"cannot merge an adapter into {prefix}{attribute}, which is quantized; "
                "publish the model with its adapters, using put_module(), and update that"
            )
        yield f"{prefix}base_layer.{attribute}", _Trained(tensor, partial(compute, attribute), True)


def _once_per_tie(
    found: Mapping[str, _Trained], old: Mapping[str, Tensor], own: Mapping[str, Tensor]
) -> dict[str, _Trained]:
    """An update of one key also changes those tied to it, so the module must tie them too."""
    first: dict[int, str] = {}
    for key in found:
        first.setdefault(id(old[key]), key)
    for key, tensor in own.items():
        other = first.get(id(old[key]), key)
        if other != key and (
            found[other].is_merged
            or found[other].tensor is not tensor
            or (key in found and found[key].is_merged)
        ):
            raise InvalidRequestError(
                f"{key} and {other} are tied in the entry, but the module trains them apart; "
                "publish all of it with put_module()"
            )
    return {key: found[key] for key in first.values()}


def _leaf(key: str, change: _Trained, old: Tensor, dtype: object, lock: threading.Lock) -> object:
    """A tensor that needs no work, or else one that is computed when its turn comes."""
    tensor = change.tensor
    wanted = old.dtype
    if tensor.shape != old.shape:
        raise InvalidRequestError(
            f"{key} has the shape {tuple(old.shape)} in the entry, and {tuple(tensor.shape)} in "
            "the module; gather the module's shards first, or publish all of it with put_module()"
        )
    if dtype is not None and casting.is_castable(wanted):
        wanted = casting.floating_dtype(dtype)
    if type(tensor.data) is type(old) and tensor.dtype == wanted and not change.is_merged:
        return tensor.detach()
    if is_subclass(old):
        raise InvalidRequestError(
            f"{key} is a {type(old).__name__} in the entry, but not in the module; "
            "quantize a copy of the module, and publish that with put_module()"
        )

    def write(target: Tensor) -> None:
        with lock, torch.no_grad():
            target.copy_(change.compute(), non_blocking=tensor.is_cuda and target.is_cuda)

    leaf = casting.deferred(old, wanted, write, is_from_gpu=tensor.is_cuda)
    return replace(leaf, device=cuda.name_of(old.device)) if old.is_cuda else leaf
