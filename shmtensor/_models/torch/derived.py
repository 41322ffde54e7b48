"""Values that are computed from a weight and kept, which would outlive a change of that weight."""

import threading
from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from shmtensor._frameworks.torch import subclasses
from shmtensor._models.torch import private_nn, views

_last_binding = object()  # a new one at each binding, by which a thread sees that there was one
_this_thread = threading.local()


def forget(parts: Collection[nn.Module], weights: Collection[Tensor]) -> None:
    """Empty torch's caches. They know a weight by its identity, which binding keeps."""
    global _last_binding
    _last_binding = object()
    forget_casts()
    if any(map(parametrize.is_parametrized, parts)):
        private_nn.clear_parametrization_cache()
    if private_nn.unfreeze(weights):
        # This recompiles every model of the process, but torch cannot drop just one model's code.
        torch.compiler.reset()
        private_nn.drop_frozen_constants()


def forget_casts() -> None:
    """autocast keeps its casts for each thread, so each must call this before it computes."""
    binding = _last_binding
    if getattr(_this_thread, "binding", None) is not binding:
        torch.clear_autocast_cache()
        _this_thread.binding = binding  # last, so that after an interrupt it is done again


def recompute(module: nn.Module) -> None:
    """Work out again the attributes that torch's own layers derive from their weights."""
    for name, compute in private_nn.weight_hooks(module):
        with torch.set_grad_enabled(views.is_computed(getattr(module, name))):
            setattr(module, name, compute())
    if isinstance(module, nn.RNNBase):
        private_nn.accept_rnn_weights(module)


def is_recomputed(module: nn.Module, attribute: str) -> bool:
    """weight_norm, spectral_norm and pruning work their weights out before each forward."""
    return (
        hasattr(module, f"{attribute}_g")
        or hasattr(module, f"{attribute}_orig")
        or private_nn.is_rnn_weight_list(module, attribute)
    )


def would_be_stale(tensor: Tensor, old: Tensor, new: Tensor) -> bool:
    """Whether a tensor is recognisably a matrix's copy, and the matrix is about to change.

    Unlike `formulas`, this needs no source. It sees a copy that is cast, transposed or packed, and
    any result of that shape that autograd has recorded.
    """
    if type(tensor) is not Tensor or tensor.is_nested or not tensor.is_floating_point():
        return False
    if (
        subclasses.is_subclass(old)
        or old.dim() < 2
        or old.layout != torch.strided
        or tensor.is_meta
    ):
        return False
    forms = [form for form in (old.detach(), old.detach().mT) if form.shape == tensor.shape]
    is_alike = (old.device, old.dtype) == (new.device, new.dtype) and type(new) is Tensor
    if not forms or (is_alike and torch.equal(old, new)):
        return False
    if views.is_computed(tensor):
        return True
    if old.is_meta:
        return False
    dense = tensor.detach().to_dense()
    if not dense.any():  # zeros prove nothing
        return False
    return any(torch.equal(dense, form.to(dense)) for form in forms)
