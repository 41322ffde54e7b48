"""A trainer's tensors as an entry's followers have them, with or without PEFT's adapters.

Each PEFT layer goes one of two ways. If the entry has tensors under the layer's own names, its
followers are PEFT models too, and the layer is *served* as it is. Otherwise they run the base
model, and need the weights that give the layer's output with no adapter.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from shmtensor._frameworks.torch.subclasses import is_subclass
from shmtensor._models.torch import adapter_settings, modules, private_nn
from shmtensor._models.torch.adapter_settings import active, bare_name, is_switch, is_tuner
from shmtensor._models.torch.modules import Model
from shmtensor.errors import InvalidRequestError

Gather = Callable[[Tensor], Tensor]  # gives the whole of a tensor that may be sharded

_BASES = ("base_layer", "original_module", "token_adapter.base_layer")
_SERVE_ADAPTERS = "publish the model with its adapters, using put_module(), and update that"


@dataclass(frozen=True, eq=False)
class Weight:
    """One of the module's tensors, under the name that an entry would have for it."""

    name: str
    tensor: Tensor
    is_persistent: bool = True
    is_idle: bool = False  # whether it belongs to an adapter that is not active
    layer: Any = None  # a PEFT layer whose adapters must be merged into it
    path: str = ""  # and where it is in that layer


class Merged(NamedTuple):
    """A whole weight without its layer's adapters, and with those that are active."""

    base: Tensor
    result: Tensor


@dataclass
class Survey:
    """A model's `weights`, for an entry with these bare `names`."""

    names: Collection[str]
    weights: list[Weight] = field(default_factory=list)
    served: dict[str, Any] = field(default_factory=dict)  # layers, by their bare prefix

    @classmethod
    def of(cls, model: Model, names: Collection[str]) -> "Survey":
        survey = cls(names)
        for prefix, root in modules.roots("", model):
            survey._visit(prefix, root)
        return survey

    def _visit(self, prefix: str, module: Any) -> None:
        inner = private_nn.wrapped_module(module)
        if inner is not None:
            self._visit(prefix, inner)
        elif is_tuner(module) or is_switch(module):
            self._visit_layer(bare_name(prefix), module)
        else:
            for name, slot in modules.slots_of({prefix: module}).items():
                is_persistent = private_nn.is_persistent(module, slot.attribute)
                self.weights.append(Weight(bare_name(name), slot.tensor, is_persistent))
            for name, child in private_nn.children(module):
                self._visit(f"{prefix}{name}.", child)

    def _visit_layer(self, prefix: str, layer: Any) -> None:
        own = list(self._as_served(prefix, layer))
        if any(weight.name in self.names for weight in own):
            self.weights += own
            self.served[prefix] = layer
        elif is_switch(layer):
            self._visit(prefix, _chosen(layer))
        elif any(active(each) or each.merged for each in _tuners(layer)):
            _refuse_to_merge(prefix, layer)
            self.weights += _merged_weights(prefix, layer)
        else:
            self._visit(prefix, layer.get_base_layer())

    def _as_served(self, prefix: str, layer: Any) -> Iterator[Weight]:
        """The layer's tensors under its own names, or else under those of an adapter's file."""
        running = set(active(layer))
        idle = adapter_settings.adapters_of(layer) - running
        for path, slot in modules.slots(layer).items():
            first, *steps = bare_name(path).split(".")
            name = prefix + bare_name(path)
            in_file = ".".join([prefix + first, *(step for step in steps if step not in running)])
            if first == "lora_magnitude_vector":
                in_file = in_file.removesuffix(".weight")
            if name not in self.names and in_file in self.names:
                name = in_file
            is_persistent = private_nn.is_persistent(slot.owner, slot.attribute)
            yield Weight(name, slot.tensor, is_persistent, not idle.isdisjoint(steps))

    def has_no_base(self, lacking: Collection[str]) -> bool:
        """Whether the entry holds just adapters, as their file does, and no model to bind."""
        for prefix in self.served:
            bases = tuple(f"{prefix}{base}." for base in _BASES)
            if any(name.startswith(bases) for name in lacking) and not any(
                name.startswith(bases) and name.endswith(".weight") and "lora_" not in name
                for name in self.names
            ):
                return True
        return False

    def agreed_settings(self, notes: Mapping[str, str], has_base: bool) -> dict[str, Any]:
        """The settings to record for the served layers. Raises if they are not the entry's."""
        recorded = adapter_settings.in_notes(notes)
        for prefix, layer in self.served.items():
            own = adapter_settings.of_layer(layer)
            if not has_base:
                del own["merged adapters"]
            # An entry from `put` records nothing. Its followers are as PEFT builds them.
            usual: adapter_settings.Settings = {"merged adapters": []}
            if layer.disable_adapters:
                usual["active adapters"] = layer.active_adapters
            problem = adapter_settings.difference(prefix, own, recorded.get(prefix, usual))
            if problem:
                raise InvalidRequestError(
                    f"{problem}, and an update cannot change that in a follower; give the trainer "
                    "the entry's settings, or publish it with put_module() and set its followers "
                    "up in the same way"
                )
            recorded.setdefault(prefix, own)
        return recorded


def _tuners(layer: nn.Module) -> list[Any]:
    """The layer, and those within it. Some kinds have a second one as their base."""
    return [each for each in layer.modules() if is_tuner(each)]


def _chosen(switch: Any) -> Any:
    """The module that a switch runs."""
    if hasattr(switch, "token_adapter"):
        return switch.token_adapter
    running = active(switch)
    return switch.modules_to_save[running[0]] if running else switch.original_module


def _merged_weights(prefix: str, layer: Any) -> Iterator[Weight]:
    """The tensors of the layer's base, under the names that they have with no adapter."""
    for weight in Survey.of(layer.get_base_layer(), ()).weights:
        if is_subclass(weight.tensor) and not hasattr(weight.tensor, "full_tensor"):
            raise InvalidRequestError(
                f"cannot merge an adapter into {prefix}{weight.name}, which is quantized; "
                + _SERVE_ADAPTERS
            )
        name = prefix + weight.name
        yield Weight(name, weight.tensor, weight.is_persistent, layer=layer, path=weight.name)


def _refuse_to_merge(prefix: str, layer: Any) -> None:
    """Refuse the layers that PEFT merges with no error, but into something else."""
    base = layer.get_base_layer()
    running = active(layer)
    if parametrize.is_parametrized(base) or any(private_nn.weight_hooks(base)):
        cause = "its weight is computed from other tensors before each forward"
    elif len(running) > 1 and any(name in getattr(layer, "lora_variant", ()) for name in running):
        cause = "a variant of LoRA, such as DoRA, is active beside another adapter"
    else:
        return
    raise _unmergeable(prefix, cause)


def _unmergeable(name: str, cause: object) -> InvalidRequestError:
    return InvalidRequestError(
        f"cannot merge the adapters of {name.removesuffix('.')}: {cause}; {_SERVE_ADAPTERS}"
    )


class Merger:
    """Merges adapters into copies of their layers. Only the last layer's copy stays in memory."""

    def __init__(self, weights: Collection[Weight], gather: Gather) -> None:
        self._gather = gather
        self._by_layer: dict[int, list[Weight]] = {}
        for weight in weights:
            self._by_layer.setdefault(id(weight.layer), []).append(weight)
        self._last: dict[Weight, Merged] = {}

    def value(self, weight: Weight) -> Tensor:
        """The whole tensor that a follower needs."""
        return self._gather(weight.tensor) if weight.layer is None else self.merged(weight).result

    def merged(self, weight: Weight) -> Merged:
        if weight not in self._last:
            self._last.clear()
            whole = {
                id(each): nn.Parameter(self._gather(each).detach().clone(), False)
                for each in weight.layer.parameters()
            }
            try:
                with torch.no_grad(), torch.autocast(weight.tensor.device.type, enabled=False):
                    twin = copy.deepcopy(weight.layer, whole)
                    self._last = _merge(twin, self._by_layer[id(weight.layer)])
            except (AssertionError, NotImplementedError, RuntimeError, ValueError) as error:
                raise _unmergeable(weight.name, repr(error)) from error
        return self._last[weight]


def _merge(twin: Any, weights: Collection[Weight]) -> dict[Weight, Merged]:
    def read() -> list[Tensor]:
        return [attrgetter(weight.path)(twin.get_base_layer()).detach() for weight in weights]

    before = [each.clone() for each in read()]
    if twin.merged:
        for each in _tuners(twin):
            if each.merged:
                each.unmerge()
        bases = read()
        results = bases if twin.disable_adapters else before
    else:
        for each in _tuners(twin):
            if active(each) and not each.merged:
                each.merge()
        bases = before
        results = read()
    return dict(zip(weights, map(Merged, bases, results), strict=True))
