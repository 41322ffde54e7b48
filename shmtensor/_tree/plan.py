"""Lay a tree's tensors out in one segment per device.

Views that overlap are copied together as a *run*, so they still alias afterwards. Only the runs
of a storage are kept, not the gaps between them. A run that is mostly gaps itself, such as a
matrix's column, is gathered instead.
"""

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmtensor._segments.host import Copy
from shmtensor._segments.mapping import bytes_at
from shmtensor._tree import dtypes
from shmtensor._tree.leaves import Buffer, Deferred, Leaf, Source
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor._tree.nodes import Flat, format_path, views_of, walk
from shmtensor.errors import DeviceError

ALIGNMENT = 64
_ON_A_GPU = 512  # as torch aligns there; cuBLAS picks its kernels by alignment
_SPARE_BYTES = 4096  # gaps this small are never worth a change of strides
_MAX_COMPARED = 256  # views of one run that are tested, pair by pair, for common elements


def aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT


def alignment_on(device: str) -> int:
    return ALIGNMENT if device == "cpu" else _ON_A_GPU


@dataclass
class Plan:
    """A manifest, and what to write into one segment of `size` bytes."""

    manifest: Manifest
    segment: int = 0
    alignment: int = ALIGNMENT
    size: int = 0
    copies: list[Copy] = field(default_factory=list)
    device_copies: list[tuple[Copy, Source]] = field(default_factory=list)  # from a GPU
    deferred: list[tuple[int, Deferred]] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        """Its size without the padding between storages."""
        storages = zip(self.manifest.storage_segments, self.manifest.storage_sizes, strict=True)
        return sum(size for segment, size in storages if segment == self.segment)

    def claim(self, nbytes: int) -> int:
        offset = self.size + -self.size % self.alignment
        self.size = offset + nbytes
        return offset


@dataclass(slots=True)
class _Run:
    start: int
    stop: int
    views: dict[int, Source]

    @property
    def first(self) -> Source:
        return next(iter(self.views.values()))


class Plans(dict[str, Plan]):
    """A segment on `device`, or else on each device that has tensors. They share one manifest.

    Plans hold bare addresses: keep `flat` alive until they have been carried out.
    """

    def __init__(self, flat: Flat, device: str | None) -> None:
        if device not in (None, "cpu"):
            _check_fit_for_gpu(flat)
        leaves = dict(enumerate(flat.leaves))
        sources = {
            view: leaf
            for view, leaf in leaves.items()
            if isinstance(leaf, Source) and 0 not in leaf.layout.shape
        }
        storages: dict[Hashable, list[_Run]] = {}
        for run in _runs(sources):
            if _is_misaligned(run) or _is_mostly_gaps(run):
                leaves |= {view: _gathered(source) for view, source in run.views.items()}
            else:
                storage = run.first.storage
                storages.setdefault(object() if storage is None else storage, []).append(run)

        manifest = Manifest.of_views(flat.root, [leaf.layout for leaf in leaves.values()])
        self.manifest, manifest.notes = manifest, flat.notes
        # In the tree's order, which is the order in which a model reads its weights.
        for runs in sorted(storages.values(), key=lambda runs: min(runs[0].views)):
            _place_storage(self[device or runs[0].first.device], runs)
        for view, leaf in leaves.items():
            empty, place = 0 in leaf.layout.shape, device or leaf.device
            # An empty tensor on a GPU needs a storage there, to say which GPU.
            if place != "cpu" if empty else isinstance(leaf, Deferred):
                plan, nbytes = self[place], leaf.layout.extent or 1
                offset = plan.claim(nbytes)
                manifest.place(view, manifest.add_storage(plan.segment, offset, nbytes), 0)
                if isinstance(leaf, Deferred) and not empty:
                    plan.deferred.append((offset, leaf))

    def __missing__(self, device: str) -> Plan:
        return self.setdefault(device, Plan(self.manifest, len(self), alignment_on(device)))


def _check_fit_for_gpu(flat: Flat) -> None:
    for _, node in walk(flat.root):
        for view in views_of(node):
            if type(node) is not int or flat.leaves[view].layout.dtype not in dtypes.ITEMSIZES:
                raise DeviceError(
                    f"cannot publish {format_path(flat.paths[view])} to a GPU, which takes only "
                    "dense numbers; publish it under a name of its own, on the host"
                )


def may_overlap(first: Source, second: Source) -> bool:
    """By their addresses alone. Where that would take long to tell, they may."""
    return np.may_share_memory(_raw_elements(first), _raw_elements(second), max_work=1000)  # type: ignore[arg-type]


def have_same_values(first: Leaf, second: Leaf) -> bool:
    if not (isinstance(first, Source) and isinstance(second, Source)):
        return False
    if (first.address, first.layout) == (second.address, second.layout):
        return True
    alike = first.layout._replace(strides=()) == second.layout._replace(strides=())
    return alike and bool((_host_elements(first) == _host_elements(second)).all())


def _runs(sources: dict[int, Source]) -> Iterator[_Run]:
    run, storage = None, None
    for view, source in sorted(sources.items(), key=lambda item: item[1].address):
        start, stop = source.address, source.address + source.layout.extent
        neighbours = source.storage is not None and source.storage == storage
        if run and (start < run.stop or (start == run.stop and neighbours)):
            run.stop = max(run.stop, stop)
            run.views[view] = source
        else:
            if run:
                yield run
            run, storage = _Run(start, stop, {view: source}), source.storage
    if run:
        yield run


def _padding(run: _Run) -> int:
    """Bytes to leave before a run, so that its widest element type stays aligned."""
    if len(run.views) == 1:
        return 0
    widest = max(run.views.values(), key=lambda source: source.layout.itemsize)
    return (run.start - widest.address) % widest.layout.itemsize


def _is_misaligned(run: _Run) -> bool:
    origin = run.start - _padding(run)
    return any((view.address - origin) % view.layout.itemsize for view in run.views.values())


def _is_mostly_gaps(run: _Run) -> bool:
    if run.stop - run.start <= _SPARE_BYTES:
        return False
    needed = sum(
        math.prod(_distinct_shape(view.layout)) * view.layout.itemsize
        for view in run.views.values()
    )
    if run.stop - run.start <= needed * 1.25 + _SPARE_BYTES or len(run.views) > _MAX_COMPARED:
        return False
    return not any(itertools.starmap(may_overlap, itertools.combinations(run.views.values(), 2)))


def _distinct_shape(layout: Layout) -> tuple[int, ...]:
    """The shape without the repeats of an expanded dimension."""
    return tuple(n if stride else 1 for n, stride in zip(layout.shape, layout.strides, strict=True))


def _elements(layout: Layout, buffer: Buffer) -> NDArray[Any]:
    itemsize = layout.itemsize
    dtype = f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}"
    return np.ndarray(_distinct_shape(layout), dtype, buffer, 0, layout.byte_strides)


def _raw_elements(source: Source) -> NDArray[Any]:
    """For a source on a GPU, these may be compared by address but never read."""
    return _elements(source.layout, bytes_at(source.address, source.layout.extent))


def _host_elements(source: Source) -> NDArray[Any]:
    if source.device == "cpu":
        return _raw_elements(source)
    from shmtensor._segments import cuda_ipc as devices

    raw = devices.raw(source, source.address, source.layout.extent)
    return _elements(source.layout, raw.cpu().numpy())


def _gathered(source: Source) -> Deferred:
    """The same view with its gaps closed. Its dimensions keep their order in memory."""
    old = source.layout
    strides, step = [0] * len(old.shape), 1
    for axis in sorted(range(len(strides)), key=lambda axis: (old.strides[axis], -axis)):
        if old.strides[axis]:
            strides[axis] = step
            step *= old.shape[axis]
    new = old._replace(strides=tuple(strides))
    return Deferred(
        new, lambda buffer: np.copyto(_elements(new, buffer), _host_elements(source)), source.device
    )


def _place_storage(result: Plan, runs: list[_Run]) -> None:
    storage, base = len(result.manifest.storage_sizes), result.claim(0)
    for run in runs:
        padding, nbytes = _padding(run), run.stop - run.start
        offset = result.claim(padding + nbytes) + padding
        if run.first.device == "cpu":
            result.copies.append(Copy(offset, run.start, nbytes))
        else:
            result.device_copies.append((Copy(offset, run.start, nbytes), run.first))
        for view, source in run.views.items():
            result.manifest.place(view, storage, offset - base + source.address - run.start)
    result.manifest.add_storage(result.segment, base, result.size - base)
