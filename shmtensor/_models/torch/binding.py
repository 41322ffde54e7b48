"""Pointing a module's parameters and buffers at other tensors: all of them, or none."""

import contextlib
import gc
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shmtensor._frameworks.torch import private
from shmtensor._frameworks.torch.subclasses import is_subclass
from shmtensor._models.torch import derived, modules, private_nn, skeletons
from shmtensor._models.torch.dependents import Dependents
from shmtensor._models.torch.modules import Model, TensorSlot, named_tensors
from shmtensor._segments import cuda_graphs
from shmtensor.errors import DeviceError, InvalidRequestError

__all__ = ["bind", "match", "named_tensors"]

_LACKING = (
    "the entry lacks {} (if it is this model's checkpoint, load that, and publish the model "
    "with put_module)"
)
_CAPTURED = (
    "a CUDA graph has captured {}, and would go on reading the old weights; delete or reset() the "
    "graph first, and capture it again afterwards"
)
_UNTRAINED = (
    "an optimizer would no longer train {}, since the module and the entry tie their weights "
    "differently; make the optimizer after binding"
)


class Match(NamedTuple):
    """What `match` has found out, so that `bind` need not search again."""

    parts: dict[str, nn.Module]
    slots: dict[str, TensorSlot]
    dependents: Dependents


def match(model: Model, tensors: Mapping[str, Tensor]) -> Match:
    """Raises unless every slot has a tensor that fits. Changes nothing."""
    parts = modules.submodules(model)
    slots = modules.slots_of(parts)
    tensors = _completed(slots, tensors)
    _refuse(_mismatches(slots, tensors))
    _refuse(
        {_CAPTURED: [name for name in slots if _moves_under_a_graph(slots[name], tensors[name])]}
    )
    dependents = Dependents(parts, {name: slot.tensor for name, slot in slots.items()}, tensors)
    _refuse(dependents.problems | {_UNTRAINED: _lost_to_optimizers(slots, tensors)})
    return Match(parts, slots, dependents)


def bind(model: Model, tensors: Mapping[str, Tensor]) -> None:
    """Point the model at `tensors`. If any does not fit, raise and change nothing."""
    parts, slots, dependents = match(model, tensors)
    parameters: dict[int, Tensor] = {}  # by their tensor's id, since tied names have one tensor
    replaced: dict[int, Tensor] = {}  # by the old tensor's id
    bound: dict[str, Tensor] = {}
    derived.forget(parts.values(), [slot.tensor for slot in slots.values()])
    for name, (owner, attribute, old, is_parameter) in slots.items():
        new = dependents.tensors[name]
        if is_parameter:
            if id(new) not in parameters:
                # If the module ties two names and the entry does not, the first has taken the
                # old object, and the second needs a new one.
                if replaced.get(id(old)) is old:
                    parameters[id(new)] = modules.parameter_like(old, new)
                else:
                    parameters[id(new)] = _repoint(old, new)
            new = parameters[id(new)]
        bound[name] = new
        replaced.setdefault(id(old), new)
        if new is not old or isinstance(owner, torch.jit.ScriptModule):
            with skeletons.empty_parameters(False):
                setattr(owner, attribute, new)
    dependents.move(bound, replaced)


def _completed(slots: dict[str, TensorSlot], tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Add what a saved checkpoint leaves out: all but one name of a tie, and some buffers."""
    if tensors.keys() == slots.keys():
        return tensors
    found = {private_nn.unwrapped_name(str(name)): tensor for name, tensor in tensors.items()}
    if len(found) < len(tensors):  # it has some under two spellings, and we cannot choose
        return tensors
    tied = {id(slot.tensor): found[name] for name, slot in slots.items() if name in found}
    for name, (owner, attribute, own, is_parameter) in slots.items():
        if id(own) not in tied and not (
            is_parameter or own.is_meta or private_nn.is_persistent(owner, attribute)
        ):
            tied[id(own)] = own.clone()  # it may be from an earlier version, which it would hold
        if id(own) in tied:
            found.setdefault(name, tied[id(own)])
    return found


def _moves_under_a_graph(slot: TensorSlot, new: Tensor) -> bool:
    """A CUDA graph replays with the addresses that it captured, whatever we bind."""
    old = slot.tensor
    if not (old.is_cuda and cuda_graphs.is_captured(old)):
        return False
    return cuda_graphs.address_of(old) != cuda_graphs.address_of(new)


def _repoint(old: Tensor, new: Tensor) -> Tensor:
    """Keep the Parameter object if possible, as optimizers, hooks and compiled code refer to it."""
    if _is_ordinary(old) and _is_ordinary(new) and not old.is_meta:
        fits = (old.dtype, old.device) == (new.dtype, new.device)
        old.data = new
        if not fits:
            old.grad = None
        torch.autograd.graph.increment_version(old)  # so that no backward pass spans two versions
        return old
    parameter = modules.parameter_like(old, new)
    with contextlib.suppress(RuntimeError):
        private.swap_contents(old, parameter)
        return old
    return parameter


def _is_ordinary(tensor: Tensor) -> bool:
    """Assigning to the `data` of a subclass would leave it with its old inner tensors."""
    is_special = is_subclass(tensor) or tensor.is_quantized or tensor.is_inference()
    return tensor.layout == torch.strided and not is_special


def _refuse(problems: Mapping[str, list[str]]) -> None:
    """Raise one error for all problems. Each is a message, with the names that it concerns."""
    found = [text.format(modules.listing(names)) for text, names in problems.items() if names]
    if found:
        raise InvalidRequestError("; ".join(found))


def _mismatches(
    slots: dict[str, TensorSlot], tensors: Mapping[str, Tensor]
) -> dict[str, list[str]]:
    """The names that only one side has, or whose tensors differ, in the form for `_refuse`."""
    differences = []
    first_names: dict[tuple[int, str], str] = {}
    for name, slot in slots.items():
        if name in tensors:
            first = first_names.setdefault((id(slot.owner), slot.attribute), name)
            if tensors[first] is not tensors[name]:
                differences.append(
                    f"{name} (the same module as {first}, but another tensor in the entry)"
                )
                continue
            difference = _difference(name, slot.tensor, tensors[name])
            if difference:
                differences.append(f"{name} ({difference})")
    return {
        _LACKING: [name for name in slots if name not in tensors],
        "the module lacks {}": [str(name) for name in tensors if name not in slots],
        "they differ in {}": differences,
    }


def _difference(name: str, old: Tensor, new: Tensor) -> str | None:
    """Why `new` cannot take the place of `old`, if it cannot."""
    if type(old).__name__ == "ErasedTensor":
        return "discarded by Inductor; turn freezing_discard_parameters off"
    if hasattr(old, "full_tensor"):
        return "sharded in the module; bind the module before you shard it"
    if is_subclass(old) and not hasattr(old, "__tensor_flatten__"):
        return f"a {type(old).__name__} in the module, whose own state the entry lacks"
    if old.is_mkldnn:
        return "packed for oneDNN, which is a private copy; bind a module that is not packed"
    if old.device.type not in ("cpu", "meta") and old.device != new.device:
        raise DeviceError(
            f"{name} is on {old.device} in the module, and {new.device} in the entry; "
            "call module.to('meta') first, or publish the entry on the module's device"
        )
    if old.shape != new.shape:
        return f"{tuple(old.shape)} in the module, {tuple(new.shape)} in the entry"
    if old.dtype != new.dtype and not (old.is_floating_point() and new.is_floating_point()):
        return f"{old.dtype} in the module, {new.dtype} in the entry"
    return None


def _lost_to_optimizers(slots: dict[str, TensorSlot], tensors: Mapping[str, Tensor]) -> list[str]:
    """The trained parameters that must become other objects, because their ties change."""
    old_of_new: dict[int, int] = {}
    new_of_old: dict[int, int] = {}
    changing = {}
    for name, slot in slots.items():
        old = id(slot.tensor)
        new = id(tensors[name])
        partners = old_of_new.setdefault(new, old), new_of_old.setdefault(old, new)
        if slot.is_parameter and slot.tensor.requires_grad and partners != (old, new):
            changing[name] = old
    if not changing:
        return []
    # Nothing leads from a parameter to its optimizers, so we look through all objects.
    optimizers = [each for each in gc.get_objects() if torch.optim.Optimizer in type(each).__mro__]
    groups = [group for each in optimizers for group in vars(each).get("param_groups", ())]
    trained = {id(parameter) for group in groups for parameter in group["params"]}
    return [name for name, old in changing.items() if old in trained]
