"""The tensors in torch's pickles, described without torch and without reading their data."""

import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shmtensor._checkpoints.contents import Opaque, SavedStorage, Stored, marked
from shmtensor._checkpoints.files import unreadable
from shmtensor._checkpoints.formats import pickles
from shmtensor._checkpoints.formats.archives import Archive
from shmtensor._checkpoints.formats.pickles import StandIn
from shmtensor._tree import allowed, dtypes
from shmtensor._tree.labels import Label
from shmtensor._tree.manifest import Layout
from shmtensor._units import MIB

_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QInt32": "int32",
    **dict.fromkeys(["Byte", "Untyped", "QUInt8", "QUInt4x2", "QUInt2x4"], "uint8"),
}
_TORCH_ONLY_CURE = "only torch rebuilds that, so save it in a file that weights_only=True accepts"
# Calls that only wrap their first argument: as a Parameter, or as one of TorchScript's typed lists.
_WRAPPERS = ("_rebuild_parameter", "build_", "restore_type_tag")


@dataclass(frozen=True)
class _Typed:
    """A storage as the pickle refers to it: with a dtype, and from `offset` bytes on."""

    storage: SavedStorage
    dtype: str
    offset: int = 0

    def __setstate__(self, _: object) -> None:
        raise ValueError("the pickle tries to alter a storage")


class TorchPickle:
    """One pickle, read from `stream` with stand-ins.

    `storage(key, nbytes, device)` says where in the file each of its storages lies. The result is
    `tree`. `names` are the classes and functions that the pickle refers to, and `calls` is what it
    does with them.
    """

    def __init__(self, stream: Any, storage: Callable[[str, int, str], SavedStorage]) -> None:
        self._find = storage
        self.storages: dict[str, SavedStorage] = {}
        unpickler = pickles.InertUnpickler(stream, self._persistent)
        start = stream.tell()
        root = unpickler.load()
        self.names = list(unpickler.stand_ins)
        self.calls = unpickler.calls
        self.nbytes = stream.tell() - start
        self.tree = pickles.plain(root, _tensor_or_same, self.nbytes)

    def _persistent(self, saved: Any) -> Any:
        """Resolve a persistent id, which is how torch refers to a storage outside the pickle."""
        if saved[0] == "module":  # a class, saved with its source
            return saved[1]
        _, kind, key, device, count, *view = saved
        dtype = _STORAGE_DTYPES[kind.name.rpartition(".")[2].removesuffix("Storage")]
        itemsize = dtypes.itemsize(dtype)
        count, offset = _numbers([count, view[0][1] if any(view) else 0])
        key = pickles.text(key)
        if key not in self.storages:
            self.storages[key] = self._find(key, count * itemsize, pickles.text(device))
        return _Typed(self.storages[key], dtype, offset * itemsize)


def in_archive(archive: Archive, root: str, name: str) -> TorchPickle:
    """The pickle `root/name.pkl`, whose storages are in `root/name/`."""
    order = f"{root}/byteorder"
    big_endian = order in archive.infos and archive.read(order) == b"big"

    def storage(key: str, nbytes: int, device: str) -> SavedStorage:
        member = f"{root}/{name}/{key}"
        if member not in archive.infos or archive.infos[member].file_size < nbytes:
            raise unreadable(archive.file.name, f"its member {member!r} is missing or truncated")
        return archive.unchecked_storage(member, big_endian=big_endian, device=device)

    return TorchPickle(io.BytesIO(archive.read(f"{root}/{name}.pkl")), storage)


def _tensor_or_same(value: Any) -> Any:
    """Describe what one of torch's calls would rebuild. Any other value is returned as it is."""
    if isinstance(value, _Typed):
        return Opaque("bare torch storage", "save a tensor over it")
    if not (isinstance(value, StandIn) and value.name.startswith("torch.")):
        return value
    match value.name.rpartition(".")[2], value.arguments:
        case "_rebuild_tensor" | "_rebuild_tensor_v2", (typed, offset, shape, strides, *rest):
            return _view(typed, typed.dtype, offset, shape, strides, *rest[2:])
        case "_rebuild_tensor_v3", (typed, offset, shape, strides, _, _, dtype, *flags):
            return _view(typed, dtype.name.removeprefix("torch."), offset, shape, strides, *flags)
        case "_rebuild_qtensor", (typed, offset, shape, strides, scheme, *_):
            layout = Layout(typed.dtype, _numbers(shape), _numbers(strides))
            # To rebuild a quantized tensor, torch first allocates its whole shape, so a damaged
            # shape must be refused here. The densest dtype packs four elements into a byte.
            if math.prod(layout.shape) > 4 * typed.storage.nbytes + MIB:
                raise ValueError(f"a tensor of shape {layout.shape} is larger than its storage")
            integers = Stored(layout, typed.storage, int(offset) * layout.itemsize)
            return Opaque(
                "quantized tensor", _TORCH_ONLY_CURE, {"integers": integers, "scheme": scheme}
            )
        case "_rebuild_sparse_tensor", (_, parts):
            return Opaque("sparse tensor", _TORCH_ONLY_CURE, enumerate(parts))
        case "_rebuild_meta_tensor_no_storage", (dtype, shape, strides, _):
            layout = Layout(dtype.name.removeprefix("torch."), _numbers(shape), _numbers(strides))
            return Stored(layout, SavedStorage("", 0, device="meta"))
        case "_rebuild_from_type_v2", (rebuild, kind, arguments, _) if kind.name == "torch.Tensor":
            return _tensor_or_same(rebuild(*arguments))
        case "_rebuild_from_type_v2", (_, kind, _, state):
            return Opaque(
                kind.name, _subclass_cure(kind.name), state if type(state) is dict else ()
            )
        case name, (inner, *_) if name.startswith(_WRAPPERS):
            return _tensor_or_same(inner)
        case "Size", (lengths,):
            return marked(lengths, Label("torch.Size"))
        case "_get_layout", (name,):
            return marked(name, Label("torch.constant"))
        case "device", parts:
            return marked(":".join(map(pickles.text, parts)), Label("torch.device"))
    return value


def _subclass_cure(name: str) -> str:
    """What to tell a user whose file has a tensor of this subclass."""
    if allowed.find(name):
        return _TORCH_ONLY_CURE
    if name.startswith("torchao."):
        return f"import {name.rpartition('.')[0]!r:.200} first, as --import does for shmtensor-ctl"
    return (
        "pass that tensor subclass to shmtensor.allow_types(), or, if it has no "
        "__tensor_flatten__, save plain tensors"
    )


def _view(
    typed: _Typed, dtype: str, offset: int, shape: Any, strides: Any, flags: Any = None
) -> Stored:
    """A dense tensor that begins `offset` elements into a storage, and must end within it."""
    conj, neg = (bool(flags and flags.get(flag)) for flag in ("conj", "neg"))
    layout = Layout(dtype, _numbers(shape), _numbers(strides), conj, neg)
    (start,) = _numbers([typed.offset + int(offset) * layout.itemsize])
    if layout.extent and start + layout.extent > typed.storage.nbytes:
        raise ValueError(f"a tensor of shape {layout.shape} runs past the end of its storage")
    return Stored(layout, typed.storage, start)


def _numbers(values: Any) -> tuple[int, ...]:
    """A shape, strides or offsets from the pickle, checked to be counts that fit in 64 bits."""
    numbers = tuple(_tensor_or_same(values))
    if not all(type(number) is int and 0 <= number < 1 << 63 for number in numbers):
        raise ValueError("a tensor's shape, strides or offset are not counts of elements")
    return numbers
