"""A record: msgpack, with extensions for what msgpack would change or cannot hold.

The bytes of its tensors lie beside it. A `SharedList` is made of records, and so are the items of
queues and caches. A record names each tensor by its dtype, its shape and an offset in those bytes,
so reading one copies no tensor.

The daemon checks no record, and any process that shares one may have damaged it. So `decode` checks
that each view lies within the bytes, and runs no code but the reader's own codec.
"""

import enum
import functools
import operator
import os
from collections.abc import Callable
from pathlib import PosixPath, PurePosixPath
from typing import Any, NamedTuple

import msgpack
import msgspec
import numpy as np

from shmtensor import _frameworks as frameworks
from shmtensor._items import sample_types
from shmtensor._items.codecs import Coder
from shmtensor._tree import dtypes, labels
from shmtensor._tree.devices import HOST
from shmtensor._tree.leaves import Buffer, Composite, Deferred, Leaf, Source
from shmtensor._tree.manifest import MAX_DEPTH, Layout, dense_size
from shmtensor._units import MIB
from shmtensor.errors import InvalidRequestError, ShmTensorError

_AS_THEY_ARE = frozenset([type(None), bool, float, str, bytes])
_SCALARS = _AS_THEY_ARE | {int}
_LONG = 8  # a list of this length is worth checking as a whole
_TEXT_ERRORS = "surrogatepass"  # file names need not be valid UTF-8


class Extension(enum.IntEnum):
    """These numbers are in stored data, and so can never change."""

    TUPLE = 1
    INT = 2  # one that needs more than 64 bits
    COMPLEX = 3
    PATH = 4
    PURE_PATH = 5
    SCALAR = 6  # NumPy's
    ARRAY = 7
    TENSOR = 8
    CODED = 9  # what the user's codec made of an object
    LABELLED = 10  # an object of one of the classes in `sample_types`
    COMPOSITE = 11  # a tensor that is made of several, such as a sparse one


# Plain ints, which are faster to look up than an enum's members.
_ARRAY = Extension.ARRAY.value
_TENSOR = Extension.TENSOR.value
_TUPLE = Extension.TUPLE.value
_VIEWS = (_ARRAY, _TENSOR)
_PATHS = {PosixPath: Extension.PATH, PurePosixPath: Extension.PURE_PATH}
SIMPLE_DTYPES = {np.dtype(name): name for name in dtypes.NUMPY_BUILTIN}
_SHORT_EXTENSION = 0xC7  # the first byte of one in msgpack; its length and its kind follow
LONE_ARRAY = bytes([_SHORT_EXTENSION, _ARRAY])  # the first and third bytes of such a record


# A tensor's offset and size, its bytes, and the tensor itself. The bytes are given as an address,
# as a buffer, or as a function that writes them to a buffer.
Piece = tuple[int, int, int | memoryview | Callable[[Buffer], object], object]


class _Refusal(Exception):
    """A value cannot be stored. Each container adds its key as the error passes through it."""

    path = ""


class _CodecFailure(Exception):
    """Wraps an error from the user's codec, so that it is not reported as a damaged record."""


# What reading a record takes: the bytes of its tensors, and the codec's `loads` if there is one.
_Context = tuple[Buffer, Callable[[Any], Any] | None]


class _Records(labels.Dialect):
    """How a record's extensions are read."""

    tuple_code = Extension.TUPLE.value
    scalar_code = Extension.SCALAR.value
    view_codes = _VIEWS
    text_errors = _TEXT_ERRORS

    def view(self, code: int, payload: bytes, context: _Context) -> Any:
        data, _ = context
        view, offset, end = _view_in(code, payload)
        if end > len(data):
            raise ValueError(f"a view from byte {offset} to {end} is out of bounds")
        return view(data, offset)

    def rebuild(self, code: int, value: Any, context: _Context) -> Any:
        _, loads = context
        match code:
            case Extension.LABELLED:
                name, details, plain = value
                with labels.malformed("a record's value"):
                    return sample_types.TABLE[name].join(plain, labels.unpack(details))
            case Extension.COMPOSITE:
                if not all(map(frameworks.adapter_of, value[2])):
                    raise TypeError("a tensor's parts are not tensors")
                with labels.malformed("a record's tensor"):
                    return torch_adapter().compose(*value)
            case Extension.PATH:
                return PosixPath(value)
            case Extension.PURE_PATH:
                return PurePosixPath(value)
            case Extension.INT:
                return int(value, 16)
            case Extension.COMPLEX:
                return complex(*value)
            case Extension.CODED if loads:
                try:
                    return loads(value)
                except Exception as error:
                    raise _CodecFailure(error) from None
            case Extension.CODED:
                raise InvalidRequestError("this record needs the codec that it was stored with")
        raise ValueError(f"it has a value of the unknown kind {code}")


_RECORDS = _Records()
_extension_of = _RECORDS.extension
_pack_plain = msgspec.msgpack.encode  # the same format, several times faster, but no `ExtType`


def alignment(nbytes: int) -> int:
    """Where a tensor of this size may begin. A small one is not worth a cache line's padding."""
    return 64 if nbytes >= 1024 else 16


class Encoder:
    """Encodes one record. Its tensors' bytes are not copied, but listed in `pieces`."""

    def __init__(self, start: int, coder: Coder | None, *, as_is: bool = False) -> None:
        """The pieces get offsets from `start` on, and reach to `end`.

        `as_is` keeps the order of a tensor's axes in memory, and stores only once a tensor that
        appears twice. Otherwise every tensor comes back contiguous, with bytes of its own.
        """
        self.pieces: list[Piece] = []
        self.end = start
        self._coder = coder
        self._as_is = as_is
        self._seen: dict[int, msgpack.ExtType] = {}  # by the tensor's id
        self._checks_each_int = False
        self.needs_codec = False
        self._is_plain = True  # whether the record has needed no extension
        self.plain_copy: Any = None  # if so, what decoding it would give

    def encode(self, record: object, failure: str) -> bytes:
        """If the record cannot be stored, the error begins with `failure`."""
        start = self.end
        count = len(self.pieces)
        try:
            return self._encode(record, failure)
        except OverflowError:  # a long list has an int that needs an extension
            self.end = start
            del self.pieces[count:]
            self._seen.clear()
            self._checks_each_int = True
            return self._encode(record, failure)

    def _encode(self, record: object, failure: str) -> bytes:
        try:
            plain = self._plain(record, MAX_DEPTH)
        except _Refusal as refusal:
            message = f"{failure}{refusal.path[:200]}: {refusal}"
            raise InvalidRequestError(message) from refusal.__cause__
        if self._is_plain:
            self.plain_copy = plain
            try:
                return _pack_plain(plain)
            except UnicodeEncodeError:
                pass
        packed: bytes = msgpack.Packer(unicode_errors=_TEXT_ERRORS).pack(plain)
        return packed

    def _plain(self, value: Any, depth: int) -> Any:
        """The value in the types that msgpack gives back unchanged, and extensions for the rest."""
        kind = type(value)
        if kind in _AS_THEY_ARE or (kind is int and -(1 << 63) <= value < 1 << 64):
            return value
        if depth == 0:
            raise _Refusal(f"it is more than {MAX_DEPTH} levels deep, or contains itself")
        if kind is dict:
            return self._plain_dict(value, depth - 1)
        if kind is list:
            return self._plain_list(value, depth - 1)
        self._is_plain = False
        if kind is tuple:
            return _extension_of(_TUPLE, self._plain_list(value, depth - 1))
        found = self._seen.get(id(value)) or self._simple_tensor(value)
        return found or self._extension(value, depth - 1)

    def _plain_dict(self, value: dict[Any, Any], depth: int) -> dict[Any, Any]:
        plain = {}
        for key, item in value.items():
            try:
                plain[key if type(key) is str else self._plain(key, depth)] = self._plain(
                    item, depth
                )
            except _Refusal as refusal:
                refusal.path = f"[{key!r}]{refusal.path}"
                raise
        return plain

    def _plain_list(self, value: list[Any] | tuple[Any, ...], depth: int) -> list[Any]:
        if len(value) >= _LONG and not self._checks_each_int and _are_scalars(value):
            return list(value)
        plain: list[Any] = []
        try:
            for item in value:
                plain.append(self._plain(item, depth))
        except _Refusal as refusal:
            refusal.path = f"[{len(plain)}]{refusal.path}"
            raise
        return plain

    def _simple_tensor(self, value: Any) -> msgpack.ExtType | None:
        """As `_tensor` for the usual one, contiguous and in host memory, in far less time."""
        if type(value) is np.ndarray:
            # A larger one goes by its address, so that other threads can run while it is copied.
            if value.dtype in SIMPLE_DTYPES and value.flags.c_contiguous and 0 < value.nbytes < MIB:
                view = (_ARRAY, SIMPLE_DTYPES[value.dtype], value.shape)
                return self._add(value, value.data.cast("B"), value.nbytes, view)
        elif type(value).__module__ == "torch":
            found = torch_adapter().simple_bytes(value)
            if found:
                source, dtype = found
                return self._add(value, source, value.nbytes, (_TENSOR, dtype, value.shape))
        return None

    def _add(self, value: Any, source: Any, nbytes: int, view: tuple[Any, ...]) -> msgpack.ExtType:
        """Give a tensor its offset. `view` is the other arguments of `_view_at`."""
        offset = self.end + -self.end % alignment(nbytes)
        self.pieces.append((offset, nbytes, source, value))
        self.end = offset + nbytes
        extension = _view_at(offset, *view)
        if self._as_is:
            self._seen[id(value)] = extension
        return extension

    def _extension(self, value: Any, depth: int) -> msgpack.ExtType:
        """Anything but a plain value or container. What has no extension goes to the codec."""
        kind = type(value)
        if kind is int:
            return _extension_of(Extension.INT, hex(value))
        if kind is complex:
            return _extension_of(Extension.COMPLEX, (value.real, value.imag))
        if kind in _PATHS:
            return _extension_of(_PATHS[kind], os.fspath(value))
        try:
            if isinstance(value, np.generic):
                return _RECORDS.scalar(value)
            leaf = frameworks.describe(value)
            if isinstance(leaf, Source | Deferred):
                return self._tensor(value, leaf)
            # A codec comes first, since it gives back the very class where we give a likeness.
            if self._coder is None and isinstance(leaf, Composite):
                parts = self._plain(leaf.parts, depth)
                return _extension_of(Extension.COMPOSITE, (leaf.kind, leaf.params, parts))
            row = sample_types.type_of(value) if self._coder is None else None
            if row:
                plain, details = row.split(value)
                labelled = (row.name, labels.pack(details), self._plain(plain, depth))
                return _extension_of(Extension.LABELLED, labelled)
            cause = f"its type is {kind.__qualname__}; convert it to plain data"
        except ShmTensorError as error:
            cause = str(error)
        if self._coder is None:
            raise _Refusal(f"{cause}, or pass a codec, such as codec=pickle")
        try:
            coded = self._coder.encode(value)
        except Exception as error:
            raise _Refusal(f"the codec failed on it with {error!r}") from error
        self.needs_codec = True
        return _extension_of(Extension.CODED, self._plain(coded, depth))

    def _tensor(self, value: Any, leaf: Leaf) -> msgpack.ExtType:
        """Its bytes are taken as they lie if that will do, and are otherwise gathered."""
        kind = _ARRAY if isinstance(value, np.ndarray) else _TENSOR
        layout = leaf.layout
        if kind == _TENSOR and not hasattr(value, "untyped_storage"):
            raise InvalidRequestError("only torch and NumPy are kept; convert it with np.asarray()")
        contiguous, nbytes, is_dense = _as_contiguous(layout)
        view = (kind, layout.dtype, layout.shape)
        if isinstance(leaf, Source) and leaf.device == HOST:
            if layout == contiguous:
                return self._add(value, leaf.address, nbytes, view)
            if self._as_is and is_dense:
                return self._add(value, leaf.address, nbytes, (*view, layout.strides))
        return self._add(value, functools.partial(_gather, kind, value, contiguous), nbytes, view)


def _are_scalars(values: list[Any] | tuple[Any, ...]) -> bool:
    """Whether each has one of the `_SCALARS` as its very type. No Python code runs for each."""
    first = type(values[0])
    if first not in _SCALARS:
        return False
    is_uniform = operator.countOf(map(type, values), first) == len(values)
    return is_uniform or _SCALARS.issuperset(map(type, values))


@functools.cache
def torch_adapter() -> Any:
    return frameworks.adapter("torch")


@functools.lru_cache(1024)
def _view_at(offset: int, kind: int, dtype: str, shape: Any, *strides: Any) -> msgpack.ExtType:
    """A tensor's extension. It is cached, since the items of one queue tend to be alike."""
    return _extension_of(kind, (dtype, shape, offset, *strides))


def of_lone_tensor(offset: int, kind: int, dtype: str, shape: tuple[int, ...]) -> bytes:
    """The record that is just one contiguous tensor."""
    packed: bytes = msgpack.packb(_view_at(offset, kind, dtype, shape))
    return packed


@functools.lru_cache(1024)
def _as_contiguous(layout: Layout) -> tuple[Layout, int, bool]:
    """Also its size, and whether `layout` holds the same bytes in another order."""
    contiguous = Layout.contiguous(layout.dtype, layout.shape)
    is_reordered = dense_size(layout) > 0 and not (layout.conj or layout.neg)
    return contiguous, contiguous.extent, is_reordered


def _gather(kind: int, value: Any, layout: Layout, buffer: Buffer) -> None:
    """Have the tensor's own framework copy it, from any strides or device, into `buffer`."""
    viewer(kind, layout)(buffer, 0)[...] = value if kind == _ARRAY else value.detach()


@functools.lru_cache(1024)
def viewer(kind: int, layout: Layout) -> Callable[[Buffer, int], Any]:
    """A function that gives the tensor at an offset in a buffer."""
    if kind == Extension.ARRAY:
        shape = layout.shape
        dtype = dtypes.as_numpy(layout.dtype)
        strides = layout.byte_strides
        return lambda buffer, offset: np.ndarray(shape, dtype, buffer, offset, strides)
    return torch_adapter().viewer(layout)  # type: ignore[no-any-return]


def decode(packed: memoryview | bytes, data: Buffer, loads: Callable[[Any], Any] | None) -> Any:
    """A record. Its tensors and arrays are views of `data`."""
    try:
        if packed[0] == _SHORT_EXTENSION and packed[1] + 3 == len(packed):
            # A lone tensor, or a short tuple, is read much faster without msgpack's outer call.
            if packed[2] in _VIEWS:
                return _RECORDS.view(packed[2], bytes(packed[3:]), (data, loads))
            if packed[2] == _TUPLE:
                return tuple(_RECORDS.unpack(packed[3:], MAX_DEPTH, (data, loads)))
        return _RECORDS.unpack(packed, MAX_DEPTH + 1, (data, loads))
    except _CodecFailure as failure:
        error = failure.args[0]
    except (
        ArithmeticError,
        LookupError,
        RuntimeError,
        SystemError,
        TypeError,
        ValueError,
    ) as cause:
        if isinstance(cause, ShmTensorError):
            raise
        what = f"{type(cause).__name__}: {cause!s:.200}"  # its repr may print a damaged tensor
        error = InvalidRequestError(f"a record is malformed ({what}); store it again")
    raise error


class ArrayLayout(NamedTuple):
    """The arguments of `np.ndarray` for an array in a record's bytes, and where it ends."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    strides: tuple[int, ...] | None
    end: int


@functools.lru_cache(1024)
def lone_array(packed: bytes) -> ArrayLayout | None:
    """None unless the record is just one sound array. `decode` reads, or refuses, any other."""
    if packed[:3:2] != LONE_ARRAY or packed[1] + 3 != len(packed):
        return None
    try:
        _, offset, end = _view_in(_ARRAY, packed[3:])
        dtype, shape, _, *strides = msgpack.unpackb(packed[3:], use_list=False)
        in_bytes = Layout(dtype, shape, strides[0]).byte_strides if strides else None
        layout = ArrayLayout(shape, dtypes.as_numpy(dtype), offset, in_bytes, end)
        np.broadcast_to(np.empty((), layout.dtype), shape)  # raises for a shape that cannot be
    except (ArithmeticError, LookupError, ShmTensorError, TypeError, ValueError):
        return None
    return layout if end and all(type(each) is int for each in (offset, *shape)) else None


@functools.lru_cache(1024)
def _view_in(kind: int, payload: bytes) -> tuple[Callable[[Buffer, int], Any], int, int]:
    """The reverse of `_view_at`: the tensor's viewer, and where its bytes start and end.

    It refuses a negative offset or an object dtype, with which NumPy would read wild memory.
    """
    dtype, shape, offset, *strides = msgpack.unpackb(payload, use_list=False)
    layout = Layout(dtype, shape, *strides[:1]) if strides else Layout.contiguous(dtype, shape)
    dtypes.itemsize(dtype)
    if min(0, offset, *shape, *layout.strides) < 0 or len(shape) != len(layout.strides):
        raise ValueError(f"a view has the shape {shape} and the offset {offset}")
    extent = layout.extent
    end = offset + extent if extent else 0  # an empty tensor is in bounds wherever it is
    return viewer(kind, layout), offset, end
