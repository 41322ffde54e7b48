"""Changing a skeleton so that it fits a portrait.

The portrait comes from a manifest, so it is never trusted with code. It can give plain data and
tensors, and point at what the skeleton has. An object that it asks for must be of the class that
the skeleton has in that place, or of one that only holds data. Nothing is imported.
"""

import enum
import json
import re
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch

from shmtensor._frameworks.torch import tensors
from shmtensor._models.torch import portraits
from shmtensor._models.torch.portraits import CONTAINERS, ITEMS, Mismatch, Place, Portrait, Trait
from shmtensor._tree import allowed

# transformers records in these how it has renamed and fused a checkpoint's weights, and
# `save_pretrained` undoes that. They hold patterns and numbers.
_CONVERSIONS = ("transformers.core_model_loading", ("WeightTransform", "ConversionOps"))
_FACTORIES = {allowed.name_of(kind): kind for kind in (list, set, dict, int, float)}
_ABSENT = Trait("absent")


def mend(present: Portrait, wanted: Trait, contents: Mapping[str, bytes]) -> Any:
    """The model of `present`, as `wanted` describes it. Raises `Mismatch` if it cannot be.

    Modules and weights are changed in place. Any other object is replaced by a changed copy, since
    the program may have given it to other models too, as it does a config.
    """
    return _Mender(present, contents).mended(wanted, present.root, ())


class _Mender:
    def __init__(self, present: Portrait, contents: Mapping[str, bytes]) -> None:
        self._objects = present.objects
        self._contents = contents
        self._new: dict[Place, Any] = {}

    def mended(self, wanted: Trait, present: Trait, place: Place) -> Any:
        """The object for this place: the one that is there, if it will do."""
        if wanted.kind == "same":
            home = tuple(json.loads(wanted.text))
            if home not in self._new and home not in self._objects:
                raise _mismatch(place)
            return self._new.get(home, self._objects.get(home))
        old = self._objects.get(place)
        is_alike = (wanted.kind, wanted.text) == (present.kind, present.text)
        if wanted.kind in ("module", "weight") and not is_alike:
            raise _mismatch(place)
        parts = {
            step: self.mended(part, present.parts.get(step, _ABSENT), (*place, step))
            for step, part in wanted.parts.items()
        }
        changed = {
            step: part
            for step, part in parts.items()
            if step not in present.parts or part is not self._objects[*place, step]
        }
        gone = present.parts.keys() - parts.keys()
        if is_alike and not changed and not gone:
            return old
        if is_alike and wanted.kind in ("module", "weight"):
            for step in {"<hooks>", "<class>"} & {*changed, *gone}:
                raise _mismatch((*place, step))
            vars(old).update(changed)
            for step in gone:
                del vars(old)[step]
            return old
        try:
            if wanted.kind == "object":
                self._new[place] = _object(wanted.text, old if is_alike else None, parts, gone)
            else:
                self._new[place] = self._value(wanted, parts)
        except (LookupError, TypeError, ValueError, RuntimeError):
            raise _mismatch(place) from None
        return self._new[place]

    def _value(self, wanted: Trait, parts: dict[str, Any]) -> Any:
        kind = wanted.kind
        if kind == "keyed":
            return parts
        if kind in CONTAINERS:
            return CONTAINERS[kind](parts.values())
        if kind == "code":
            return _FACTORIES[wanted.text]  # of a defaultdict
        if kind in ("bytes", "array", "scalar", "tensor"):
            return _from_bytes(kind, json.loads(wanted.text), self._contents[wanted.text], parts)
        is_long = wanted.text.startswith("#")
        return _from_json(kind, json.loads(self._contents[wanted.text] if is_long else wanted.text))


def _mismatch(place: Place) -> Mismatch:
    return Mismatch(
        f"{portraits.spelled(place)} is different after a load, in a way that an entry cannot hold"
    )


def _from_json(kind: str, value: Any) -> Any:
    match kind:
        case "atom":
            return value
        case "dtype":
            return tensors.DTYPES[value.removeprefix("torch.")]
        case "device":
            return torch.device(value)
        case "PosixPath":
            return PosixPath(value)
        case "pattern":
            return re.compile(*value)
        case "enum":
            found = portraits.imported(*value[:2])
            if isinstance(found, enum.EnumType):
                return found.__members__[value[2]]
    return CONTAINERS[kind.removeprefix("flat ")](value)


def _from_bytes(kind: str, form: list[Any], data: bytes, marks: dict[str, Any]) -> Any:
    if kind == "bytes":
        return data
    if kind != "tensor":
        array = np.frombuffer(data, form[0]).reshape(form[1]).copy()
        return array if kind == "array" else array[()]
    name, shape, strides, device, requires_grad = form[:5]
    if device not in ("cpu", "meta"):
        raise LookupError(device)
    tensor = torch.empty_strided(shape, strides, dtype=tensors.DTYPES[name], device=device)
    if data:
        tensor.copy_(torch.frombuffer(bytearray(data), dtype=tensor.dtype).view(shape))
    vars(tensor).update(marks)
    return tensor.requires_grad_(requires_grad)


def _object(name: str, old: object, parts: dict[str, Any], gone: set[str]) -> Any:
    """An object with these attributes, made without running any code of its class."""
    kind = _data_class(name) if old is None else type(old)
    if hasattr(kind, "__del__") or not portraits.is_transparent(kind):
        raise LookupError(name)
    base: Any = next(each for each in (dict, types.SimpleNamespace, object) if each in kind.__mro__)
    new = base.__new__(kind)
    slots = portraits.slots_of(kind)
    state = parts if old is None else portraits.attributes_of(old) | parts
    for step, value in state.items():
        if step == ITEMS:
            mapping: Any = OrderedDict if isinstance(new, OrderedDict) else dict
            for key, item in value.items():
                mapping.__setitem__(new, key, item)
        elif step in slots and step not in gone:
            slots[step].__set__(new, value)
        elif step not in gone:
            vars(new)[step] = value
    return new


def _data_class(name: str) -> type:
    """The class of this name, if a manifest may ask for one of its objects."""
    known: list[type] = [OrderedDict, defaultdict, types.SimpleNamespace]
    module, bases = _CONVERSIONS
    for base in filter(None, (portraits.imported(module, each) for each in bases)):
        known += _family(base)
    return allowed.find(name) or {allowed.name_of(kind): kind for kind in known}[name]


def _family(kind: Any) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
