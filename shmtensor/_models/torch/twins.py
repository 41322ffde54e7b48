"""A second set of module objects for a model, which can be bound to other weights.

Unlike `copy.deepcopy`, a twin shares other objects with its model: configs, hooks and the like.
"""

import gc
from collections import OrderedDict
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from shmtensor._models.torch import dependents, loading, modules, private_nn

_MAX_SEARCHED = 200_000  # objects; past this we give up, as a hook can lead to a whole application


def twin_of(model: Any) -> Any:
    """A twin of the model, or None if a twin might still compute with the model's own weights."""
    parts = modules.submodules(model)
    if dependents.has_hidden_views(parts, modules.named_tensors(model)):
        return None
    if loading.has_own_code(model):  # which may write to objects that the two would share
        return None
    copies: dict[int, Any] = {}
    for slot in modules.slots(model).values():
        alias = slot.tensor.data  # `detach` would share the counter that autograd checks
        copies[id(slot.tensor)] = (
            modules.parameter_like(slot.tensor, alias) if slot.is_parameter else alias
        )
    # If the twin leads back to one of these, a call of it might end up in the first model.
    forbidden = {*copies, *map(id, parts.values())}
    try:
        twin = _copy(model, copies)
    # A RuntimeError comes from a dict that contains itself, or that another thread is changing.
    except (_HiddenReferences, RuntimeError):
        return None
    return None if _reaches(twin, forbidden) else twin


def empty(twin: Any) -> None:
    """Make a twin drop its tensors, even if someone still refers to it."""
    for module in modules.submodules(twin).values():
        vars(module).clear()


def is_copied_whole(value: object) -> bool:
    """A module, or a SentenceTransformer's model card, which refers back to its model."""
    return isinstance(value, nn.Module) or type(value).__name__.endswith("ModelCardData")


class _HiddenReferences(Exception):
    """torch keeps references to this module that we cannot see."""


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Copy the modules and the plain containers, and share the rest. `copies` is by id."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, nn.Module):
        is_wrapper = private_nn.wrapped_module(value) is not None
        if (
            isinstance(value, torch.jit.ScriptModule)
            or (is_wrapper and not private_nn.is_checkpoint_wrapper(value))
            or parametrize.is_parametrized(value)  # its class caches by the first module's id
        ):
            raise _HiddenReferences
    if is_copied_whole(value):
        twin = copies[id(value)] = object.__new__(type(value))
        vars(twin).update(_copy(vars(value), copies))
        return twin
    if type(value) is MethodType and id(value.__self__) in copies:  # as torchao gives each layer
        return MethodType(_copy(value.__func__, copies), copies[id(value.__self__)])
    if type(value) is partial and not vars(value):
        function, arguments, options = _copy((value.func, value.args, value.keywords), copies)
        return partial(function, *arguments, **options)
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _copy(item, copies)) for key, item in value.items())
    if type(value) in (list, tuple, set):
        return type(value)(_copy(item, copies) for item in value)
    return value


def _reaches(start: object, forbidden: set[int]) -> bool:
    """Whether `start` leads to any of the objects with these ids.

    We look through attributes, bound methods, closures, and the globals that a function names.
    """
    seen: dict[int, object] = {}
    queue = [start]
    while queue:
        item = queue.pop()
        if id(item) in forbidden or len(seen) > _MAX_SEARCHED:
            return True
        if id(item) in seen or isinstance(item, type | ModuleType | Tensor | CodeType | str):
            continue
        seen[id(item)] = item
        if isinstance(item, FunctionType):
            named = (item.__globals__.get(name) for name in item.__code__.co_names)
            queue += [item.__closure__, item.__defaults__, item.__kwdefaults__]
            queue += [each for each in named if isinstance(each, nn.Module | Tensor)]
        else:
            queue += gc.get_referents(item)
    return False
