"""What a PEFT layer computes with beside its tensors, such as a LoRA's scaling.

A model's settings are its own, so no entry can change them. An entry that has adapters records
the publisher's in a note, and a trainer or a follower whose settings differ is refused.
"""

import json
import re
import sys
from collections.abc import Mapping
from typing import Any

from shmtensor._models.torch import modules, private_nn
from shmtensor._models.torch.modules import Model
from shmtensor._models.torch.stored_notes import read_note
from shmtensor.errors import InvalidRequestError

NOTE = "adapters"

Settings = dict[str, Any]

_ADDED_BY_WRAPPERS = re.compile(r"(?<![^.])(base_model\.model|_fsdp_wrapped_module)\.")
_PART_OF_SCALING = ("lora_alpha", "use_rslora")
_PLAIN = (bool, int, float, str)


def is_tuner(module: object) -> bool:
    """Whether it is a layer that adds adapters to its `base_layer`."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return isinstance(module, getattr(tuners, "BaseTunerLayer", ()))


def is_switch(module: object) -> bool:
    """Whether it runs an adapter's own copy of a module, as for `modules_to_save`."""
    wrappers = sys.modules.get("peft.utils.other")
    return isinstance(module, getattr(wrappers, "AuxiliaryTrainingWrapper", ()))


def bare_name(name: str) -> str:
    """A name as it would be with no wrapper, such as a PeftModel, around the model."""
    return _ADDED_BY_WRAPPERS.sub("", private_nn.unwrapped_name(name))


def adapters_of(layer: Any) -> set[str]:
    """The names of all the layer's adapters."""
    found: set[str] = set()
    for path in layer.adapter_layer_names:
        holder = layer
        for step in path.split("."):
            holder = getattr(holder, step, {})
        found.update(holder.keys())
    return found


def active(layer: Any) -> list[str]:
    """The adapters that take part in the layer's forward."""
    if layer.disable_adapters:
        return []
    own = adapters_of(layer)
    return [name for name in layer.merged_adapters or layer.active_adapters if name in own]


def of_layer(layer: Any) -> Settings:
    """PEFT holds each of a layer's options in a dict, by the adapter's name."""
    found: Settings = {
        "active adapters": active(layer),
        "merged adapters": list(layer.merged_adapters),
    }
    options = {key: value for key, value in vars(layer).items() if type(value) is dict}
    for name in sorted(adapters_of(layer)):
        for option, values in options.items():
            value = values.get(name)
            items = value if type(value) is list else [value]
            if option not in _PART_OF_SCALING and all(type(item) in _PLAIN for item in items):
                found[f"{option} of {name!r}"] = value
        variant = options.get("lora_variant", {}).get(name)
        found[f"variant of {name!r}"] = None if variant is None else type(variant).__name__
    return found


def is_idle(settings: Settings, adapter: str) -> bool:
    """Whether a layer with these settings has such an adapter, and does not run it."""
    return f"variant of {adapter!r}" in settings and adapter not in settings["active adapters"]


def of_model(model: Model) -> dict[str, Settings]:
    return {
        bare_name(prefix): of_layer(part)
        for prefix, part in modules.submodules(model).items()
        if is_tuner(part) or is_switch(part)
    }


def notes(model: Model) -> dict[str, str]:
    """What to record when the model is published. Nothing, if it has no adapters."""
    found = of_model(model)
    return {NOTE: json.dumps(found)} if found else {}


def in_notes(recorded: Mapping[str, str]) -> dict[str, Settings]:
    return read_note(recorded, NOTE, dict[str, Settings])


def difference(prefix: str, own: Settings, recorded: Settings) -> str | None:
    """The first setting that both have, and in which they differ, in words."""
    for key, value in own.items():
        if recorded.get(key, value) != value:
            hint = ", which comes from lora_alpha" if key.startswith("scaling") else ""
            layer = modules.listing([prefix.removesuffix(".")])
            return (
                f"{layer} differs in the {key}{hint}: {value} in the module, and "
                f"{recorded[key]!r:.80} in the entry"
            )
    return None


def check(model: Model, recorded: Mapping[str, str]) -> None:
    """Raise if the model would compute something else with the tensors of an entry."""
    if NOTE not in recorded:
        return
    layers = in_notes(recorded)
    for prefix, own in of_model(model).items():
        del own["active adapters"]  # a server may choose among them
        problem = difference(prefix, own, layers.get(prefix, {}))
        if problem:
            raise InvalidRequestError(
                f"{problem}; build the module with the publisher's PEFT config, and merge its "
                "adapters only if the publisher has"
            )
