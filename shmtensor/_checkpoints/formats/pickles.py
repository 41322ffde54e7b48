"""Read a pickle without importing or calling anything that it names.

Each name becomes a stand-in class that only records what the pickle does to it. `plain` then turns
the stand-ins that it recognises into data, and the rest into `Opaque` nodes.
"""

import _compat_pickle
import operator
import pickle
import re
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, ClassVar, Self

import numpy as np

from shmtensor._checkpoints.contents import (
    MarkedText,
    Opaque,
    SavedStorage,
    Stored,
    leaves,
    marked,
    rebuilt,
)
from shmtensor._checkpoints.files import Cursor, MemoryFile
from shmtensor._checkpoints.formats import numpy as numpy_files
from shmtensor._tree import dtypes
from shmtensor._tree.labels import Label
from shmtensor._tree.manifest import MAX_DEPTH

UNSAFE_CURE = (
    "that is unsafe to unpickle, and weights_only=True refuses it, so pick the weights with "
    "subtree=, or, if you trust the file, load it yourself and save its state_dict(); a named "
    "tuple, an enum or a dataclass loads after shmtensor.allow_types()"
)
_DICT_CLASSES = {"OrderedDict", "defaultdict", "AttributeDict", "AttrDict", "EasyDict"}
# A pickle stores a shared value once and refers to it again, but our tree holds a copy for each
# reference. This limits the copies, so that a tiny file cannot expand without end.
_MAX_REPEATS = 500_000
_VALUES = (type(None), bool, int, float, str)
_TORCH_CONSTANT = re.compile(r"qu?int\w+|per_(tensor|channel)_\w+|channels_last\w*|\w+_format")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class StandIn:
    """Takes the place of a class or a function, and only notes what the pickle does with it.

    There is a subclass for each `name` in the pickle. An instance is one call: it has the call's
    `arguments`, the `state` that it was then given, and the `items` that were put into it. `calls`
    lists every instance that one pickle has made.
    """

    name: ClassVar[str]
    calls: ClassVar[list["StandIn"]]
    arguments: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        # What a pickle uses as a class may itself be the result of a call, as under cloudpickle.
        self = object.__new__(cls if isinstance(cls, type) else type(cls))
        self.arguments = arguments
        self.items = {}
        cls.calls.append(self)
        return self

    def __call__(self, *arguments: Any) -> Self:
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    add = append


class _DictWithAttributes(dict[Any, Any]):
    """A dict on which a pickle can set attributes, as it does for many classes that extend dict."""


class _DictStandIn(StandIn):
    """Stands in for a class that is only a dict with conveniences. Calling it gives a real dict."""

    def __new__(cls, *arguments: Any) -> Any:
        kind = OrderedDict if cls.name.endswith(".OrderedDict") else _DictWithAttributes
        # Pickles from Python 2 pass the items to the constructor, as a list.
        return kind(*[each for each in arguments if isinstance(each, list | dict)])


class InertUnpickler(pickle._Unpickler):
    """An unpickler that makes a `StandIn` for every class or function that the pickle names.

    It extends the unpickler written in Python. The one written in C allocates gigabytes if a single
    index into its memo is damaged.
    """

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    memo: dict[int, Any]
    read: Callable[[int], bytes]

    def __init__(self, stream: Any, persistent: Callable[[Any], Any]) -> None:
        super().__init__(stream, encoding="utf-8", errors="backslashreplace")
        self._persistent = persistent
        self.stand_ins: dict[str, type[StandIn]] = {}
        self.calls: list[StandIn] = []
        # For each tuple that contains tuples, by its id: how deep it nests, how many values it
        # expands to, and the tuple itself, which is kept so that its id is not reused.
        self._nests: dict[int, tuple[int, int, object]] = {}

    def find_class(self, module: str, name: str) -> Any:
        """The stand-in for a name. A name from Python 2 is changed to Python 3's first."""
        python_3 = (_compat_pickle.IMPORT_MAPPING.get(module, module), name)
        full_name = ".".join(_compat_pickle.NAME_MAPPING.get((module, name), python_3))
        return self._getattr if full_name == "builtins.getattr" else self._stand_in(full_name)

    def _getattr(self, outer: Any, name: str) -> Any:
        """Stands in for `getattr`, by which a pickle names a nested class or a bound method."""
        if isinstance(outer, type) and issubclass(outer, StandIn):
            return self._stand_in(f"{outer.name:.200}.{text(name):.200}")
        return self._stand_in("builtins.getattr")(outer, name)

    def _stand_in(self, full_name: str) -> type[StandIn]:
        if full_name not in self.stand_ins:
            base = _DictStandIn if full_name.rpartition(".")[2] in _DICT_CLASSES else StandIn
            self.stand_ins[full_name] = type(
                "StandIn", (base,), {"name": full_name, "calls": self.calls}
            )
        return self.stand_ins[full_name]

    def persistent_load(self, key: Any) -> Any:
        return self._persistent(key)

    def _load_bytearray(self) -> None:
        """Read a bytearray, allocating no more than the file holds.

        Python's own version first allocates the length that the pickle claims, which in a damaged
        file can be enormous.
        """
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def _load_tuple(self, load: Callable[[Any], None]) -> None:
        """Build a tuple with `load`, and refuse it if it nests too deeply or expands too far.

        A tuple used as a dict key is hashed, and hashing recurses through all its nested tuples
        with no limit. A crafted one could overflow the C stack, or take forever.
        """
        load(self)
        made = self.stack[-1]
        inner = [self._nests.get(id(at), (1, len(at))) for at in made if type(at) is tuple]
        if inner:
            depth = 1 + max(at[0] for at in inner)
            size = len(made) + sum(at[1] for at in inner)
            if depth > 2 * MAX_DEPTH or size > _MAX_REPEATS + 100 * len(self.memo):
                raise ValueError(f"its tuples nest {depth} levels deep, to {size:,} values")
            self._nests[id(made)] = depth, size, made

    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray
    for _code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3:
        dispatch[_code] = partial(_load_tuple, load=dispatch[_code])


def plain(root: Any, special: Callable[[Any], Any], nbytes: int) -> Any:
    """Convert an unpickled object into a tree of plain containers and leaves.

    `special` is called on each value first, and may return a replacement. `nbytes` is the size of
    the pickle, which limits how large the tree may grow.
    """
    allowance = _MAX_REPEATS + 2 * nbytes
    ancestors: set[int] = set()
    opened: set[StandIn] = set()

    def convert(original: Any) -> Any:
        """Convert one value, within the limits on size, depth and cycles."""
        nonlocal allowance
        allowance -= 1 + (len(original) // 64 if type(original) in (str, bytes, bytearray) else 0)
        if allowance < 0:
            raise ValueError(
                f"its {nbytes:,} bytes repeat their parts to over {_MAX_REPEATS:,} values"
            )
        if id(original) in ancestors or len(ancestors) > 2 * MAX_DEPTH:
            return Opaque("container of itself", "pick the weights with subtree=")
        ancestors.add(id(original))
        result = converted(special(original))
        ancestors.remove(id(original))
        return result

    def converted(value: Any) -> Any:
        """Convert one value by its type, and its children with `convert`."""
        match value:
            case Opaque():
                return Opaque(value.kind, value.cure, as_dict(value))
            case StandIn():
                meaning = _meaning(value, convert)
                # Objects can refer to each other in any pattern, and following every path could
                # take forever. So an object's contents are shown only the first time that it is
                # met. TorchScript's modules are the exception: they form no cycles, and a shared
                # module must appear in the state dict under each of its names.
                if isinstance(meaning, Opaque) and not value.name.startswith("__torch__."):
                    if value in opened:
                        return Opaque(meaning.kind, meaning.cure)
                    opened.add(value)
                return converted(special(meaning))
            case type() if issubclass(value, StandIn):
                return _named(value.name)
            case OrderedDict() if type(value) is OrderedDict:
                result = OrderedDict(as_dict(value))
                versions = convert(vars(value).get("_metadata"))  # of a state dict's modules
                if versions and all(type(leaf) in _VALUES for _, leaf in leaves(versions)):
                    vars(result)["_metadata"] = versions
                return result
            case Counter():
                return Counter(as_dict(value))
            case dict():
                return as_dict(value)
            case list() | tuple():
                return rebuilt(value, [(None, convert(item)) for item in value])
            case set() | frozenset():
                return [convert(item) for item in sorted(value, key=repr)]
            case bytearray():
                return bytes(value)
            case complex() if not isinstance(value, np.generic):
                return np.complex128(value)
        return value

    def as_dict(value: dict[Any, Any]) -> dict[Any, Any]:
        """Convert a dict. Keys that would become the same are told apart by a number."""
        result: dict[Any, Any] = {}
        for key, item in value.items():
            new = as_key(key)
            while new in result or (new is not key and new in value):
                new = f"{new} #{len(result)}"
            result[new] = convert(item)
        return result

    def as_key(key: Any) -> Any:
        """A key as a str or an int, the only kinds that a published tree has."""
        # Old versions of Lightning use a callback's class as the key for its state.
        if isinstance(key, type) and issubclass(key, StandIn):
            return key.name
        result = convert(key)
        if isinstance(result, Stored) or hasattr(result, "untyped_storage"):
            return "tensor"  # an optimizer's `state` has tensors as its keys
        result = result.item() if isinstance(result, np.generic) else result
        result = str(result) if isinstance(result, MarkedText) else result
        return result if type(result) in (str, int) else repr(result)

    return convert(root)


def _named(name: str) -> Any:
    """A class, a function or a constant that the pickle only refers to."""
    if not name.startswith("torch."):
        return Opaque(name, UNSAFE_CURE)
    short = name.removeprefix("torch.")
    is_constant = short in dtypes.ITEMSIZES or _TORCH_CONSTANT.fullmatch(short)
    return marked(name, Label("torch.constant")) if is_constant else name


def _meaning(call: StandIn, convert: Callable[[Any], Any]) -> Any:
    """The data behind the harmless objects that people save beside their weights."""
    module, _, name = call.name.rpartition(".")
    match module.partition(".")[0], name, call.arguments:
        case ("argparse", "Namespace", ()) | ("types", "SimpleNamespace", ()):
            return call.state or {}
        case "pathlib", _, parts if name.endswith("Path"):
            return str((PureWindowsPath if "Windows" in name else PurePosixPath)(*parts))
        case "_codecs", "encode", (str(letters), "latin1"):
            return letters.encode("latin1")
        case "builtins", "bytes" | "bytearray", ():
            return b""
        case "builtins", "set" | "frozenset", (list(items),):
            return set(items)
        case "builtins", "bytearray", (StandIn() | bytes() as data,):
            return data
        case "collections", "Counter", (dict(counts),):
            return Counter(counts)
        case "builtins", "complex", (float(real), float(imaginary)):
            return complex(real, imaginary)
        case "collections", "deque", () | ((), _):
            return list(call.items.values())
        case "torch", "TorchVersion", (str(version),):
            return version
        case "numpy", "dtype", _:
            return str(_numpy_dtype(call))
        case "numpy", "scalar", (dtype, data):
            raw = convert(data)
            if isinstance(raw, bytes):
                return np.ndarray((), _numpy_dtype(dtype), raw)[()]
        case "numpy", "_reconstruct", _:
            _, shape, dtype, fortran, data = call.state
            return _numpy_array(shape, dtype, fortran, convert(data))
        case "numpy", "_frombuffer", (data, dtype, shape, "C" | "F" as order):
            return _numpy_array(shape, dtype, order == "F", convert(data))
    return Opaque(call.name, UNSAFE_CURE, _parts(call))


def text(value: Any) -> str:
    """A name from the pickle as text. It must be a str or an int.

    Calling `str` on anything else is unsafe: a container that refers to the same parts many times
    over could take forever to print.
    """
    if type(value) not in (str, int):
        raise ValueError(f"it has a {type(value).__name__} in place of a name")
    return str(value)


def _numpy_dtype(call: StandIn) -> np.dtype[Any]:
    """The dtype that a pickled call of `numpy.dtype` would make."""
    if isinstance(call.arguments[0], type):  # `numpy.record`
        return np.dtype("V1")
    dtype: np.dtype[Any] = np.dtype(text(call.arguments[0])).newbyteorder(call.state[1])
    if dtype.kind in "Mm":
        unit, count = call.state[-1][1][:2]
        unit = unit.arguments[0] if isinstance(unit, StandIn) else unit.decode()
        dtype = np.dtype(f"{dtype.str}[{int(count)}{text(unit)}]")
    # An array of objects holds pointers, which must never be made from a file's bytes. Raw bytes
    # ("V1") stand in for such a dtype.
    return np.dtype("V1") if dtype.hasobject else numpy_files.checked(dtype)


def _numpy_array(shape: tuple[int, ...], pickled_dtype: StandIn, fortran: bool, raw: Any) -> Any:
    """Describe an array whose bytes, `raw`, are inside the pickle itself."""
    if not isinstance(raw, bytes):
        return Opaque("NumPy array of Python objects", UNSAFE_CURE)
    dtype = _numpy_dtype(pickled_dtype)
    file = MemoryFile(raw, "a pickled array")
    storage = SavedStorage(file.name, file.size, lambda at: Cursor(file, at), not dtype.isnative)
    found = numpy_files.array(dtype, [*map(operator.index, shape)], fortran, storage)
    if isinstance(found, Stored) and found.layout.extent != file.size:
        raise ValueError(f"an array of shape {shape} has {file.size} bytes")
    return found


def _parts(call: StandIn) -> dict[Any, Any]:
    """What to show inside an object: a module's tensors and children, or all that it was given."""
    state = call.state
    if isinstance(state, dict) and all(isinstance(state.get(key), dict) for key in _MODULE_PARTS):
        return {name: item for key in _MODULE_PARTS for name, item in state[key].items()}
    parts = dict(enumerate(call.arguments)) | call.items
    if isinstance(state, dict):
        return parts | state
    return parts if state is None else parts | {"__state__": state}
