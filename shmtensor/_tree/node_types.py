"""The table of node types: how each class beyond dict, list and tuple comes back as itself.

A value of such a class is *split* into a plain value, which goes into the tree as usual, and
*details*, which are data with no tensors in it. A `Counter` is a plain dict with no details, and a
named tuple is a plain tuple whose details are its class and its field names. A reader *joins* the
two again. Tensor subclasses are not in the table, since a manifest counts each as one tensor.
"""

import dataclasses
import enum
import functools
import sys
from collections import Counter, OrderedDict, defaultdict, namedtuple
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from shmtensor._tree import allowed
from shmtensor.errors import InvalidRequestError


class NodeType:
    """One row of the table."""

    name: ClassVar[str]  # in a manifest
    plain: ClassVar[type]
    needs_torch: ClassVar[bool] = False  # if so, a reader of another framework gets the plain value
    # If so, `update` treats it as it does a plain dict or tuple. If not, a new one replaces the old
    # one whole, and a dict of changes may set only the items that `accepts` agrees to.
    merges: ClassVar[bool] = False

    def matches(self, value: Any) -> bool:
        """Whether this row is the one for the value's class."""
        raise NotImplementedError

    def split(self, value: Any) -> tuple[Any, Any]:
        """The plain value, and the details."""
        return self.plain(value), None

    def join(self, plain: Any, details: Any) -> Any:
        """The value that `split` took apart."""
        raise NotImplementedError

    def accepts(self, details: Any, keys: Collection[Any], key: Any, item: Any) -> bool:
        """Whether `update` may set one item of the plain value, which has `keys` now."""
        return False


def imported(module: str, *names: str) -> tuple[type, ...]:
    """A library's classes. If it has not been imported, no value can be of them."""
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(filter(None, found))


class OrderedDicts(NodeType):
    """The details are its attributes. A state dict has its modules' versions in `_metadata`."""

    name = "OrderedDict"
    plain = dict
    merges = True

    def matches(self, value: Any) -> bool:
        return type(value) is OrderedDict

    def split(self, value: Any) -> tuple[Any, Any]:
        return dict(value), vars(value)

    def join(self, plain: Any, details: Any) -> Any:
        value = OrderedDict(plain)
        vars(value).update(details)
        return value


class Counters(NodeType):
    name = "Counter"
    plain = dict
    merges = True

    def matches(self, value: Any) -> bool:
        return type(value) is Counter

    def join(self, plain: Any, details: Any) -> Any:
        return Counter(plain)


class DefaultDicts(NodeType):
    """Only with a built-in class as the factory, since no code travels."""

    name = "defaultdict"
    plain = dict
    merges = True
    _FACTORIES: ClassVar = [None, bool, int, float, str, bytes, dict, list, tuple, set]

    def matches(self, value: Any) -> bool:
        return type(value) is defaultdict and value.default_factory in self._FACTORIES

    def split(self, value: Any) -> tuple[Any, Any]:
        return dict(value), self._FACTORIES.index(value.default_factory)

    def join(self, plain: Any, details: Any) -> Any:
        return defaultdict(self._FACTORIES[details], plain)


class NamedTuples(NodeType):
    """One whose class the reader has not allowed comes back as a look-alike with its fields."""

    name = "namedtuple"
    plain = tuple
    merges = True

    def matches(self, value: Any) -> bool:
        return allowed.is_named_tuple(type(value)) and len(value.__match_args__) == len(value)

    def split(self, value: Any) -> tuple[Any, Any]:
        return tuple(value), [allowed.name_of(type(value)), *value.__match_args__]

    def join(self, plain: Any, details: Any) -> Any:
        name, *fields = details
        kind: Any = allowed.find(name)
        if kind is None:
            return named_tuple(name, tuple(fields), plain)
        _require_fields(name, fields, kind.__match_args__)
        return getattr(kind, "_make", kind)(plain)


def named_tuple(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    """A named tuple that looks like one of the class `name`, which need not exist here."""
    return _look_alike(name, fields)._make(items)


# Users save look-alikes with `torch.save`, and the file then names this function. New files give
# its public name. Those that shmtensor 0.1 saved give the second.
named_tuple.__module__ = "shmtensor"
_like_named_tuple = named_tuple


@functools.lru_cache(1024)
def _look_alike(name: str, fields: tuple[str, ...]) -> Any:
    """A class with the name and the fields of one that this process does not allow."""
    module, _, short = name.rpartition(".")
    kind: Any = namedtuple("Fields", fields, rename=True, module=module)  # type: ignore[misc]
    kind.__name__ = kind.__qualname__ = short
    # pickle would look for the class in its module, and find the real one or none.
    kind.__reduce__ = lambda self: (named_tuple, (name, fields, tuple(self)))  # type: ignore
    return kind


def _require_fields(name: str, published: Any, own: Any) -> None:
    if any(type(field) is not str for field in published):
        raise TypeError("the name of a field is not text")
    if list(published) != list(own):
        raise InvalidRequestError(
            f"{name} has the fields {list(own)} in this process, and had {published!r:.200} when "
            "it was published; use the same version of that class in both"
        )


class Enums(NodeType):
    """The plain value is a text such as `Phase.train`. The details are its class and its value."""

    name = "enum"
    plain = str

    def matches(self, value: Any) -> bool:
        return isinstance(value, enum.Enum)

    def split(self, value: Any) -> tuple[Any, Any]:
        return f"{type(value).__name__}.{value.name}", [allowed.checked_name(value), value.value]

    def join(self, plain: Any, details: Any) -> Any:
        name, value = details
        kind = allowed.require(name)
        if not issubclass(kind, enum.Enum):
            raise TypeError(f"{name} is not an enum")
        return kind(value)


class Dataclasses(NodeType):
    """Rebuilt as pickle would: its attributes are set, and `__post_init__` does not run again."""

    name = "dataclass"
    plain = dict

    def matches(self, value: Any) -> bool:
        kind = type(value)
        if not dataclasses.is_dataclass(kind):
            return False
        # One that is also a mapping, as transformers' outputs are, can do without being allowed.
        return not isinstance(value, Mapping) or allowed.find(allowed.name_of(kind)) is not None

    def split(self, value: Any) -> tuple[Any, Any]:
        name = allowed.checked_name(value)
        fields = [f.name for f in dataclasses.fields(value)]
        plain = {key: getattr(value, key) for key in fields if hasattr(value, key)}
        return plain | getattr(value, "__dict__", {}), [name, *fields]

    def join(self, plain: Any, details: Any) -> Any:
        name, *fields = details
        kind: Any = allowed.require(name)
        _require_fields(name, fields, [each.name for each in dataclasses.fields(kind)])
        if issubclass(kind, Mapping):
            return kind(**plain)
        value = object.__new__(kind)
        for key, item in plain.items():
            object.__setattr__(value, key, item)  # which a frozen one allows too
        return value

    def accepts(self, details: Any, keys: Collection[Any], key: Any, item: Any) -> bool:
        return key in keys


class TorchConstants(NodeType):
    """Such as `torch.float32`, whose plain value is that text."""

    name = "torch.constant"
    plain = str
    needs_torch = True
    _CLASSES = ("dtype", "layout", "qscheme", "memory_format")

    def matches(self, value: Any) -> bool:
        return isinstance(value, imported("torch", *self._CLASSES))

    def join(self, plain: Any, details: Any) -> Any:
        import torch

        # Not `getattr`, with which torch would import a submodule of that name.
        value = vars(torch).get(plain.removeprefix("torch."))
        if not self.matches(value):
            raise InvalidRequestError(f"torch {torch.__version__} has no {plain!r:.80}; upgrade it")
        return value


class TorchDevices(NodeType):
    name = "torch.device"
    plain = str
    needs_torch = True

    def matches(self, value: Any) -> bool:
        return isinstance(value, imported("torch", "device"))

    def join(self, plain: Any, details: Any) -> Any:
        import torch

        return torch.device(plain)


class TorchSizes(NodeType):
    name = "torch.Size"
    plain = tuple
    needs_torch = True

    def matches(self, value: Any) -> bool:
        return isinstance(value, imported("torch", "Size"))

    def join(self, plain: Any, details: Any) -> Any:
        import torch

        return torch.Size(plain)

    def accepts(self, details: Any, keys: Collection[Any], key: Any, item: Any) -> bool:
        return type(item) is int


class TensorDicts(NodeType):
    """The details are its batch size, its dimensions' names, its device and its non-tensor keys."""

    name = "TensorDict"
    plain = dict
    needs_torch = True

    def matches(self, value: Any) -> bool:
        tensordict = sys.modules.get("tensordict")
        return bool(tensordict and tensordict.is_tensor_collection(value))

    def split(self, value: Any) -> tuple[Any, Any]:
        import tensordict

        if type(value) is not tensordict.TensorDict:
            raise InvalidRequestError(
                f"it is a {type(value).__name__}, and would not come back as one; convert it with "
                "to_tensordict() or to_dict()"
            )
        plain: dict[str, Any] = dict(value.items())
        others = [key for key, item in plain.items() if type(item) is tensordict.NonTensorData]
        plain |= {key: plain[key].data for key in others}
        names = value.names if any(value.names) else None
        return plain, [[*value.batch_size], names, value.device and str(value.device), others]

    def join(self, plain: Any, details: Any) -> Any:
        try:
            from tensordict import NonTensorData, TensorDict
        except ImportError:
            raise InvalidRequestError(
                "it is a TensorDict; 'pip install tensordict', or get dicts with framework='numpy'"
            ) from None
        batch_size, names, device, others = details
        # A TensorDict copies its tensors to its device, and `put` may have moved them from there.
        if device and any(str(plain[key].device) != device for key in plain.keys() - others):
            device = None
        plain |= {key: NonTensorData(plain[key], batch_size=batch_size) for key in others}
        return TensorDict(plain, batch_size, device, names)

    def accepts(self, details: Any, keys: Collection[Any], key: Any, item: Any) -> bool:
        batch_size, _, _, others = details
        if key in others or not hasattr(item, "shape"):
            return key in others or (key in keys and isinstance(item, Mapping))
        return type(key) is str and [*item.shape[: len(batch_size)]] == batch_size


# The first row that matches a value is used.
TABLE = {
    row.name: row
    for row in (
        OrderedDicts(),
        Counters(),
        DefaultDicts(),
        TorchSizes(),
        NamedTuples(),
        TorchConstants(),
        TorchDevices(),
        TensorDicts(),
        Enums(),
        Dataclasses(),
    )
}


def type_of(value: object) -> NodeType | None:
    """The row of the table for this value, if it has one."""
    return next((row for row in TABLE.values() if row.matches(value)), None)
