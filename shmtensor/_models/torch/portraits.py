"""A model's portrait: all of it but its weights' values, as a tree of text.

Two models with equal portraits have the same classes, attributes and hooks all the way down, and
the same objects are shared within each. A portrait has no addresses, so it means the same in every
process. It leaves out the modes and the `requires_grad` flags, which are a model's `habits`.
"""

import enum
import functools
import hashlib
import json
import logging
import marshal
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PosixPath
from typing import Any, Generic

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shmtensor._frameworks.torch import private, tensors
from shmtensor._frameworks.torch.subclasses import is_subclass
from shmtensor._identity.libraries import is_library
from shmtensor._models.torch import modules, private_nn, views
from shmtensor._tree.allowed import name_of

Place = tuple[str, ...]  # the steps from the root of a portrait to one of its nodes
Read = Callable[[], memoryview]

CONTAINERS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, dict, torch.Size)
}
ITEMS = "<items>"  # the part of a dict's subclass that has what is in the dict
_ATOMS = (type(None), bool, int, float, str)
# What these hold says who is using a model just now, and nothing of what it computes.
_STATELESS = (
    *(type(threading.Lock()), type(threading.RLock()), threading.local),
    *(logging.Logger, RemovableHandle),
)
_TRANSPARENT = {object, dict, OrderedDict, defaultdict, types.SimpleNamespace, Generic}
_HOOK_REGISTRIES = [name for name in vars(nn.Module()) if "_hooks" in name]
_REGISTRIES = ("_parameters", "_buffers", "_modules")
# transformers keeps a `hash()` of text under this name, which is another in each process.
_PER_PROCESS = "_original_object_hash"
_LONG = 256  # characters, above which a node has only a digest
_MAX_NODES = 1_000_000
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8
# By name. A cache of classes would keep a parametrized module alive, since its class refers to it.
_is_library = functools.lru_cache(1024)(is_library)


class Mismatch(Exception):
    """A skeleton cannot be made into the loaded model. The message says where."""


class Trait(msgspec.Struct, array_like=True, omit_defaults=True):
    """One object. Its `kind` says how to read its `text`, and `parts` has what it refers to."""

    kind: str
    text: str = ""
    parts: dict[str, "Trait"] = {}

    def walk(self, place: Place = ()) -> Iterator[tuple[Place, "Trait"]]:
        yield place, self
        for step, part in self.parts.items():
            yield from part.walk((*place, step))


def spelled(place: Place) -> str:
    """As a user would write it, such as `encoder.0.temperature`."""
    name = ".".join(step for step in place if step not in (*_REGISTRIES, ITEMS))
    return re.sub(r"\.<(state|function|defaults)>.*|(?<=<hooks>).*", "", name) or "the model"


class Portrait:
    """`root` describes the model, and `objects` has the object that each node stands for."""

    def __init__(self, model: Any) -> None:
        self.objects: dict[Place, Any] = {}
        self.contents: dict[str, Read] = {}  # by the text that has their digest
        self._weights = modules.named_tensors(model)
        self._weight_ids = set(map(id, self._weights.values()))
        self._index = views.WeightIndex(self._weights)
        self._homes: dict[int, Place] = {}  # by an object's id, the one place that describes it
        self._storages: dict[int, Place] = {}
        try:
            self._settle(model, ())
            self._registered = set(self._homes)
            self.root = self._node(model, ())
        except RecursionError:
            raise Mismatch("the model's attributes are nested too deeply to compare") from None

    def _settle(self, value: Any, place: Place) -> None:
        """Modules and weights are described where they are registered, whatever else has them."""
        if isinstance(value, nn.Module | Tensor):
            if self._homes.setdefault(id(value), place) is place and isinstance(value, nn.Module):
                for registry in _REGISTRIES:
                    self._settle(vars(value).get(registry), (*place, registry))
        elif type(value) in (list, tuple):
            for index, item in enumerate(value):
                self._settle(item, (*place, str(index)))
        elif type(value) is dict and all(type(key) is str for key in value):
            for key, item in value.items():
                self._settle(item, (*place, key))

    def _node(self, value: Any, place: Place) -> Trait:
        self.objects[place] = value  # which also keeps its id from being used again
        if len(self.objects) > _MAX_NODES:
            raise Mismatch(f"{spelled(place[:4])} leads to too many objects to compare")
        constant = self._constant(value)
        if constant:
            return constant
        if not isinstance(value, tuple | frozenset | types.MethodType):
            home = self._homes.setdefault(id(value), place)
            if home != place:
                return Trait("same", json.dumps(home))
        if type(value) in CONTAINERS.values():
            return self._container(value, place)
        if isinstance(value, Tensor):
            return self._tensor(value, place)
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return self._bulky("array", [str(value.dtype), value.shape], lambda: _raw(value))
        if isinstance(value, nn.Module):
            return self._module(value, place)
        if isinstance(value, type):  # the program's own, whose settings a load may change
            return Trait("own class", name_of(value), self._parts(_settings_of(value), place))
        kind: type = type(value)
        if is_transparent(kind):
            return Trait("object", name_of(kind), self._parts(_state_of(value), place))
        return self._native(value, place)

    def _parts(self, items: Iterable[tuple[object, Any]], place: Place) -> dict[str, Trait]:
        return {str(step): self._node(item, (*place, str(step))) for step, item in items}

    def _constant(self, value: Any) -> Trait | None:
        """The node of a value that has no parts, and for which an equal one can stand in."""
        kind = type(value)
        if kind in _ATOMS:
            return self._json("atom", value)
        if kind is bytes:
            return self._bulky("bytes", [], lambda: memoryview(value))
        if kind in (torch.dtype, torch.device, PosixPath):
            return self._json(kind.__name__, str(value))
        if kind is re.Pattern and isinstance(value.pattern, str):
            return self._json("pattern", [value.pattern, value.flags])
        if isinstance(value, np.generic):
            return self._bulky("scalar", [str(value.dtype), ()], lambda: _raw(value))
        if isinstance(value, enum.Enum):
            return self._json("enum", [kind.__module__, kind.__qualname__, value.name])
        if isinstance(value, _STATELESS):
            return Trait("stateless", name_of(kind))
        if isinstance(value, types.ModuleType):
            return Trait("code", value.__name__)
        if isinstance(value, type):
            return None if _is_own(value) else Trait("code", name_of(value))
        return Trait("code", name_of(value)) if _is_global_function(value) else None

    def _json(self, kind: str, value: object) -> Trait:
        text = json.dumps(value)
        if len(text) <= _LONG:
            return Trait(kind, text)
        digest = "#" + hashlib.sha256(text.encode()).hexdigest()
        self.contents[digest] = lambda: memoryview(text.encode())
        return Trait(kind, digest)

    def _bulky(self, kind: str, form: list[object], read: Read) -> Trait:
        text = json.dumps([*form, hashlib.sha256(read()).hexdigest()])
        self.contents[text] = read
        return Trait(kind, text)

    def _container(self, value: Any, place: Place) -> Trait:
        kind = type(value).__name__
        items = list(value.items() if kind == "dict" else value)
        if kind in ("set", "frozenset"):
            items.sort(key=repr)
        members = [*value, *value.values()] if kind == "dict" else items
        if kind == "dict" and all(type(key) is str for key in value):
            is_registry = bool(place) and place[-1] in _REGISTRIES
            if is_registry or any(type(each) not in _ATOMS for each in members):
                order = hashlib.sha256(ascii(list(value)).encode()).hexdigest()[:8]
                return Trait("keyed", order, self._parts(items, place))
        if all(type(each) in _ATOMS for each in members):
            return self._json(f"flat {kind}", items)
        return Trait(kind, str(len(items)), self._parts(enumerate(items), place))

    def _module(self, module: nn.Module, place: Place) -> Trait:
        hooks = _hooks_of(module)
        state = dict(_state_of(module))
        # torchao gives each layer that it quantizes an `extra_repr`, which only `print` shows.
        for name in ("extra_repr", *_HOOK_REGISTRIES):
            state.pop(name, None)
        if id(module) in self._registered:  # `habits` miss a module in a plain list
            state.pop("training", None)
        for name, _ in private_nn.weight_hooks(module):  # which compute it before each forward
            state.pop(name, None)
        if hooks:
            state["<hooks>"] = hooks
        kind: type = type(module)
        if _is_own(kind):
            state["<class>"] = kind
        # Submodules come last, so that what they share with this module is described here.
        state["_modules"] = state.pop("_modules", None)
        return Trait("module", name_of(kind), self._parts(state.items(), place))

    def _tensor(self, tensor: Tensor, place: Place) -> Trait:
        if id(tensor) in self._weight_ids:
            return Trait("weight", "", self._parts(_marks_of(tensor), place))
        if is_subclass(tensor) or tensor.is_quantized or tensor.layout != torch.strided:
            return Trait("opaque", name_of(type(tensor)))
        layout = [tuple(tensor.shape), tensor.stride()]
        for name in self._index.overlapping(tensor):
            offset = tensor.storage_offset() - self._weights[name].storage_offset()
            return Trait("view", json.dumps([name, offset, *layout]))
        # Two tensors over one storage see each other's writes, and two copies would not.
        sharer = self._storages.setdefault(private.identity(tensor.untyped_storage()), place)
        form = [tensors.dtype_name(tensor.dtype), *layout, str(tensor.device), tensor.requires_grad]
        form += [type(tensor).__name__, views.is_computed(tensor), sharer != place and sharer]
        node = self._bulky("tensor", form, functools.partial(_bytes_of, tensor))
        node.parts = self._parts(_marks_of(tensor), place)
        return node

    def _native(self, value: Any, place: Place) -> Trait:
        """An object of a class that is written in C, which keeps its state out of sight."""
        parts: Mapping[str, object]
        if isinstance(value, types.MethodType):
            parts = {"<function>": value.__func__, "<self>": value.__self__}
            return Trait("method", "", self._parts(parts.items(), place))
        if isinstance(value, types.FunctionType):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            parts = dict(cells) | {"<defaults>": (value.__defaults__, value.__kwdefaults__)}
            return Trait("function", _code_digest(value), self._parts(parts.items(), place))
        try:
            if isinstance(value, types.CellType):
                state = value.cell_contents
            elif isinstance(value, weakref.ref):
                state = value()
            else:
                state = _reduced(value)
        except Exception:
            return Trait("opaque", name_of(type(value)))
        return Trait("native", name_of(type(value)), self._parts([("<state>", state)], place))


def _reduced(value: Any) -> object:
    """What pickle would save of an object."""
    recipe = value.__reduce_ex__(4)
    if isinstance(recipe, str):
        return recipe
    return tuple(tuple(each) if isinstance(each, Iterator) else each for each in recipe[1:])


def is_transparent(kind: type) -> bool:
    """Whether all the state of such an object is in its attributes, and in its items if a dict."""

    def is_native(base: type) -> bool:
        is_python = base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        return not is_python or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)

    return _TRANSPARENT.issuperset(base for base in kind.__mro__ if is_native(base))


def slots_of(kind: type) -> dict[str, Any]:
    """The descriptors of the attributes that are not in an object's `__dict__`."""
    return {
        name: slot
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base) or base is defaultdict
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType) and not name.startswith("__")
    }


def attributes_of(value: Any) -> dict[str, Any]:
    """Read without running any code of the object's."""
    kind: type = type(value)
    found = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for name, slot in slots_of(kind).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:  # it has never been set
            continue
    return found


def _state_of(value: Any) -> list[tuple[str, Any]]:
    """Public attributes first, since a private one more often only refers to what they have."""
    state = attributes_of(value)
    state.pop(_PER_PROCESS, None)
    if isinstance(value, dict):
        base = OrderedDict if isinstance(value, OrderedDict) else dict
        state[ITEMS] = dict(base.items(value))
    return sorted(state.items(), key=lambda item: (str(item[0]).startswith("_"), str(item[0])))


def _hooks_of(module: nn.Module) -> dict[str, list[object]]:
    """torch numbers all of a process's hooks, so here each has its rank within the module."""
    found = {name: vars(module)[name] for name in _HOOK_REGISTRIES if vars(module).get(name)}
    ids = sorted({number for registry in found.values() for number in registry})
    return {
        name: [(ids.index(number), hook) for number, hook in registry.items()]
        for name, registry in found.items()
    }


def _marks_of(tensor: Tensor) -> list[tuple[str, Any]]:
    """A tensor's attributes and hooks. A subclass has its own state there, which an entry holds."""
    marks = {name: mark for name, mark in vars(tensor).items() if "_shmtensor" not in name}
    if is_subclass(tensor):
        marks = {name: mark for name, mark in marks.items() if name.startswith("_is_hf")}
    registries = (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    hooks = [hook for registry in registries if registry for hook in registry.values()]
    return sorted((marks | ({"<hooks>": hooks} if hooks else {})).items())


def _bytes_of(tensor: Tensor) -> memoryview:
    if tensor.is_meta or not tensor.numel():
        return memoryview(b"")
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # Through DLPack, since `numpy()` would leave the storage marked as one that cannot be resized.
    return np.from_dlpack(dense.as_strided([dense.numel()], [1]).view(torch.uint8)).data


def _raw(array: Any) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _is_own(kind: type) -> bool:
    return not _is_library(kind.__module__)


def _settings_of(kind: type) -> list[tuple[str, Any]]:
    """The plain values and the methods that the program's own classes give an object."""
    found: dict[str, object] = {}
    for base in filter(_is_own, reversed(kind.__mro__)):
        for name, value in vars(base).items():
            if isinstance(value, types.FunctionType):
                found[name] = _code_digest(value)
            elif isinstance(value, (*_ATOMS, list, tuple, dict, Tensor)) and name[:2] != "__":
                found[name] = value
    return sorted(found.items())


def _code_digest(function: types.FunctionType) -> str:
    # Later formats record which objects are interned, and that differs between processes.
    code = marshal.dumps(function.__code__.replace(co_filename=""), 2)
    return hashlib.sha256(code).hexdigest()[:16]


def _is_global_function(value: Any) -> bool:
    """Whether its name leads to it, so that the name says all."""
    if not isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return False
    if isinstance(value, types.BuiltinFunctionType):  # or else a method, such as a list's `append`
        return value.__self__ is None or isinstance(value.__self__, types.ModuleType | type)
    return imported(value.__module__, value.__qualname__) is value


def imported(module: str, name: str) -> Any:
    """What has this dotted name, if its module is imported. Unlike `getattr`, it imports none."""
    found: Any = sys.modules.get(module)
    for step in name.split("."):
        found = vars(found).get(step) if isinstance(found, types.ModuleType | type) else None
    return found
