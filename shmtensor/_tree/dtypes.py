"""Element types, by the names that manifests give them (which are torch's)."""

from __future__ import annotations

import functools
import re
from typing import Any

from shmtensor._os.late_imports import np
from shmtensor.errors import InvalidRequestError

_BY_SIZE = {
    1: "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
    " float8_e5m3fnu float4_e2m1fn_x2 bits8 bits1x8 bits2x4 bits4x2"
    " int1 int2 int3 int4 int5 int6 int7 uint1 uint2 uint3 uint4 uint5 uint6 uint7",
    2: "uint16 int16 float16 bfloat16 bits16",
    4: "uint32 int32 float32 complex32 bcomplex32",
    8: "uint64 int64 float64 complex64",
    16: "complex128",
}
ITEMSIZES = {name: size for size, names in _BY_SIZE.items() for name in names.split()}

# Types that NumPy has itself, under the same names.
NUMPY_BUILTIN = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)

# Fixed-width strings and times exist in NumPy alone, and go by its type strings.
_STRING = re.compile(r"(\|S|<U)([1-9][0-9]{0,7})")
_TIME = re.compile(r"<[Mm]8(\[([1-9][0-9]{0,8})?([YMWDhms]|[munpfa]s)\])?")


def itemsize(dtype: str) -> int:
    """Bytes per element. Raises KeyError for an unknown type."""
    if dtype in ITEMSIZES:
        return ITEMSIZES[dtype]
    match = _STRING.fullmatch(dtype)
    if match:
        return int(match[2]) * (4 if match[1] == "<U" else 1)
    if _TIME.fullmatch(dtype):
        return 8
    raise KeyError(dtype)


def is_ml_dtype(name: str) -> bool:
    """Whether NumPy gets this type from the package ml_dtypes."""
    return name in ITEMSIZES and name.startswith(("bfloat16", "float8"))


@functools.lru_cache(256)
def name_of_numpy(dtype: np.dtype[Any]) -> str:
    """A manifest's name for a NumPy dtype. Raises if arrays of it cannot be shared."""
    if dtype.name in NUMPY_BUILTIN or is_ml_dtype(dtype.name):
        return dtype.name
    name = dtype.newbyteorder("<").str if dtype.kind in "SUMm" else ""
    try:
        itemsize(name)
    except KeyError:
        cure = "publish a dict of its fields" if dtype.names else "convert it with astype()"
        raise InvalidRequestError(f"its dtype, {dtype}, cannot be shared; {cure}") from None
    return name


@functools.lru_cache(256)
def as_numpy(name: str) -> np.dtype[Any]:
    """The NumPy dtype for a manifest's name. Raises if NumPy has none."""
    if is_ml_dtype(name):
        try:
            import ml_dtypes
        except ImportError:
            raise InvalidRequestError(f"NumPy needs 'pip install ml_dtypes' for {name}") from None
        kind: type[np.generic] | None = getattr(ml_dtypes, name, None)
        if kind:
            return np.dtype(kind)
    if name in ITEMSIZES and name not in NUMPY_BUILTIN:
        raise InvalidRequestError(f"NumPy has no {name}; use framework='torch'")
    return np.dtype(name)
