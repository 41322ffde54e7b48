"""Pointing a module's parameters and buffers at other tensors: all of them, or none."""

import contextlib
import gc
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shmtensor._frameworks.torch import private, storages
from shmtensor._frameworks.torch.subclasses import is_subclass
from shmtensor._models.torch import (
    derived,
    describing,
    loading,
    modules,
    running_state,
    skeletons,
    writes,
)
from shmtensor._models.torch.dependents import Dependents
from shmtensor._models.torch.modules import Model, TensorSlot, named_tensors
from shmtensor._segments import cuda_graphs
from shmtensor._tree import needs
from shmtensor.errors import DeviceError, InvalidRequestError

__all__ = ["bind", "match", "named_tensors", "needs_of"]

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
    states: dict[str, Any]  # the extra state, by the module's names for it


def needs_of(model: Model) -> needs.Needs:
    parts = modules.submodules(model)
    return describing.needs_of(model, parts, modules.slots_of(parts))


def match(model: Model, entry: Mapping[str, Any]) -> Match:
    """Raises unless every slot has a tensor that fits. Changes nothing."""
    parts = modules.submodules(model)
    slots = modules.slots_of(parts)
    wanted = describing.needs_of(model, parts, slots)
    keys, problems = needs.resolve(wanted, entry)
    tensors = {name: entry[keys[name]] for name in slots if name in keys}
    _refuse(problems | needs.as_problem(_differences(wanted, slots, tensors)))
    # What is left are buffers that the module keeps. They may be from an earlier version, which
    # they would hold, so they are copied.
    copies: dict[int, Tensor] = {}
    for name, device in _devices_of_the_rest(slots, tensors).items():
        own = slots[name].tensor
        tensors[name] = copies.setdefault(id(own), own.to(device, copy=True))
    tensors |= running_state.private_copies(parts, tensors)
    _refuse(
        {_CAPTURED: [name for name in slots if _moves_under_a_graph(slots[name], tensors[name])]}
    )
    dependents = Dependents(parts, {name: slot.tensor for name, slot in slots.items()}, tensors)
    _refuse(dependents.problems | {_UNTRAINED: _lost_to_optimizers(slots, tensors)})
    return Match(parts, slots, dependents, {name: entry[keys[name]] for name in wanted.states})


def bind(model: Model, entry: Mapping[str, Any]) -> None:
    """Point the model at the entry, and run its own loading code. Or raise, and change nothing."""
    found = match(model, entry)
    try:
        _bind(model, found)
    finally:  # only now, as the model's loading code may make writes that change nothing
        if any(map(storages.is_read_only, found.dependents.tensors.values())):
            weights = filter(storages.is_read_only, named_tensors(model).values())
            writes.guard(weights, found.parts.values())


def _bind(model: Model, found: Match) -> None:
    parts, slots, dependents, states = found
    if not loading.has_own_code(model):
        _fill(parts, slots, dependents)
        return
    before = loading.Snapshot(parts)
    _fill(parts, slots, dependents)
    try:
        _put_back(parts, loading.run(model, states))
    except BaseException:
        _put_back(parts, before.tensors)
        before.replay(model)
        _put_back(parts, before.tensors)  # in case that has replaced some again
        before.restore_attributes()
        raise


def _devices_of_the_rest(
    slots: dict[str, TensorSlot], tensors: Mapping[str, Tensor]
) -> dict[str, torch.device]:
    """For the buffers that the entry lacks. Each goes where the weights nearest to it go.

    It stays if those are where they were, since the module may have it elsewhere on purpose.
    """
    found = {}
    for name in slots.keys() - tensors.keys():
        found[name] = slots[name].tensor.device
        steps = name.split(".")
        for depth in reversed(range(len(steps))):
            prefix = "".join(f"{step}." for step in steps[:depth])
            nearest = next((key for key in tensors if key.startswith(prefix)), None)
            if nearest is not None:
                if tensors[nearest].is_cuda and not slots[nearest].tensor.is_cuda:
                    found[name] = tensors[nearest].device
                break
    return found


def _put_back(parts: dict[str, nn.Module], tensors: Mapping[str, Tensor]) -> None:
    """Give some slots the tensors that they had a moment ago, which therefore need no check."""
    if tensors:
        slots = modules.slots_of(parts)
        present = {name: slot.tensor for name, slot in slots.items()}
        wanted = loading.aliases(present) | dict(tensors)
        _fill(parts, slots, Dependents(parts, present, wanted))


def _fill(
    parts: dict[str, nn.Module], slots: dict[str, TensorSlot], dependents: Dependents
) -> None:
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
    message = needs.explain(problems)
    if message:
        raise InvalidRequestError(message)


def _differences(
    wanted: needs.Needs, slots: dict[str, TensorSlot], tensors: Mapping[str, Tensor]
) -> dict[str, str]:
    """Why a tensor cannot take its slot, for each name where it cannot."""
    forms = {name: describing.form_of(tensor) for name, tensor in tensors.items()}
    found = needs.differences(wanted, forms)
    for name, tensor in tensors.items():
        obstacle = _obstacle(name, slots[name].tensor, tensor)
        if obstacle:
            found[name] = obstacle
    return found


def _obstacle(name: str, old: Tensor, new: Tensor) -> str | None:
    """Why `new` cannot take the place of `old`, whatever its shape and dtype."""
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
