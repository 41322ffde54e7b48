"""A model whose weights on a GPU are gone must raise when it is called, and not compute on junk.

It gets its hook only at the loss, since a hook would keep `torch.jit.script` from compiling it.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shmtensor._models.torch import modules, private_nn
from shmtensor._session.holds import Hold
from shmtensor._stored_pickles import UnsavedHook
from shmtensor.errors import DeviceError

# The id of the lease that each model was last bound to. The loss of an earlier one is harmless.
_leases = WeakIdKeyDictionary()


class _LossCheck(UnsavedHook):
    """The hook, which raises before each forward."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *_: object) -> None:
        raise DeviceError(self._message)


def watch(model: Any, hold: Hold) -> None:
    """Have the model raise if this lease, which it has just been bound to, is ever lost."""
    for root in _hookable(model):
        _leases[root] = hold.id
        hold.on_loss = (*hold.on_loss, partial(_add_hook, weakref.ref(root), hold.id))
        if hold.lost:
            _add_hook(weakref.ref(root), hold.id, hold.lost)


def forget(model: Any) -> None:
    """The model has new weights, so the loss of its earlier ones no longer concerns it."""
    for root in _hookable(model):
        _leases.pop(root, None)
        private_nn.remove_pre_hooks(root, _LossCheck)


def _hookable(model: Any) -> list[nn.Module]:
    """The outermost modules, but for ScriptModules, which cannot take hooks."""
    roots = [root for _, root in modules.roots("", model)]
    return [root for root in roots if not isinstance(root, torch.jit.ScriptModule)]


def _add_hook(model: weakref.ref[nn.Module], lease: str, message: str) -> None:
    root = model()
    if root is not None and _leases.get(root) == lease:
        root.register_forward_pre_hook(_LossCheck(message))
