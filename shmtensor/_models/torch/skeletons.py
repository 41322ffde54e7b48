"""Skeletons: modules that are built with their parameters on the meta device."""

import contextlib
import functools
import itertools
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shmtensor._identity.generators import random_state
from shmtensor._models.torch import extra_state, modules, private_nn, views
from shmtensor._models.torch.modules import Model, slots, submodules
from shmtensor.errors import InvalidRequestError

_emptying = threading.local()
_noting = threading.local()
_emptied = WeakIdKeyDictionary()  # each parameter's stand-in on meta, so that ties hold


@contextlib.contextmanager
def empty_parameters(on: bool = True) -> Iterator[None]:
    """Inside, the parameters that this thread registers go to the meta device, or do not."""
    outer = getattr(_emptying, "on", False)
    _emptying.on = on
    try:
        yield
    finally:
        _emptying.on = outer


def _on_new_parameter(module: nn.Module, name: str, parameter: Tensor) -> Tensor | None:
    """torch calls this for every parameter that is registered. None leaves it as it is."""
    if (
        not getattr(_emptying, "on", False)
        or type(parameter) is not nn.Parameter
        or parameter.is_meta
    ):
        return None
    if parameter not in _emptied or not _emptied[parameter].is_meta:  # which binding has filled
        _emptied[parameter] = modules.parameter_like(parameter, views.stand_in(parameter))
    replacement: Tensor = _emptied[parameter]
    return replacement


# The hook stays registered for good, and a thread-local flag turns it on. Adding or removing it
# each time would break another thread that is running torch's hooks just then.
nn.modules.module.register_module_parameter_registration_hook(_on_new_parameter)  # type: ignore[arg-type]


def habits(model: Model) -> dict[str, list[str]]:
    """Which modules are in training mode and which tensors need gradients, for a skeleton."""
    training = [key for key, each in submodules(model).items() if getattr(each, "training", False)]
    learning = [name for name, slot in slots(model).items() if slot.tensor.requires_grad]
    return {"training": training, "requires_grad": learning}


@contextlib.contextmanager
def _noting_modes() -> Iterator[list[nn.Module]]:
    """Lists the modules on which this thread calls `train` or `eval`, outside any constructor."""
    _wrap_train()
    outer = getattr(_noting, "modules", None)
    _noting.modules = []
    try:
        yield _noting.modules
    finally:
        _noting.modules = outer


@functools.cache
def _wrap_train() -> None:
    """A new module is in training mode, so only the call itself shows that somebody chose that."""
    original = nn.Module.train

    @functools.wraps(original)
    def train(self: nn.Module, mode: bool = True) -> nn.Module:
        noted = getattr(_noting, "modules", None)
        if noted is not None and not _is_constructing():
            noted.append(self)
        return original(self, mode)

    nn.Module.train = train  # type: ignore[method-assign, assignment]


def _is_constructing() -> bool:
    """Whether a module's `__init__` is among the callers, below the function of `skeleton=`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    below = itertools.takewhile(lambda frame: frame.f_code is not build.__code__, frames)
    constructors = (frame for frame in below if frame.f_code.co_name == "__init__")
    return any(isinstance(frame.f_locals.get("self"), nn.Module) for frame in constructors)


def build(skeleton: Callable[[], Any], taken: dict[str, list[str]]) -> Any:
    """Call `skeleton`, and give the model the `habits` of the one that was published.

    A mode that the skeleton has chosen stands. A module that has none is in training mode only if
    the published one was.
    """
    with empty_parameters(), _noting_modes() as noted:
        model = skeleton()
    if "training" in taken:
        chosen = set(map(id, noted))
        training = set(taken["training"])
        for key, module in submodules(model).items():
            if id(module) not in chosen:
                module.training = key in training
    if "requires_grad" in taken:
        learning = set(taken["requires_grad"])
        for name, slot in slots(model).items():
            if slot.is_parameter:
                slot.tensor.requires_grad_(name in learning)
    return model


def generators_now() -> Callable[[], None]:
    """A function that puts the global random number generators back to where they are now.

    That would also undo other threads' draws, so it does nothing unless one has moved.
    """
    of_torch = torch.get_rng_state()
    of_python = random.getstate()
    of_numpy = np.random.get_state(legacy=False)
    before = random_state()

    def rewind() -> None:
        if random_state() != before:
            torch.set_rng_state(of_torch)
            random.setstate(of_python)
            np.random.set_state(of_numpy)

    return rewind


def computed_buffers(model: Model) -> dict[str, Tensor]:
    """The buffers that no checkpoint holds, and that the model's own code has filled."""
    return {
        name: tensor
        for name, (owner, attribute, tensor, is_parameter) in slots(model).items()
        if not (is_parameter or tensor.is_meta or private_nn.is_persistent(owner, attribute))
    }


def refuse_extra_state(model: Model) -> None:
    """Raise if a module has extra state that it cannot be given, which only a real load has."""
    stateful = [
        f"{prefix}_extra_state"
        for prefix, module in submodules(model).items()
        if extra_state.overrides(module, "get_extra_state")
        and not extra_state.overrides(module, "set_extra_state")
    ]
    if stateful:
        raise InvalidRequestError(
            f"a skeleton would lack {modules.listing(stateful)}; define set_extra_state(), or use "
            "get_or_create_module() without skeleton=, so that each caller loads its own"
        )
