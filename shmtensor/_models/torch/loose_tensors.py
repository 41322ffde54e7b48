"""The tensors that modules keep outside their parameters and buffers."""

import gc
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from shmtensor._models.torch import private_nn

# A hook or an attribute can lead to a whole application, so the search of other objects is bounded.
_MAX_DEPTH = 8
_MAX_SEARCHED = 50_000
_OPAQUE = (str, bytes, int, float, type(None), type, ModuleType, CodeType)


class Attribute(NamedTuple):
    """An attribute of a module that is no parameter, buffer or submodule."""

    prefix: str
    module: nn.Module
    key: str
    value: Any

    @property
    def name(self) -> str:
        return self.prefix + self.key


class HeldTensor(NamedTuple):
    """A tensor, and the attribute through which a module reaches it."""

    attribute: Attribute
    tensor: Tensor
    # True inside anything but plain lists, tuples, dicts and modules, such as a closure. We cannot
    # put another tensor in its place there, and a twin would share it with its model.
    is_hidden: bool
    is_array: bool  # whether the module has only a NumPy array over the tensor


def find(parts: Mapping[str, nn.Module]) -> list[HeldTensor]:
    """Search the attributes of these modules, breadth first, for tensors and arrays over them."""
    queue = deque(
        (Attribute(prefix, module, key, value), value, 0)
        for prefix, module in parts.items()
        for key, value in private_nn.plain_attributes(module).items()
    )
    found = []
    own = set(map(id, parts.values()))
    seen: dict[tuple[int, bool], object] = {}
    while queue:
        attribute, value, depth = queue.popleft()  # `depth` counts from the first other object
        inner = value
        while isinstance(inner, np.ndarray):
            inner = inner.base
        if isinstance(inner, Tensor):
            found.append(HeldTensor(attribute, inner, depth > 0, inner is not value))
        elif id(value) not in own and (id(value), depth > 0) not in seen:
            if type(value) is not tuple:  # each attribute that has this tuple needs a new one
                seen[id(value), depth > 0] = value
            places = None if depth else _places(value)
            if places is not None:
                items = places.values() if isinstance(places, dict) else places
                queue += [(attribute, item, 0) for item in items if not isinstance(item, _OPAQUE)]
            elif depth < _MAX_DEPTH and len(seen) < _MAX_SEARCHED:
                queue += [(attribute, item, depth + 1) for item in _referents(value)]
    return found


def _places(value: Any) -> Any:
    """The list, tuple or dict that has a plain container's items. None for any other value."""
    if type(value) in (list, tuple, dict, OrderedDict):
        return value
    return vars(value) if isinstance(value, nn.Module) else None


def _referents(value: object) -> list[object]:
    """The objects that `value` refers to, which might lead to a tensor."""
    items: Iterable[object] = gc.get_referents(value)
    if isinstance(value, FunctionType):  # whose globals would lead everywhere
        items = value.__closure__, value.__defaults__, value.__kwdefaults__
    return [item for item in items if not issubclass(type(item), _OPAQUE)]


def replace(
    parts: Mapping[str, nn.Module], held: list[HeldTensor], new: Mapping[int, Tensor]
) -> None:
    """Put the `new` tensors, which are keyed by the old ones' ids, in the plain containers."""
    done = set(map(id, parts.values()))
    changed = (each for each in held if id(each.tensor) in new and not each.is_hidden)
    for attribute in {each.attribute.name: each.attribute for each in changed}.values():
        value = _replaced(attribute.value, new, done)
        private_nn.set_plain_attribute(attribute.module, attribute.key, value)


def _replaced(value: Any, new: Mapping[int, Tensor], done: set[int]) -> Any:
    """The value with its tensors replaced: in place, unless it is a tensor or a tuple."""
    if isinstance(value, Tensor):
        return new.get(id(value), value)
    if type(value) is tuple:
        return tuple(_replaced(item, new, done) for item in value)
    places = _places(value)
    if places is not None and id(value) not in done:
        done.add(id(value))
        for key, item in list(places.items() if isinstance(places, dict) else enumerate(places)):
            places[key] = _replaced(item, new, done)
    return value
