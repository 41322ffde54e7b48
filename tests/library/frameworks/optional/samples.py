"""What the Paddle and JAX cases have in common."""

from types import SimpleNamespace

import ml_dtypes  # noqa: F401 (gives NumPy the names of bfloat16 and fp8)
import numpy as np

from tests.harness import mapped_file

MATRIX = np.arange(24, dtype="float32").reshape(4, 6)
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "float16", "float32", "complex64"]
DTYPES += ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
WIDE_DTYPES = ["int64", "float64", "complex128"]


def shapes_of(dtype):
    array = MATRIX.astype(dtype)
    return [array, array[1, 2, ...].copy(), array[:1].copy().T, array[:0]]


def contents(arrays):
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


def is_the_daemons(address):
    return mapped_file(SimpleNamespace(data_ptr=lambda: address)).startswith("/memfd:")
