"""Find the storages that a model or a tree uses, and the tensors through which it uses them."""

import contextlib
import dataclasses
import functools
import gc
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Set, ValuesView
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from shmtensor import _frameworks as frameworks
from shmtensor._frameworks.torch import composites, private
from shmtensor._models.interning import pause, report
from shmtensor._models.torch import loose_tensors, modules
from shmtensor.errors import InvalidRequestError

_ATTEMPTS = 20
_PLAIN = (str, bytes, int, float, type(None))


@dataclasses.dataclass(eq=False)
class Used:
    """A storage on the CPU or a GPU, and what we have seen of its users."""

    storage: UntypedStorage
    tensors: dict[int, Tensor] = dataclasses.field(default_factory=dict)  # by id
    wrappers: list[Tensor] = dataclasses.field(default_factory=list)  # subclasses around those
    is_weight: bool = False  # whether a module's parameter uses it
    is_state: bool = False  # whether a module has it as a buffer, which it may write to
    is_scripted: bool = False  # whether TorchScript has one of its tensors
    has_array: bool = False  # whether a NumPy array views it
    is_sparse_part: bool = False  # if so, a tensor inside the sparse one uses it too

    @property
    def may_be_read_only(self) -> bool:
        return self.is_weight and not self.is_state


class Found:
    """All that one search has come across."""

    def __init__(self) -> None:
        self.storages: dict[int, Used] = {}  # on the CPU
        self.on_gpus: dict[int, Used] = {}
        self.others: Counter[str] = Counter()  # the bytes that are in no such storage, by why
        self.arrays: list[Any] = []  # of other frameworks
        self.modules: list[nn.Module] = []
        self._seen: dict[int, object] = {}
        self._on_devices: set[int] = set()
        self._scripted = False

    def add(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._add_tensor(value, is_weight=value.is_cuda and isinstance(value, nn.Parameter))
        elif not (isinstance(value, _PLAIN) or id(value) in self._seen):
            self._seen[id(value)] = value
            if isinstance(value, nn.Module):
                self._add_module(value)
            elif isinstance(value, torch.jit.ScriptFunction):
                self._add_constants(list(private.constants_of(value)))
            elif frameworks.adapter_of(value):
                self._add_array(value)
            else:
                for item in _items(value):
                    self.add(item)

    def _add_module(self, root: nn.Module) -> None:
        parts = dict(root.named_modules())
        self.modules += parts.values()
        self._scripted |= any(isinstance(each, torch.jit.ScriptModule) for each in parts.values())
        for parameter in root.parameters():
            self._add_tensor(parameter, is_weight=True)
        for buffer in root.buffers():
            self._add_tensor(buffer)
            if buffer.is_cuda:
                for key in find(buffer).on_gpus.keys() & self.on_gpus.keys():
                    self.on_gpus[key].is_state = True
        for part in parts.values():
            self._add_constants(list(private.constants_of(part)))
        for held in loose_tensors.find(parts):
            self._add_tensor(held.tensor, has_array=held.is_array)
        for packed in modules.repacked(root).values():
            if isinstance(packed, torch.ScriptObject) and id(packed) not in self._seen:
                self._seen[id(packed)] = packed
                self.others[report.PACKED] += _packed_bytes(packed)

    def _add_constants(self, constants: object) -> None:
        """Tracing and freezing write weights into a script's code."""
        for item in _items(constants):
            if isinstance(item, Tensor):
                self._scripted = True
                self._add_tensor(item, is_weight=True)
            elif isinstance(item, list | tuple | dict):
                self._add_constants(item)

    def _add_array(self, array: Any) -> None:
        owner = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, Tensor):
            self._add_tensor(owner, has_array=True)
        else:
            self.arrays.append(array)

    def _add_tensor(self, tensor: Tensor, is_weight: bool = False, has_array: bool = False) -> None:
        if id(tensor) in self._seen and not (is_weight or has_array):
            return
        self._seen[id(tensor)] = tensor
        if hasattr(tensor, "__tensor_flatten__"):
            for name in tensor.__tensor_flatten__()[0]:
                if isinstance(getattr(tensor, name), Tensor):
                    self._add_tensor(getattr(tensor, name), is_weight)
                    self._note_wrapper(tensor, getattr(tensor, name))
        elif tensor.is_mkldnn:
            self.others[report.PACKED] += tensor.numel() * tensor.element_size()
        elif tensor.layout != torch.strided:
            for part in composites.decompose(tensor).parts:
                self._add_tensor(part, is_weight)
                used = self.storages.get(private.identity(part.untyped_storage()))
                if used:
                    used.is_sparse_part = True
        else:
            self._add_user(tensor, is_weight, has_array)
        for attribute in list(vars(tensor).values()):  # such as a quantized weight's scales
            if isinstance(attribute, Tensor | list | tuple | dict):
                self.add(attribute)

    def _note_wrapper(self, wrapper: Tensor, inner: Tensor) -> None:
        if inner.is_cuda:
            for key in find(inner).on_gpus.keys() & self.on_gpus.keys():
                self.on_gpus[key].wrappers.append(wrapper)

    def _add_user(self, tensor: Tensor, is_weight: bool, has_array: bool) -> None:
        try:
            storage = tensor.untyped_storage()
            has_bytes = storage.device.type != "meta" and storage.nbytes() and storage.data_ptr()
        except RuntimeError:  # a wrapper, whose bytes are in the tensors that it wraps
            return
        key = private.identity(storage)
        if not has_bytes or key in self._on_devices:
            return
        if storage.device.type not in ("cpu", "cuda"):
            self._on_devices.add(key)
            self.others[report.ON_A_DEVICE] += storage.nbytes()
            return
        table = self.storages if storage.device.type == "cpu" else self.on_gpus
        used = table.setdefault(key, Used(storage))
        used.tensors[id(tensor)] = tensor
        used.is_weight |= is_weight
        used.is_scripted |= self._scripted
        used.has_array |= has_array
        base = private.base_of(tensor)
        if base is not None and base.layout == torch.strided:
            self._add_tensor(base)


def find(module_or_tree: Any) -> Found:
    """Raises if the value is not one that we can look inside."""
    if isinstance(module_or_tree, Iterator | ValuesView):
        module_or_tree = list(module_or_tree)
    for _ in range(_ATTEMPTS):
        # Another thread may give a module a new attribute while we go through them.
        with contextlib.suppress(RuntimeError):
            return _search(module_or_tree)
    return _search(module_or_tree)


def _family(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield from _family(subclass)


def instances_of(*bases: type) -> list[Any]:
    """Every object of these classes or their subclasses.

    No other thread may run while we refer to all objects: Python would refuse to finish a tuple
    that such a thread is building. So these are steps, as in a pause.
    """
    kinds = {kind for base in bases for kind in _family(base)}
    everything: list[object] = []
    found: list[Any] = []
    wanted = compress(everything, map(kinds.__contains__, map(type, everything)))
    gather = pause.feeding(everything.extend, gc.get_objects)
    pause.in_turn([gather, functools.partial(found.extend, wanted), everything.clear])()
    return found


def add_aliases(some: list[Used]) -> None:
    """Add every Python tensor that uses one of these storages, such as an earlier `state_dict`."""
    wanted = {private.identity(used.storage): used for used in some}
    for each in instances_of(Tensor):
        if each.is_cuda:
            with contextlib.suppress(RuntimeError):  # it has no storage of its own
                used = wanted.get(private.identity(each.untyped_storage()))
                if used:
                    used.tensors[id(each)] = each


def _search(root: Any) -> Found:
    found = Found()
    found.add(root)
    is_known = isinstance(root, Tensor | nn.Module | Mapping | list | tuple)
    if not (is_known or found.storages or found.on_gpus or found.others or found.arrays):
        raise InvalidRequestError(
            f"found no tensor in this {type(root).__name__}; intern takes a torch module, a "
            "tensor, or a dict or a list of them"
        )
    return found


def _items(value: Any) -> list[Any]:
    """What a container holds. Of any other object, such as a pipeline, its modules and tensors."""
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple | Set | deque):
        return list(value)
    if isinstance(value, torch.export.ExportedProgram):
        return [value.state_dict, value.constants, value.graph_module]
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    attributes = getattr(value, "__dict__", None)
    held = attributes.values() if isinstance(attributes, dict) else gc.get_referents(value)
    return [each for each in held if isinstance(each, Tensor | nn.Module)]


def _packed_bytes(value: Any) -> int:
    """The size of a quantized layer's weights, which only unpacking them shows."""
    if isinstance(value, torch.ScriptObject):
        value = value.__getstate__() if hasattr(value, "__getstate__") else None
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    return sum(map(_packed_bytes, value)) if isinstance(value, list | tuple) else 0
