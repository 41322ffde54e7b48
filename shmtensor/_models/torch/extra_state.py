"""What modules give with `get_extra_state`. An entry has it under the keys of a state dict."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from shmtensor._models.torch import hooks, modules
from shmtensor._models.torch.modules import Model
from shmtensor._tree.needs import EXTRA_STATE, is_extra_state, listing
from shmtensor.errors import InvalidRequestError


def overrides(module: nn.Module, method: str) -> bool:
    """A ScriptModule overrides every method that it does not support, to raise."""
    is_script = isinstance(module, torch.jit.ScriptModule)
    return not is_script and getattr(type(module), method) is not getattr(nn.Module, method)


def takers(parts: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """The modules that take extra state, by its key."""
    return {
        prefix + EXTRA_STATE: module
        for prefix, module in parts.items()
        if overrides(module, "set_extra_state")
    }


def to_publish(model: Model) -> dict[str, Any]:
    """The extra state by key. Raises if the model saves anything else beside its tensors.

    Call this before reading the weights, since it runs the hooks that prepare them for saving.
    """
    for prefix, root in modules.roots("", model):
        if hooks.has_own_saving(root):
            hooks.saved_by(prefix, root)
    states = {
        key: module.get_extra_state()
        for key, module in takers(modules.submodules(model)).items()
        if overrides(module, "get_extra_state")
    }
    arrays = [key for key, state in states.items() if _has_array(state)]
    if arrays:
        raise InvalidRequestError(
            f"{listing(arrays)} has a NumPy array, which set_extra_state() would get as a tensor; "
            "have get_extra_state() return a tensor or a list"
        )
    return states


def _has_array(value: object) -> bool:
    items = list(value.values()) if isinstance(value, Mapping) else value
    if isinstance(items, list | tuple):
        return any(map(_has_array, items))
    return isinstance(value, np.ndarray)


def changes(model: Model, old: Mapping[Any, Any]) -> dict[str, Any]:
    """What an update of the entry `old` must include, for it to have the model's extra state."""
    states = to_publish(model)
    stored = [key for key in old if is_extra_state(key)]
    found = {}
    for name, state in states.items():
        # PEFT and DistributedDataParallel put a prefix before a name, on one side or the other.
        spellings = (name, name.removeprefix("base_model.model."), f"module.{name}")
        key = next((each for each in spellings if each in stored), None)
        if key is None or not _replaces(state, old[key]):
            raise InvalidRequestError(
                f"the entry lacks {name}, or has other keys in it; publish all of the module "
                "with put_module()"
            )
        found[key] = state
    return found


def _replaces(new: object, old: object) -> bool:
    """Whether nothing of `old` is left once an update has merged `new` into it."""
    if isinstance(new, Mapping) and isinstance(old, Mapping):
        return all(key in new and _replaces(new[key], item) for key, item in old.items())
    if isinstance(new, list | tuple) and isinstance(old, list | tuple) and len(new) == len(old):
        return all(map(_replaces, new, old))
    return not (isinstance(new, Mapping) and isinstance(old, list | tuple))
