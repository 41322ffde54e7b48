"""A record: msgpack, with extensions for what msgpack would change or cannot hold.

The bytes of its tensors lie beside it. A `SharedList` is made of records, and so are the items of
queues and caches.
"""

import enum
import functools
import os
from collections.abc import Callable
from pathlib import PosixPath, PurePosixPath
from typing import Any

import msgpack
import numpy as np

from shmtensor import _frameworks as frameworks
from shmtensor._items import sample_types
from shmtensor._items.codecs import Coder
from shmtensor._tree import dtypes, labels
from shmtensor._tree.devices import HOST
from shmtensor._tree.leaves import Buffer, Composite, Deferred, Leaf, Source
from shmtensor._tree.manifest import MAX_DEPTH, Layout
from shmtensor.errors import InvalidRequestError, ShmTensorError

_AS_THEY_ARE = frozenset([type(None), bool, float, str, bytes])
_TEXT_ERRORS = "surrogatepass"  # file names need not be valid UTF-8


class Extension(enum.IntEnum):
    TUPLE = 1
    INT = 2
    COMPLEX = 3
    PATH = 4
    PURE_PATH = 5
    SCALAR = 6
    ARRAY = 7
    TENSOR = 8
    CODED = 9
    LABELLED = 10
    COMPOSITE = 11


class _Refusal(Exception):
    """A value cannot be stored. Each container adds its key as the error passes through it."""

    path = ""


class _CodecFailure(Exception):
    """Wraps an error from the user's codec, so that it is not reported as a damaged record."""


def _pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, unicode_errors=_TEXT_ERRORS)
    return packed


def _extension_of(kind: Extension, payload: object) -> msgpack.ExtType:
    return tuple.__new__(msgpack.ExtType, (kind, _pack(payload)))  # its own checks are slow


def alignment(nbytes: int) -> int:
    return 64 if nbytes >= 1024 else 16


class Encoder:
    def __init__(
        self, store: Callable[[Leaf, int], int], coder: Coder | None, *, as_is: bool = False
    ) -> None:
        """`store` puts a tensor's so many bytes beside the records, and returns their offset.

        `as_is` keeps the order of a tensor's axes in memory, and stores only once a tensor that
        appears twice. Otherwise every tensor comes back contiguous, with bytes of its own.
        """
        self._store, self._coder, self._as_is = store, coder, as_is
        self._seen: dict[int, tuple[Any, tuple[Extension, object]]] = {}  # by the tensor's id

    def encode(self, record: object, failure: str) -> bytes:
        """If the record cannot be stored, the error begins with `failure`."""
        try:
            return _pack(self._plain(record, MAX_DEPTH))
        except _Refusal as refusal:
            message = f"{failure}{refusal.path[:200]}: {refusal}"
            raise InvalidRequestError(message) from refusal.__cause__

    def _plain(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE or (kind is int and -(1 << 63) <= value < 1 << 64):
            return value
        if depth == 0:
            raise _Refusal(f"it is more than {MAX_DEPTH} levels deep, or contains itself")
        if kind not in (dict, list, tuple):
            extension, payload = self._extension(value, depth - 1)
            return _extension_of(extension, payload)
        plain = {}
        for key, item in value.items() if kind is dict else enumerate(value):
            try:
                plain[self._plain(key, depth - 1)] = self._plain(item, depth - 1)
            except _Refusal as refusal:
                refusal.path = f"[{key!r}]{refusal.path}"
                raise
        if kind is dict:
            return plain
        items = list(plain.values())
        return items if kind is list else _extension_of(Extension.TUPLE, items)

    def _extension(self, value: Any, depth: int) -> tuple[Extension, object]:
        kind = type(value)
        if kind is int:
            return Extension.INT, hex(value)
        if kind is complex:
            return Extension.COMPLEX, (value.real, value.imag)
        if kind in (PosixPath, PurePosixPath):
            return Extension.PATH if kind is PosixPath else Extension.PURE_PATH, os.fspath(value)
        try:
            if isinstance(value, np.generic):
                scalar = np.asarray(value)
                return Extension.SCALAR, (dtypes.name_of_numpy(scalar.dtype), scalar.tobytes())
            if isinstance(leaf := frameworks.describe(value), Source | Deferred):
                return self._tensor(value, leaf)
            # A codec comes first, since it gives back the very class where we give a likeness.
            if self._coder is None:
                if isinstance(leaf, Composite):
                    return Extension.COMPOSITE, (
                        leaf.kind,
                        leaf.params,
                        self._plain(leaf.parts, depth),
                    )
                if row := sample_types.type_of(value):
                    plain, details = row.split(value)
                    return Extension.LABELLED, (
                        row.name,
                        labels.pack(details),
                        self._plain(plain, depth),
                    )
            cause = f"its type is {kind.__qualname__}; convert it to plain data"
        except ShmTensorError as error:
            cause = str(error)
        if self._coder is None:
            raise _Refusal(f"{cause}, or pass a codec, such as codec=pickle")
        try:
            coded = self._coder.encode(value)
        except Exception as error:
            raise _Refusal(f"the codec failed on it with {error!r}") from error
        return Extension.CODED, self._plain(coded, depth)

    def _tensor(self, value: Any, leaf: Leaf) -> tuple[Extension, object]:
        if seen := self._seen.get(id(value)):
            return seen[1]
        kind = Extension.ARRAY if isinstance(value, np.ndarray) else Extension.TENSOR
        if kind is Extension.TENSOR and not hasattr(value, "untyped_storage"):
            raise InvalidRequestError("only torch and NumPy are kept; convert it with np.asarray()")
        layout = leaf.layout
        contiguous, nbytes, is_dense = _as_contiguous(layout)
        view: list[object] = [layout.dtype, layout.shape]
        if leaf.device == HOST and (layout == contiguous or (self._as_is and is_dense)):
            view.append(self._store(leaf, nbytes))
            if layout != contiguous:
                view.append(layout.strides)
        else:
            gather = functools.partial(_gather, kind, value, contiguous)
            view.append(self._store(Deferred(contiguous, gather), nbytes))
        if self._as_is:
            self._seen[id(value)] = value, (kind, view)
        return kind, view


@functools.lru_cache(1024)
def _as_contiguous(layout: Layout) -> tuple[Layout, int, bool]:
    """Also its size, and whether `layout` holds the same bytes in another order."""
    contiguous, reached = Layout.contiguous(layout.dtype, layout.shape), 1
    for stride, length in sorted(zip(layout.strides, layout.shape, strict=True)):
        reached *= length if stride == reached or length == 1 else 0
    return contiguous, contiguous.extent, bool(reached) and not (layout.conj or layout.neg)


def _gather(kind: Extension, value: Any, layout: Layout, buffer: Buffer) -> None:
    _viewer(kind, layout)(buffer, 0)[...] = value if kind is Extension.ARRAY else value.detach()


@functools.lru_cache(1024)
def _viewer(kind: int, layout: Layout) -> Callable[[Buffer, int], Any]:
    """A function that gives the tensor at an offset in a buffer."""
    if kind == Extension.ARRAY:
        shape, dtype, strides = layout.shape, dtypes.as_numpy(layout.dtype), layout.byte_strides
        return lambda buffer, offset: np.ndarray(shape, dtype, buffer, offset, strides)
    torch_adapter: Any = frameworks.adapter("torch")
    return functools.partial(torch_adapter.over_buffer, layout=layout)


def decode(packed: memoryview | bytes, data: Buffer, loads: Callable[[Any], Any] | None) -> Any:
    """A record. Its tensors and arrays are views of `data`."""
    try:
        return _unpack(packed, data, loads, MAX_DEPTH + 1)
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
        error = InvalidRequestError(f"a record is malformed ({cause!r:.200}); store it again")
    raise error


def _unpack(packed: Any, data: Buffer, loads: Callable[[Any], Any] | None, depth: int) -> Any:
    # Each level uses so much of the C stack that we would crash before Python's recursion limit.
    if depth < 0:
        raise ValueError(f"it is more than {MAX_DEPTH} levels deep")

    def extended(kind: int, payload: bytes) -> Any:
        if kind != Extension.ARRAY and kind != Extension.TENSOR:
            return _extended(kind, _unpack(payload, data, loads, depth - 1), loads)
        viewer, offset, end = _view_in(kind, payload)
        if end > len(data):
            raise ValueError(f"a view from byte {offset} to {end} is out of bounds")
        return viewer(data, offset)

    return msgpack.unpackb(
        packed, ext_hook=extended, strict_map_key=False, unicode_errors=_TEXT_ERRORS
    )


@functools.lru_cache(1024)
def _view_in(kind: int, payload: bytes) -> tuple[Callable[[Buffer, int], Any], int, int]:
    """Refuses a negative offset or an object dtype, with which NumPy would read wild memory."""
    dtype, shape, offset, *strides = msgpack.unpackb(payload, use_list=False)
    layout = Layout(dtype, shape, *strides[:1]) if strides else Layout.contiguous(dtype, shape)
    dtypes.itemsize(dtype)
    if min(0, offset, *shape, *layout.strides) < 0 or len(shape) != len(layout.strides):
        raise ValueError(f"a view has the shape {shape} and the offset {offset}")
    return _viewer(kind, layout), offset, (extent := layout.extent) and offset + extent


def _extended(kind: int, value: Any, loads: Callable[[Any], Any] | None) -> Any:
    match kind:
        case Extension.TUPLE:
            return tuple(value)
        case Extension.LABELLED:
            name, details, plain = value
            with labels.malformed(f"a record's {name!s:.80}"):
                return sample_types.TABLE[name].join(plain, labels.unpack(details))
        case Extension.COMPOSITE:
            return frameworks.adapter("torch").compose(*value)
        case Extension.PATH:
            return PosixPath(value)
        case Extension.PURE_PATH:
            return PurePosixPath(value)
        case Extension.SCALAR:
            dtypes.itemsize(value[0])  # refuses what no manifest could name
            return np.frombuffer(value[1], dtypes.as_numpy(value[0]))[0]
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
    raise ValueError(f"it has a value of the unknown kind {kind}")
