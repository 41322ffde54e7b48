"""The tensors that the option `dtype` leaves alone, because they need their precision.

Most floating buffers must be cast with the parameters: a mean or a table that is added to the
activations would turn those into float32, which the next layer refuses. The exceptions are scales
that a formula has made, such as rotary frequencies, noise schedules and positions. Their error is
multiplied by a position or a step, or their neighbours become equal.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shmtensor._frameworks.torch import tensors
from shmtensor._frameworks.torch.subclasses import is_subclass
from shmtensor._models.torch import modules
from shmtensor._models.torch.modules import Model
from shmtensor._models.torch.stored_notes import read_note

NOTE = "precise"
_FREQUENCIES = re.compile(r"freq|theta|timescale")
_INVERSE_FREQUENCIES = re.compile(r"inv_freq\w*$")
_SHORTEST_SCALE = 8  # fewer values may be in order by chance


def notes(model: Model) -> dict[str, str]:
    """What `spared` needs to know of a model, so that its entry can be cast without it."""
    slots = modules.slots(model)
    buffers = {name: slot for name, slot in slots.items() if not slot.is_parameter}
    scales = [name for name, slot in buffers.items() if _is_scale(slot.attribute, slot.tensor)]
    found = {"scales": scales, "float16": [], "bfloat16": []}
    # transformers and diffusers list the layers that their own loads leave in float32.
    for prefix, module in modules.submodules(model).items():
        usual = list(getattr(module, "_keep_in_fp32_modules", None) or ())
        strict = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
        if type(module).__module__.startswith("diffusers."):
            strict = usual
        for dtype, layers in (("float16", usual + strict), ("bfloat16", strict)):
            if layers:
                listed = re.compile(rf"(^|\.)({'|'.join(layers)})($|\.)")
                inside = (name for name in slots if name.startswith(prefix))
                found[dtype] += [name for name in inside if listed.search(name[len(prefix) :])]
    return {NOTE: json.dumps(found)} if any(found.values()) else {}


def spared(named: Mapping[Any, Any], notes: Mapping[str, str], dtype: torch.dtype) -> set[Any]:
    """The names of the tensors that a cast to `dtype` must leave as they are."""
    noted = read_note(notes, NOTE, dict[str, list[str]])
    layers = set(noted.get(tensors.dtype_name(dtype), ()))
    scales = set(noted.get("scales", ()))
    found = set()
    for name, tensor in named.items():
        if not _is_plain_float(tensor) or tensor.itemsize <= dtype.itemsize:
            continue
        is_scale = name in scales or _INVERSE_FREQUENCIES.search(str(name))
        if name in layers or (is_scale and not _survives(tensor, dtype)):
            found.add(name)
    tied = {id(named[name]) for name in found}
    return {name for name, tensor in named.items() if id(tensor) in tied}


def _is_plain_float(value: object) -> bool:
    if not isinstance(value, Tensor) or is_subclass(value) or value.is_meta:
        return False
    return value.layout == torch.strided and value.dtype in (torch.float32, torch.float64)


def _is_scale(attribute: str, buffer: Tensor) -> bool:
    """Whether it is one row of frequencies, or of values that only rise or only fall."""
    if not _is_plain_float(buffer) or buffer.is_nested or buffer.squeeze().dim() != 1:
        return False
    if _FREQUENCIES.search(attribute):
        return True
    steps = buffer.detach().flatten().diff()
    return buffer.numel() >= _SHORTEST_SCALE and bool((steps > 0).all() or (steps < 0).all())


def _survives(tensor: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
