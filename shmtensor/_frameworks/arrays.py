"""Many NumPy arrays over an attachment's memory. torch's tensors are made from such arrays too.

This is most of the time of a large `get`, so each loop is a `map` or an `itemgetter`, which runs
in C.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shmtensor._segments.attachment import Attachment
from shmtensor._tree.manifest import Layout, Manifest

_ARRAY: Any = np.ndarray


class Form(NamedTuple):
    """A layout in NumPy's terms. Strides count bytes, and are None if they are the usual ones."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None

    @classmethod
    def of(cls, layout: Layout, dtype: np.dtype[Any]) -> Self:
        is_usual = layout == Layout.contiguous(layout.dtype, layout.shape)
        return cls(layout.shape, dtype, None if is_usual else layout.byte_strides)


def picker(indexes: Sequence[int]) -> Callable[[Any], Sequence[Any]]:
    """A function that takes these items from a sequence."""
    if len(indexes) > 1 and indexes != range(len(indexes)):
        return operator.itemgetter(*indexes)
    start = indexes[0] if indexes else 0  # a slice, since `itemgetter` gives a single item bare
    return operator.itemgetter(slice(start, start + len(indexes)))


def prepare(
    manifest: Manifest, views: Sequence[int], forms: Sequence[Form | None]
) -> Callable[[Attachment], Iterator[NDArray[Any]]]:
    """A function that gives a new array for each view, which must have a storage and a form.

    `forms` has an item for each of the manifest's layouts.
    """
    if not views:
        return lambda attachment: iter(())
    of_views = picker(views)
    of_storages = picker(of_views(manifest.view_storages))
    of_layouts = picker(of_views(manifest.view_layouts))
    columns = zip(*[form or (None, None, None) for form in forms], strict=True)
    shapes, dtypes, strides = map(of_layouts, columns)
    segments = of_storages(manifest.storage_segments)
    places = of_storages(manifest.storage_offsets)
    offsets = of_views(manifest.view_offsets)
    if any(offsets):
        places = tuple(map(operator.add, places, offsets))
    count = len(segments)
    first = segments[0]
    is_one_segment = segments.count(first) == count

    def build(attachment: Attachment) -> Iterator[NDArray[Any]]:
        if is_one_segment:
            buffers = [attachment.buffers[first]] * count
        else:
            buffers = [attachment.buffers[segment] for segment in segments]
        return map(_ARRAY, shapes, dtypes, buffers, places, strides)

    return build
