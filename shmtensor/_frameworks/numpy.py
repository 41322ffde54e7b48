"""NumPy arrays. bfloat16 and the fp8 kinds come from the ml_dtypes package."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from shmtensor._segments.attachment import Attachment
from shmtensor._tree import dtypes
from shmtensor._tree.leaves import Deferred, Leaf, Source
from shmtensor._tree.manifest import NO_STORAGE, Layout, Manifest
from shmtensor.errors import InvalidRequestError


def describe(array: NDArray[Any]) -> Leaf:
    if type(array) not in (np.ndarray, np.memmap):
        raise InvalidRequestError(
            f"it is a {type(array).__name__}, and would come back as a plain array; "
            "convert it with np.asarray()"
        )
    name = dtypes.name_of_numpy(array.dtype)
    itemsize = array.itemsize
    if array.dtype.isnative and all(step >= 0 and step % itemsize == 0 for step in array.strides):
        strides = tuple([step // itemsize for step in array.strides])
        return Source(Layout(name, array.shape, strides), array.ctypes.data, array)
    # The array is reversed, is one field of an array of records, or has the other byte order. A
    # manifest cannot describe such a view, so its values are copied into a contiguous one.
    return Deferred(
        Layout.contiguous(name, array.shape),
        lambda buffer: np.copyto(np.ndarray(array.shape, dtypes.as_numpy(name), buffer), array),
    )


def check(layout: Layout) -> None:
    dtypes.as_numpy(layout.dtype)
    refuse_lazy(layout)


def refuse_lazy(layout: Layout) -> None:
    """Raise for a view that torch has only flagged as conjugated or negated."""
    if layout.conj or layout.neg:
        raise InvalidRequestError(
            "it is a lazy conj or neg view, which only torch has; "
            "publish tensor.resolve_conj().resolve_neg()"
        )


def elsewhere(dtype: str) -> str:
    """The cure for a dtype that another framework lacks."""
    torch_only = dtype in dtypes.ITEMSIZES and dtype not in dtypes.NUMPY_BUILTIN
    return f"use framework={'torch' if torch_only else 'numpy'!r}, or publish it as another dtype"


def rebuild(manifest: Manifest, views: Sequence[int], attachment: Attachment) -> list[Any]:
    arrays = []
    for view in views:
        layout = manifest.layouts[manifest.view_layouts[view]]
        dtype = dtypes.as_numpy(layout.dtype)
        storage = manifest.view_storages[view]
        if storage == NO_STORAGE:
            array = np.empty(layout.shape, dtype)
        else:
            buffer = attachment.buffers[manifest.storage_segments[storage]]
            offset = manifest.storage_offsets[storage] + manifest.view_offsets[view]
            array = np.ndarray(layout.shape, dtype, buffer, offset, layout.byte_strides)
        if attachment.mode == "read_only":
            array.flags.writeable = False
        arrays.append(array)
    return arrays


def compose(kind: str, params: dict[str, Any], parts: list[Any]) -> NoReturn:
    raise InvalidRequestError(f"it is a {kind} tensor, which needs framework='torch'")
