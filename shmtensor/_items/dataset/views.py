"""Seeing through torch's `Subset` and `ConcatDataset`, to the datasets that they pick from."""

import bisect
import operator
from typing import Any

from shmtensor._tree.node_types import imported

Index = int | str | bytes | tuple[Any, ...]  # one that names a single sample


def _is_view(dataset: Any, name: str) -> bool:
    """A subclass that gives samples in a way of its own is a dataset like any other."""
    for view in imported("torch.utils.data", name):
        if isinstance(dataset, view):
            methods = ("__getitem__", "__getitems__")
            kind = type(dataset)
            return all(getattr(kind, each, None) is getattr(view, each, None) for each in methods)
    return False


def sources_of(dataset: Any) -> list[Any]:
    """Each of them once, in order."""
    if _is_view(dataset, "Subset"):
        return sources_of(dataset.dataset)
    if _is_view(dataset, "ConcatDataset"):
        found = {id(source): source for part in dataset.datasets for source in sources_of(part)}
        return list(found.values())
    return [dataset]


def locate(dataset: Any, index: object, sources: dict[int, Any]) -> tuple[Any, Index] | None:
    """The source of a sample, and its index there. `sources` has the known ones by their ids.

    Returns None if the index is a slice, a list or anything else that we have no key for.
    """
    plain = plain_index(index)
    if plain is None:
        return None
    if id(dataset) in sources:
        return dataset, plain
    if _is_view(dataset, "Subset"):
        return locate(dataset.dataset, dataset.indices[plain], sources)
    if not _is_view(dataset, "ConcatDataset"):
        return dataset, plain
    ends = dataset.cumulative_sizes
    if not isinstance(plain, int) or not -ends[-1] <= plain < ends[-1]:
        return None
    position = plain % ends[-1]
    part = bisect.bisect_right(ends, position)
    start = ends[part - 1] if part else 0
    return locate(dataset.datasets[part], position - start, sources)


def plain_index(index: Any) -> Index | None:
    """A scalar of NumPy's or torch's becomes an int."""
    if type(index) in (int, str, bytes):
        return index  # type: ignore[no-any-return]
    if type(index) is tuple:
        parts = tuple(map(plain_index, index))
        return None if None in parts else parts
    if getattr(index, "ndim", None) != 0:
        return None
    value = index.item()
    return operator.index(value) if type(value) is int else plain_index(value)
