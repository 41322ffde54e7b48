"""Stepping in before a call that would write to weights in read-only memory on a GPU.

Such a write ends the process's use of the GPU, with an error that names no cause.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shmtensor._models.torch import private_nn

Rescue = Callable[[list[Tensor]], object]

_rescues: list[Rescue] = []


def rescue_with(rescue: Rescue) -> None:
    """Have `rescue` called first, with the tensors on GPUs that are about to be written.

    It gives private memory to those that it answers for, and leaves the others alone.
    """
    if rescue not in _rescues:
        _rescues.append(rescue)
    guard()


@functools.cache
def guard() -> None:
    """Step in from now on, in the whole process."""
    register_optimizer_step_pre_hook(private_nn.never_compiled(_before_step))


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A closure has yet to make the gradients, so a parameter that could get one counts too."""
    writes_all = isinstance(optimizer, torch.optim.LBFGS)  # it adds zeros to the frozen ones
    trained = [
        each
        for group in optimizer.param_groups
        for each in group["params"]
        if each.is_cuda and (writes_all or each.requires_grad or each.grad is not None)
    ]
    for rescue in _rescues:
        rescue(trained)
