"""A model whose weights on a GPU are gone must raise when it is called, and not compute on junk.

It gets its hook only at the loss, since a hook would keep `torch.jit.script` from compiling it.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import nn

from shmtensor._models.torch import modules, private_nn
from shmtensor._session.holds import Hold
from shmtensor.errors import DeviceError

_leases: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()  # the latest


class _LossCheck:
    """The hook. In a copied model, which has weights of its own, it does nothing."""

    def __init__(self, message: str | None = None) -> None:
        self._message = message

    def __call__(self, *_: object) -> None:
        if self._message:
            raise DeviceError(self._message)

    def __reduce__(self) -> tuple[Any, ...]:
        return _LossCheck, ()


def watch(model: Any, hold: Hold) -> None:
    """The model has just been bound to that lease. A ScriptModule cannot take hooks."""
    for _, root in modules.roots("", model):
        if not isinstance(root, torch.jit.ScriptModule):
            private_nn.remove_pre_hooks(root, _LossCheck)
            _leases[root] = hold.id
            hold.on_loss = (*hold.on_loss, partial(_add_hook, weakref.ref(root), hold.id))
            if hold.lost:
                _add_hook(weakref.ref(root), hold.id, hold.lost)


def _add_hook(model: weakref.ref[nn.Module], lease: str, message: str) -> None:
    if (root := model()) is not None and _leases.get(root) == lease:
        root.register_forward_pre_hook(_LossCheck(message))
