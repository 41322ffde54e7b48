"""Wires each module whose weights are new: one that is made, unpickled, loaded or converted.

The wrappers stay for good, but a call to a model goes through none of them. Inside a function that
is being compiled they do nothing, so that they add nothing to its graph.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, RNNBase

from shmtensor._models.uncompiled import never_compiled
from shmtensor._run import families, private_torch, stacks, tripwires
from shmtensor._run.deciding import DECIDER
from shmtensor._run.private_torch import WEIGHT_TABLES

_is_paused = ContextVar("is_paused", default=False)


def install() -> None:
    """Call this once, when torch has been imported."""
    _after("__init__", _on_made)
    _after("__setstate__", _on_made)
    _after("register_parameter", _on_changed)
    _after("load_state_dict", wire_all)
    _wrap_apply()
    _wrap_getstate(Module)
    _wrap_getstate(RNNBase)  # whose own does not call Module's


def on_compiler_imported() -> None:
    private_torch.watch_compilations(DECIDER.on_compilation)
    if tripwires.wirings:
        private_torch.watch_compiled_calls(DECIDER.on_compiled_call)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """The modules that this thread makes inside get no wires."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


@never_compiled
def wire_all(model: Module) -> None:
    if _may_rewire():
        for module in families.members(model):
            tripwires.put_on(module, DECIDER)


@never_compiled
def _on_made(module: Module) -> None:
    families.note(module)
    # Inside a compiled function, a wire would fail the guards of the code that comes next.
    if not (_is_paused.get() or stacks.is_in_compiled_function()):
        tripwires.put_on(module, DECIDER)


@never_compiled
def _on_changed(module: Module) -> None:
    if id(module) not in tripwires.wirings and _may_rewire():
        tripwires.put_on(module, DECIDER)


def _may_rewire() -> bool:
    """A module that replaces its own weights as it computes would be wired again in every call."""
    return not (_is_paused.get() or stacks.is_computing() or stacks.is_in_compiled_function())


def _after(name: str, then: Callable[[Module], None]) -> None:
    original = getattr(Module, name)

    @functools.wraps(original)
    def method(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            then(self)
        return result

    setattr(Module, name, never_compiled(method))


def _wrap_apply() -> None:
    """`to`, `half` and the like all end in `_apply`. Most such calls change nothing."""
    original: Any = Module._apply

    @functools.wraps(original)
    def _apply(self: Module, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or hasattr(fn, "is_watched"):
            return original(self, fn, *args, **kwargs)
        has_changed = False

        def watched(weight: Tensor) -> Tensor:
            nonlocal has_changed
            converted = fn(weight)
            has_changed |= converted is not weight
            return converted

        vars(watched)["is_watched"] = True  # each child's `_apply` gets it too
        result = original(self, watched, *args, **kwargs)
        if has_changed:
            wire_all(self)
        return result

    Module._apply = never_compiled(_apply)  # type: ignore[method-assign]


def _wrap_getstate(kind: type[Module]) -> None:
    """So that a saved or copied module is byte for byte what it would be without us."""
    original: Any = kind.__getstate__

    @functools.wraps(original)
    def __getstate__(self: Module) -> Any:
        state = original(self)
        for name in WEIGHT_TABLES:
            if name in state:
                state[name] = tripwires.plain(state[name])
        return state

    kind.__getstate__ = never_compiled(__getstate__)  # type: ignore[method-assign]
