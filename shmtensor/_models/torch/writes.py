"""Stepping in before a call that would write to weights in read-only memory on a GPU.

Such a write ends the process's use of the GPU, with an error that names no cause. So a weight that
the program never asked to share gets private memory first, and a write to any other is refused.

`write_barrier` hears of each of torch's operations. Three calls are also checked as a whole: an
optimizer's step, `load_state_dict`, and PEFT's merge. They must not stop half way, a step may run
kernels that the barrier cannot hear, and before 2.9 torch can have no barrier.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shmtensor._frameworks.torch.storages import is_read_only, try_to_make_writable
from shmtensor._models.torch import adapter_settings, private_nn, views, write_barrier
from shmtensor.errors import InvalidRequestError

_TO_TRAIN = (
    "give each parameter that is to be trained private memory, with `p.data = p.data.clone()`, "
    "and leave the others out of the optimizer"
)
_TO_WRITE = "give the parameter private memory first, with `p.data = p.data.clone()`"
_TO_LOAD = "load into copy.deepcopy(model), or publish the new weights with update() and bind again"
_TO_MERGE = "leave the adapter unmerged, or call this on copy.deepcopy(model)"

_guarded_layers: "weakref.WeakSet[type]" = weakref.WeakSet()


def guard(weights: Iterable[Tensor], parts: Iterable[nn.Module] = ()) -> None:
    """Step in from now on. `parts` may have PEFT layers that exist by now."""
    _install()
    for module in parts:
        _guard_merges(module)
    if write_barrier.is_possible():
        write_barrier.install(_before_operation)
        for weight in weights:
            write_barrier.mark(weight)


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(private_nn.breaking_the_graph(_before_step))
    nn.Module.load_state_dict = _checking_first(nn.Module.load_state_dict)  # type: ignore[method-assign]
    # PEFT may be imported later, and each of its kinds of layer has a `merge` of its own.
    nn.modules.module.register_module_module_registration_hook(_guard_merges)


def _before_write(written: Iterable[Tensor], call: str, cure: str) -> None:
    left = try_to_make_writable(written)
    if left:
        raise InvalidRequestError(
            f"{call} would write to weights that are shared read-only on {left[0].device} "
            f"({len(left)} in all, the first of shape {tuple(left[0].shape)}); {cure}"
        )


def _before_operation(written: list[Tensor], name: str) -> None:
    _before_write(written, f"{name}()", _TO_WRITE)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A closure has yet to make the gradients, so a parameter that could get one counts too."""
    writes_all = isinstance(optimizer, torch.optim.LBFGS)  # it adds zeros to the frozen ones
    trained = (
        each
        for group in optimizer.param_groups
        for each in group["params"]
        if writes_all or each.requires_grad or each.grad is not None
    )
    _before_write(trained, f"{type(optimizer).__name__}.step()", _TO_TRAIN)


def _checking_first(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_state_dict(
        self: nn.Module, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if not assign and isinstance(state_dict, Mapping):
            _before_write(_loaded_into(self, state_dict), "load_state_dict()", _TO_LOAD)
        return load(self, state_dict, strict, assign)

    return load_state_dict


def _loaded_into(module: nn.Module, state: Mapping[str, Any]) -> list[Tensor]:
    if not any(map(is_read_only, (*module.parameters(), *module.buffers()))):
        return []
    return [
        tensor
        for key, tensor in module.state_dict(keep_vars=True).items()
        if torch.is_tensor(tensor)
        and torch.is_tensor(state.get(key))
        and not views.is_itself(tensor, state[key])
    ]


def _guard_merges(module: nn.Module, *_: object) -> None:
    kind = type(module)
    if adapter_settings.is_tuner(module) and kind not in _guarded_layers:
        _guarded_layers.add(kind)
        for name in ("merge", "unmerge"):
            setattr(kind, name, _checking_the_base(getattr(kind, name)))


def _checking_the_base(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(layer: Any, *arguments: Any, **options: Any) -> Any:
        if method.__name__ == "merge" or layer.merged:
            base = layer.get_base_layer()
            _before_write(base.parameters(), f"PEFT's {method.__name__}()", _TO_MERGE)
        return method(layer, *arguments, **options)

    return checked
