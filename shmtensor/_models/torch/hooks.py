"""A model's own code for saving and loading: state-dict hooks, load hooks and overridden methods.

An entry holds weights as they are in memory, and all processes share them. So such code may derive
whatever it likes from the weights, but is refused if it changes them, or saves something else.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shmtensor._frameworks.torch.subclasses import is_subclass
from shmtensor._models.torch import modules, private_nn
from shmtensor._tree.needs import is_extra_state, listing
from shmtensor.errors import InvalidRequestError

# The code of these libraries only converts between a file's layout and the one in memory.
_CONVERTING = {"torch", "torchao", "optimum", "transformers", "diffusers", "peft"}

CHANGES_WEIGHTS = (
    "the module's load hooks or set_extra_state() change {}, which all processes share; have them "
    "assign their results to plain attributes or to buffers that are not persistent, or convert "
    "the checkpoint before load_state_dict()"
)


def has_own_saving(root: nn.Module) -> bool:
    return any(map(_is_own, private_nn.saving_code(root)))


def has_own_code(root: nn.Module) -> bool:
    return has_own_saving(root) or any(map(_is_own, private_nn.loading_code(root)))


def _is_own(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__module__", "")).partition(".")[0] not in _CONVERTING


def saved_by(prefix: str, root: nn.Module) -> dict[str, Any]:
    """The module's state dict. Raises if that has anything but its weights and its extra state."""
    state = root.state_dict(keep_vars=True)
    if has_own_saving(root):
        weights = set(map(identity, modules.named_tensors(root).values()))
        others = [
            prefix + key
            for key, value in state.items()
            if not (is_extra_state(key) or (torch.is_tensor(value) and identity(value) in weights))
        ]
        if others:
            raise InvalidRequestError(
                f"the module's state-dict hooks add or change {listing(others)}, which an entry "
                "would not hold; use a buffer, or get_extra_state() and set_extra_state()"
            )
    return state


def identity(tensor: Tensor) -> object:
    """Equal for two tensors that read the same memory in the same way."""
    if not _has_memory(tensor):
        return id(tensor)
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _has_memory(tensor: Tensor) -> bool:
    is_special = is_subclass(tensor) or tensor.is_meta or tensor.is_nested
    return tensor.layout == torch.strided and not is_special and tensor.numel() > 0


def have_same_values(first: Tensor, second: Tensor) -> bool:
    if identity(first) == identity(second):
        return True
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if is_subclass(first) or is_subclass(second):
        return False
    return torch.allclose(first.to_dense(), second.to_dense(), rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def unwritten(weights: Iterable[tuple[str, Tensor]]) -> Iterator[None]:
    """Inside, a write to one of these is left out if it would change nothing, and else raises.

    It must be stopped before it happens, since on a GPU it would reach every process.
    """
    names = {_memory(tensor): name for name, tensor in weights}

    def intercept(written: list[Tensor], run: Callable[..., Any], is_copy_of: object) -> Any:
        target = next((each for each in written if _memory(each) in names), None)
        if target is None:
            return run()
        if isinstance(is_copy_of, Tensor) and have_same_values(target, is_copy_of):
            return target
        if len(written) == 1:
            trial = target.clone()
            run(target, trial)
            if have_same_values(target, trial):
                return target
        raise InvalidRequestError(CHANGES_WEIGHTS.format(names[_memory(target)]))

    with torch.no_grad(), private_nn.InterceptedWrites(intercept):
        yield


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if _has_memory(tensor) else id(tensor)
