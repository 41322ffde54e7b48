"""Skeletons: modules that are built with their parameters on the meta device."""

import contextlib
import threading
from collections.abc import Iterator

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shmtensor._models.torch import modules, private_nn, views
from shmtensor._models.torch.modules import Model, slots, submodules
from shmtensor.errors import InvalidRequestError

_emptying = threading.local()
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


def take_habits(model: Model, taken: dict[str, list[str]]) -> None:
    """Give a skeleton the `habits` of the model that was published."""
    training = set(taken["training"])
    learning = set(taken["requires_grad"])
    for key, module in submodules(model).items():
        module.training = key in training
    for name, slot in slots(model).items():
        if slot.is_parameter:
            slot.tensor.requires_grad_(name in learning)


def computed_buffers(model: Model) -> dict[str, Tensor]:
    """Copies of the buffers that no checkpoint holds, and that the model's own code has filled."""
    return {
        name: tensor.clone()
        for name, (owner, attribute, tensor, is_parameter) in slots(model).items()
        if not (is_parameter or tensor.is_meta or private_nn.is_persistent(owner, attribute))
    }


def refuse_extra_state(model: Model) -> None:
    """Raise if a module has state beyond its tensors, which only a real load gives it."""
    stateful = [
        f"{prefix}_extra_state"
        for prefix, module in submodules(model).items()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    ]
    if stateful:
        raise InvalidRequestError(
            f"a skeleton would lack {modules.listing(stateful)}, which an entry does not hold; use "
            "get_or_create_module() without skeleton=, so that each caller loads its own"
        )
