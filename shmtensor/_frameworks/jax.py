"""JAX arrays, by way of NumPy's."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

from shmtensor._frameworks import Builder, ViewError, numpy
from shmtensor._frameworks.numpy import compose
from shmtensor._segments.attachment import Attachment
from shmtensor._tree import dtypes
from shmtensor._tree.leaves import Leaf
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor.errors import DeviceError, InvalidRequestError

__all__ = ["check", "compose", "describe", "prepare"]

_DTYPES = dtypes.NUMPY_BUILTIN | set(filter(dtypes.is_ml_dtype, dtypes.ITEMSIZES))


def describe(array: jax.Array) -> Leaf:
    if isinstance(array, jax.core.Tracer):
        raise InvalidRequestError("it is a tracer, which has no data; publish outside jit or grad")
    if array.is_deleted():
        raise InvalidRequestError("it has been deleted or donated; publish it before that")
    if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise InvalidRequestError("it is a random key; publish jax.random.key_data() of it")
    if not array.is_fully_addressable:
        raise DeviceError("other processes hold shards of it; use process_allgather() first")
    platform = next(iter(array.devices())).platform
    if platform != "cpu":
        raise DeviceError(f"it is on a {platform}; move it with jax.device_get() first")
    # This waits for the computation, and joins any shards.
    return numpy.describe(np.asarray(array))


def check(layout: Layout) -> None:
    if layout.dtype not in _DTYPES:
        raise InvalidRequestError(f"JAX has no {layout.dtype}; {numpy.elsewhere(layout.dtype)}")
    numpy.refuse_lazy(layout)
    dtype = dtypes.as_numpy(layout.dtype)
    narrowed = jax.dtypes.canonicalize_dtype(dtype)
    if narrowed != dtype:
        raise InvalidRequestError(
            f"JAX would narrow its {dtype} to {narrowed}; "
            f"set JAX_ENABLE_X64=1, or publish it as {narrowed}"
        )
    dense = Layout.contiguous(layout.dtype, layout.shape).strides
    steps = zip(layout.shape, layout.strides, dense, strict=True)
    if layout.extent and any(length > 1 and found != wanted for length, found, wanted in steps):
        raise InvalidRequestError(
            "it is not contiguous, so JAX would copy it; "
            "publish tensor.contiguous() or np.ascontiguousarray(array)"
        )


def prepare(manifest: Manifest, views: Sequence[int]) -> Builder:
    return partial(_build, manifest, views)


def _build(manifest: Manifest, views: Sequence[int], attachment: Attachment) -> list[jax.Array]:
    for index in {manifest.view_layouts[view] for view in views}:
        check(manifest.layouts[index])  # again, since a program can turn 64 bits off at any time
    sources = numpy.prepare(manifest, views)(attachment)
    # Committed to the CPU, or each call on a machine with a GPU would copy them there.
    arrays: list[jax.Array] = jax.device_put(sources, jax.local_devices(backend="cpu")[0])
    for view, source, array in zip(views, sources, arrays, strict=True):
        if source.size and array.unsafe_buffer_pointer() != source.ctypes.data:
            raise ViewError(
                view,
                "JAX would copy it, as it does a slice that is not aligned to 64 bytes; "
                "publish tensor.clone() or array.copy()",
            )
    return arrays
