"""A SharedList's records: msgpack, with extensions for what msgpack would change or cannot hold."""

import enum
import math
import os
from collections.abc import Callable
from pathlib import PosixPath, PurePosixPath
from typing import Any

import msgpack
import numpy as np

from shmtensor import _frameworks as frameworks
from shmtensor._frameworks import numpy as numpy_adapter
from shmtensor._tree import dtypes
from shmtensor._tree.leaves import Buffer
from shmtensor._tree.manifest import MAX_DEPTH, Layout
from shmtensor.errors import InvalidRequestError, ShmTensorError

_AS_THEY_ARE = frozenset([type(None), bool, float, str, bytes])
_TEXT_ERRORS = "surrogatepass"  # file names need not be valid UTF-8


class Kind(enum.IntEnum):
    TUPLE = 1
    INT = 2
    COMPLEX = 3
    PATH = 4
    PURE_PATH = 5
    SCALAR = 6
    ARRAY = 7
    TENSOR = 8
    CODED = 9


class _Refusal(Exception):
    """A value cannot be stored. Each container adds its key as the error passes through it."""

    path = ""


class _CodecFailure(Exception):
    """Wraps an error from the user's codec, so that it is not reported as a damaged record."""


def _pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, unicode_errors=_TEXT_ERRORS)
    return packed


class Encoder:
    def __init__(self, store: Callable[[Buffer], int], dumps: Callable[[Any], Any] | None) -> None:
        """`store` puts a tensor's bytes beside the records, and returns their offset."""
        self._store, self._dumps = store, dumps

    def encode(self, record: object, index: int) -> bytes:
        try:
            return _pack(self._plain(record, MAX_DEPTH))
        except _Refusal as refusal:
            where = f"items[{index}]{refusal.path[:200]}"
            raise InvalidRequestError(f"cannot share {where}: {refusal}") from refusal.__cause__

    def _plain(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE or (kind is int and -(1 << 63) <= value < 1 << 64):
            return value
        if depth == 0:
            raise _Refusal(f"it is more than {MAX_DEPTH} levels deep, or contains itself")
        if kind not in (dict, list, tuple):
            extension, payload = self._extension(value, depth - 1)
            return msgpack.ExtType(extension, _pack(payload))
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
        return items if kind is list else msgpack.ExtType(Kind.TUPLE, _pack(items))

    def _extension(self, value: Any, depth: int) -> tuple[Kind, object]:
        kind = type(value)
        if kind is int:
            return Kind.INT, hex(value)
        if kind is complex:
            return Kind.COMPLEX, (value.real, value.imag)
        if kind in (PosixPath, PurePosixPath):
            return Kind.PATH if kind is PosixPath else Kind.PURE_PATH, os.fspath(value)
        try:
            if isinstance(value, np.generic):
                scalar = np.asarray(value)
                return Kind.SCALAR, (dtypes.name_of_numpy(scalar.dtype), scalar.tobytes())
            if frameworks.adapter_of(value):
                return self._tensor(value)
            cause = f"its type is {kind.__qualname__}; convert it to plain data"
        except ShmTensorError as error:
            cause = str(error)
        if self._dumps is None:
            raise _Refusal(f"{cause}, or pass a codec, such as codec=pickle")
        try:
            coded = self._dumps(value)
        except Exception as error:
            raise _Refusal(f"the codec failed on it with {error!r}") from error
        return Kind.CODED, self._plain(coded, depth)

    def _tensor(self, value: Any) -> tuple[Kind, object]:
        if isinstance(value, np.ndarray):
            kind, dtype = Kind.ARRAY, numpy_adapter.describe(value).layout.dtype
            dense = np.ascontiguousarray(value, dtypes.as_numpy(dtype))
            raw = dense.reshape(-1).view(np.uint8)
        elif hasattr(value, "untyped_storage"):
            from shmtensor._frameworks.torch import tensors

            kind, (dtype, raw) = Kind.TENSOR, tensors.dense_bytes(value)
        else:
            raise InvalidRequestError("only torch and NumPy are kept; convert it with np.asarray()")
        return kind, (dtype, tuple(value.shape), self._store(raw))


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
        error = InvalidRequestError(f"a record is malformed ({cause!r:.200}); build the list again")
    raise error


def _unpack(packed: Any, data: Buffer, loads: Callable[[Any], Any] | None, depth: int) -> Any:
    # Each level uses so much of the C stack that we would crash before Python's recursion limit.
    if depth < 0:
        raise ValueError(f"it is more than {MAX_DEPTH} levels deep")
    return msgpack.unpackb(
        packed,
        ext_hook=lambda kind, payload: _extended(
            kind, _unpack(payload, data, loads, depth - 1), data, loads
        ),
        strict_map_key=False,
        unicode_errors=_TEXT_ERRORS,
    )


def _check_view(dtype: str, shape: list[int], offset: int, data: Buffer) -> None:
    """Refuse a negative offset or an object dtype, with which NumPy would read wild memory."""
    if min(0, offset, *shape) < 0:
        raise ValueError(f"a view has the shape {shape} and the offset {offset}")
    if (nbytes := math.prod(shape) * dtypes.itemsize(dtype)) and offset + nbytes > len(data):
        raise ValueError(f"a view of shape {shape} from byte {offset} is out of bounds")


def _extended(kind: int, value: Any, data: Buffer, loads: Callable[[Any], Any] | None) -> Any:
    match kind:
        case Kind.TUPLE:
            return tuple(value)
        case Kind.ARRAY:
            dtype, shape, offset = value
            _check_view(dtype, shape, offset, data)
            return np.ndarray(shape, dtypes.as_numpy(dtype), data, offset)
        case Kind.TENSOR:
            dtype, shape, offset = value
            _check_view(dtype, shape, offset, data)
            torch_adapter: Any = frameworks.adapter("torch")
            return torch_adapter.over_buffer(data, offset, Layout.contiguous(dtype, shape))
        case Kind.PATH:
            return PosixPath(value)
        case Kind.PURE_PATH:
            return PurePosixPath(value)
        case Kind.SCALAR:
            dtypes.itemsize(value[0])  # refuses what no manifest could name
            return np.frombuffer(value[1], dtypes.as_numpy(value[0]))[0]
        case Kind.INT:
            return int(value, 16)
        case Kind.COMPLEX:
            return complex(*value)
        case Kind.CODED if loads:
            try:
                return loads(value)
            except Exception as error:
                raise _CodecFailure(error) from None
        case Kind.CODED:
            raise InvalidRequestError("this record needs the codec that its list was built with")
    raise ValueError(f"it has a value of the unknown kind {kind}")
