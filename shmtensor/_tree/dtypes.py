"""Element types, by the names that manifests give them (which are torch's)."""

import re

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
    if match := _STRING.fullmatch(dtype):
        return int(match[2]) * (4 if match[1] == "<U" else 1)
    if _TIME.fullmatch(dtype):
        return 8
    raise KeyError(dtype)
