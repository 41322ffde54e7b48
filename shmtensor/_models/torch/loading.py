"""The last step of binding: give a model its extra state, and run its own loading code.

The model has its new weights by then, and loads its own state dict. So each hook and override runs
as in any `load_state_dict`, while the copying of each weight onto itself is left out.
"""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from shmtensor._models.torch import extra_state, hooks, modules, private_nn, skeletons
from shmtensor._models.torch.modules import Model
from shmtensor._os.threads import programs_signals
from shmtensor.errors import InvalidRequestError, ShmTensorError


def has_own_code(model: Model) -> bool:
    """Whether `run` has anything to do."""
    roots = (root for _, root in modules.roots("", model))
    return any(map(hooks.has_own_code, roots)) or bool(
        extra_state.takers(modules.submodules(model))
    )


def run(model: Model, states: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the weights that the code has replaced by equal copies, to be put back."""
    bound = modules.named_tensors(model)
    shared = aliases(bound)
    places = {name: hooks.identity(tensor) for name, tensor in bound.items()}
    try:
        with programs_signals(), skeletons.empty_parameters(False), hooks.unwritten(bound.items()):
            for key, module in extra_state.takers(modules.submodules(model)).items():
                # A copy, since the module may write to it, or keep it past this version.
                module.set_extra_state(copy.deepcopy(states[key]))
            for prefix, root in modules.roots("", model):
                if hooks.has_own_code(root):
                    root.load_state_dict(hooks.saved_by(prefix, root))
    except ShmTensorError:
        raise
    except Exception as error:
        raise InvalidRequestError(f"the module's own loading code raised {error!r}") from error
    copied = {}
    for name, (owner, attribute, tensor, is_parameter) in modules.slots(model).items():
        if name not in shared or hooks.identity(tensor) == places[name]:
            continue
        if hooks.have_same_values(tensor.detach(), shared[name]):
            copied[name] = shared[name]
        elif is_parameter or private_nn.is_persistent(owner, attribute):
            raise InvalidRequestError(hooks.CHANGES_WEIGHTS.format(name))
    return copied


def aliases(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Tensors that stay on this memory when the parameters are pointed elsewhere. Ties hold."""
    detached = {id(tensor): tensor.detach() for tensor in tensors.values()}
    return {name: detached[id(tensor)] for name, tensor in tensors.items()}


class Snapshot:
    """A model before binding. Its own code may fail half way, and must then be undone."""

    def __init__(self, parts: dict[str, nn.Module]) -> None:
        slots = modules.slots_of(parts)
        self.tensors = aliases({name: slot.tensor for name, slot in slots.items()})
        self._attributes = [(module, dict(vars(module))) for module in parts.values()]
        self._states = {}
        for key, module in extra_state.takers(parts).items():
            with contextlib.suppress(Exception):  # one that was never loaded may have none yet
                self._states[key] = copy.deepcopy(module.get_extra_state())

    def replay(self, model: Model) -> None:
        """Only the model's own code can undo what it has changed inside other objects."""
        with contextlib.suppress(ShmTensorError):
            run(model, self._states)

    def restore_attributes(self) -> None:
        for module, attributes in self._attributes:
            vars(module).update(attributes)
            for key in vars(module).keys() - attributes.keys():
                del vars(module)[key]
