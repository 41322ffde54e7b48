"""NumPy arrays. bfloat16 and the fp8 kinds come from the ml_dtypes package."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from shmtensor._frameworks import Builder, arrays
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


@functools.lru_cache(4096)
def _form(layout: Layout) -> arrays.Form:
    return arrays.Form.of(layout, dtypes.as_numpy(layout.dtype))


def prepare(manifest: Manifest, views: Sequence[int]) -> Builder:
    of_views = arrays.picker(views)
    used = set(of_views(manifest.view_layouts))
    forms = [_form(each) if n in used else None for n, each in enumerate(manifest.layouts)]
    empty = {}  # the layouts of the views that have no storage, by their places in the result
    if NO_STORAGE in manifest.view_storages:
        for place, view in enumerate(views):
            if manifest.view_storages[view] == NO_STORAGE:
                empty[place] = manifest.layouts[manifest.view_layouts[view]]
        views = [view for place, view in enumerate(views) if place not in empty]
    build_stored = arrays.prepare(manifest, views, forms)

    def build(attachment: Attachment) -> list[Any]:
        built = list(build_stored(attachment))
        for place, layout in empty.items():
            built.insert(place, np.empty(layout.shape, dtypes.as_numpy(layout.dtype)))
        if attachment.mode == "read_only":
            for array in built:
                array.setflags(write=False)
        return built

    return build


def compose(kind: str, params: dict[str, Any], parts: list[Any]) -> NoReturn:
    raise InvalidRequestError(f"it is a {kind} tensor, which needs framework='torch'")
