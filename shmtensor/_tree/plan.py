"""Lay a tree's tensors out in one segment per device.

Planning copies nothing. It gives each view its place in the manifest, and lists the copies that
will put the bytes there. Most trees are simple: each tensor has its memory to itself, and becomes
one storage and one copy. The rest of this module is for tensors that share memory, or skip some.

Tensors whose memory overlaps, such as a matrix and one of its rows, form a *run*: one range of
bytes that is copied as a whole, so that they still overlap for the reader. The bytes of a storage
that no run covers are left out:

    the publisher's storage   ..AAAAAAAA........CCCC..      B is a slice of A
                                  BBB
    the new storage           AAAAAAAA CCCC                 two runs
                                BBB

If a run uses few of its own bytes, as one column of a matrix does, its elements are *gathered*
instead: copied next to each other, with new strides.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import msgpack

from shmtensor._os.late_imports import np
from shmtensor._os.memory import bytes_at
from shmtensor._tree import dtypes
from shmtensor._tree.devices import ALIGNMENT, HOST, alignment_on, is_gpu
from shmtensor._tree.leaves import SUBCLASS, Buffer, Deferred, Leaf, Source
from shmtensor._tree.manifest import Layout, Manifest, dense_size
from shmtensor._tree.nodes import Flat, format_path, views_of, walk
from shmtensor.errors import DeviceError

_SPARE_BYTES = 4096  # gaps this small are never worth a change of strides
_MAX_COMPARED = 256  # views of one run that are tested, pair by pair, for common elements


class Copy(NamedTuple):
    """Copy `nbytes` from `address` in this process to `offset` in the new segment."""

    offset: int
    address: int
    nbytes: int


@dataclass
class Plan:
    """A manifest, and what to write into one segment of `size` bytes."""

    manifest: Manifest
    segment: int = 0  # the number by which the manifest knows it
    alignment: int = ALIGNMENT
    size: int = 0
    copies: list[Copy] = field(default_factory=list)  # from host memory, in order of offset
    device_copies: list[tuple[Copy, Source]] = field(default_factory=list)  # from a GPU
    # Tensors that write their own bytes, each with its offset.
    deferred: list[tuple[int, Deferred]] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        """Its size without the padding between storages."""
        storages = zip(self.manifest.storage_segments, self.manifest.storage_sizes, strict=True)
        return sum(size for segment, size in storages if segment == self.segment)

    def claim(self, nbytes: int) -> int:
        """Make room for this many more bytes. Returns their offset."""
        offset = self.size + -self.size % self.alignment
        self.size = offset + nbytes
        return offset

    def add_alone(self, view: int, nbytes: int) -> int:
        """Give a view a new storage of its own. Returns its offset."""
        offset = self.claim(nbytes)
        storage = self.manifest.add_storage(self.segment, offset, nbytes)
        self.manifest.place(view, storage, 0)
        return offset

    def append(self, other: Plan) -> tuple[int, int]:
        """Take in all of another plan's work. Returns the offset and the size of its part."""
        size = other.size + -other.size % self.alignment
        start = self.claim(size)
        self.copies += [Copy(start + offset, address, n) for offset, address, n in other.copies]
        for copy, source in other.device_copies:
            self.device_copies.append((copy._replace(offset=start + copy.offset), source))
        self.deferred += [(start + offset, leaf) for offset, leaf in other.deferred]
        return start, size

    def add_copy(self, copy: Copy, source: Source) -> None:
        """Note a copy out of `source`. One from a GPU needs its source, which knows how to read."""
        if is_gpu(source.device):
            self.device_copies.append((copy, source))
        else:
            self.copies.append(copy)


@dataclass(slots=True)
class _Run:
    """The addresses from `start` to `stop`, and the sources that lie there, by their views."""

    start: int
    stop: int
    views: dict[int, Source]

    @property
    def first(self) -> Source:
        return next(iter(self.views.values()))


class Plans(dict[str, Plan]):
    """The plan for each device. With `device`, all goes there; else each tensor stays on its own.

    The plans share one manifest. Looking up a device that has no plan yet makes an empty one. The
    plans hold bare addresses, so `flat` must stay alive until they have been carried out.
    """

    def __init__(self, flat: Flat, device: str | None) -> None:
        if is_gpu(device):
            _check_fit_for_gpu(flat)
        elif _lie_apart(flat):
            self._plan_apart(flat)
            return
        self._plan_in_runs(flat, device)

    def _plan_apart(self, flat: Flat) -> None:
        """The usual case, in which there is nothing to work out: one copy for each tensor."""
        self.manifest = flat.manifest([leaf.layout for leaf in flat.leaves])
        for view, source in enumerate(_sources(flat)):
            plan = self[HOST]
            nbytes = dense_size(source.layout)
            offset = plan.add_alone(view, nbytes)
            plan.copies.append(Copy(offset, source.address, nbytes))

    def _plan_in_runs(self, flat: Flat, device: str | None) -> None:
        """Any tree: first the runs, and then the tensors that are empty, gathered or deferred."""
        leaves = dict(enumerate(flat.leaves))
        sources = {
            view: leaf
            for view, leaf in leaves.items()
            if isinstance(leaf, Source) and 0 not in leaf.layout.shape
        }
        # Runs that come from one storage go into one storage again. A source that names no
        # storage, such as a NumPy array, gets a new key, and so a storage to itself.
        storages: dict[Hashable, list[_Run]] = {}
        for run in _runs(sources, device):
            if _is_misaligned(run) or _is_mostly_gaps(run):
                leaves |= {view: _gathered(source) for view, source in run.views.items()}
            else:
                storage = run.first.storage
                key = object() if storage is None else storage
                storages.setdefault(key, []).append(run)

        self.manifest = flat.manifest([leaf.layout for leaf in leaves.values()])
        # Storages are placed in the tree's order, which is the order in which a model reads them.
        for runs in sorted(storages.values(), key=lambda runs: min(runs[0].views)):
            place = device or runs[0].first.device
            is_matched = flat.keeps_alignment and not is_gpu(place)
            _place_storage(self[place], runs, match_alignment=is_matched)
        for view, leaf in leaves.items():
            place = device or leaf.device
            if 0 in leaf.layout.shape:
                # An empty tensor has no bytes, and on the host it gets no storage. On a GPU it
                # gets a storage of one byte, because only a storage can say which GPU it is on.
                if is_gpu(place):
                    self[place].add_alone(view, 1)
            elif isinstance(leaf, Deferred):
                offset = self[place].add_alone(view, leaf.layout.extent)
                self[place].deferred.append((offset, leaf))

    def __missing__(self, device: str) -> Plan:
        return self.setdefault(device, Plan(self.manifest, len(self), alignment_on(device)))


class Planner:
    """Plans many trees. Simple ones with the same keys, values and layouts are worked out once."""

    def __init__(self, device: str | None) -> None:
        self._device = device
        self._known: dict[Hashable, tuple[Plan, bytes]] = {}

    def plan(self, flat: Flat) -> tuple[Mapping[str, Plan], bytes]:
        """The tree's plan for each device, and its encoded manifest."""
        likeness = None
        is_plain = flat.leaves and not (flat.notes or flat.labels or is_gpu(self._device))
        if is_plain and _lie_apart(flat):
            # Packed, since Python would take the values 1, 1.0 and True for equal.
            likeness = (msgpack.packb(flat.root), *[leaf.layout for leaf in flat.leaves])
        known = self._known.get(likeness)
        if known:
            first, packed = known
            copies = [
                Copy(offset, source.address, nbytes)
                for (offset, _, nbytes), source in zip(first.copies, _sources(flat), strict=True)
            ]
            return {HOST: Plan(first.manifest, size=first.size, copies=copies)}, packed
        plans = Plans(flat, self._device)
        packed = plans.manifest.encode()
        if likeness:
            self._known[likeness] = (plans[HOST], packed)
        return plans, packed


def _sources(flat: Flat) -> list[Source]:
    """The leaves of a tree that `_lie_apart`."""
    return cast("list[Source]", flat.leaves)


def _lie_apart(flat: Flat) -> bool:
    """Whether each tensor is one whole range of host memory, and shares it with no other."""
    spans = []
    storages = set()
    for leaf in flat.leaves:
        if type(leaf) is not Source:  # it is deferred, or on a GPU
            return False
        nbytes = dense_size(leaf.layout)
        if not nbytes:
            return False
        spans.append((leaf.address, leaf.address + nbytes))
        storages.add(leaf.storage or leaf.address)
    spans.sort()
    return (
        len(storages) == len(spans)
        and not flat.keeps_alignment
        and all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
    )


def _check_fit_for_gpu(flat: Flat) -> None:
    """Refuse sparse and quantized tensors, and NumPy's strings and times."""
    for _, node in walk(flat.root):
        is_dense = type(node) is int or node[:2] == ("composite", SUBCLASS)
        for view in views_of(node):
            if not is_dense or flat.leaves[view].layout.dtype not in dtypes.ITEMSIZES:
                raise DeviceError(
                    f"cannot publish {format_path(flat.paths[view])} to a GPU, which takes only "
                    "dense numbers; publish it under a name of its own, on the host"
                )


def may_overlap(first: Source, second: Source) -> bool:
    """Whether they have an element in common. If that would take long to work out, say yes."""
    return np.may_share_memory(_raw_elements(first), _raw_elements(second), max_work=1000)  # type: ignore[arg-type]


def have_same_values(first: Leaf, second: Leaf) -> bool:
    """Whether two tensors are equal bit for bit. A deferred one has no values yet to compare."""
    if not (isinstance(first, Source) and isinstance(second, Source)):
        return False
    if (first.address, first.layout) == (second.address, second.layout):
        return True
    alike = first.layout._replace(strides=()) == second.layout._replace(strides=())
    return alike and bool((_host_elements(first) == _host_elements(second)).all())


def _runs(sources: dict[int, Source], device: str | None) -> Iterator[_Run]:
    """Group the sources that overlap, or that touch within one storage.

    Those that only touch are parted on their way from the host to a GPU, where `to()` would align
    each of them.
    """
    run = None
    storage = None  # that of the run's first source
    for view, source in sorted(sources.items(), key=lambda item: item[1].address):
        start = source.address
        stop = start + source.layout.extent
        same_storage = source.storage is not None and source.storage == storage
        stays_joined = same_storage and (is_gpu(source.device) or not is_gpu(device))
        if run and (start < run.stop or (start == run.stop and stays_joined)):
            run.stop = max(run.stop, stop)
            run.views[view] = source
        else:
            if run:
                yield run
            run = _Run(start, stop, {view: source})
            storage = source.storage
    if run:
        yield run


def _padding(run: _Run) -> int:
    """Bytes to leave before a run, so that its widest element type stays aligned."""
    if len(run.views) == 1:
        return 0
    widest = max(run.views.values(), key=lambda source: source.layout.itemsize)
    return (run.start - widest.address) % widest.layout.itemsize


def _is_misaligned(run: _Run) -> bool:
    """Whether its views lie so that no padding could align the elements of them all."""
    origin = run.start - _padding(run)
    return any((view.address - origin) % view.layout.itemsize for view in run.views.values())


def _is_mostly_gaps(run: _Run) -> bool:
    """Whether gathering would save over a fifth of its bytes, and part no views that overlap."""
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


def _elements(layout: Layout, buffer: Buffer) -> np.ndarray[Any, Any]:
    """A view's elements as raw bits, so that this works for dtypes that NumPy lacks."""
    itemsize = layout.itemsize
    dtype = f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}"
    return np.ndarray(_distinct_shape(layout), dtype, buffer, 0, layout.byte_strides)


def _raw_elements(source: Source) -> np.ndarray[Any, Any]:
    """For a source on a GPU, these may be compared by address but never read."""
    return _elements(source.layout, bytes_at(source.address, source.layout.extent))


def _host_elements(source: Source) -> np.ndarray[Any, Any]:
    """The elements where they can be read: in place, or in a copy if they are on a GPU."""
    if not is_gpu(source.device):
        return _raw_elements(source)
    staged = np.empty(source.layout.extent, np.uint8)
    source.read_into(staged, source.address)
    return _elements(source.layout, staged)


def _gathered(source: Source) -> Deferred:
    """The same view with its gaps closed. Its dimensions keep their order in memory."""
    old = source.layout
    strides = [0] * len(old.shape)
    step = 1
    for axis in sorted(range(len(strides)), key=lambda axis: (old.strides[axis], -axis)):
        if old.strides[axis]:  # an expanded dimension stays expanded, with a stride of 0
            strides[axis] = step
            step *= old.shape[axis]
    new = old._replace(strides=tuple(strides))

    def fill(buffer: Buffer) -> None:
        np.copyto(_elements(new, buffer), _host_elements(source))

    return Deferred(new, fill, source.device)


def _place_storage(plan: Plan, runs: list[_Run], *, match_alignment: bool) -> None:
    """Put these runs, one after another, into one new storage.

    With `match_alignment`, each begins as far into a cache line as it does in the publisher.
    """
    manifest = plan.manifest
    storage = len(manifest.storage_sizes)  # it is added last, when its size is known
    base = plan.claim(0)
    for run in runs:
        nbytes = run.stop - run.start
        if match_alignment and all(map(_is_aligned, run.views.values())):
            padding = run.start % ALIGNMENT
        else:
            padding = _padding(run)
        offset = plan.claim(padding + nbytes) + padding
        plan.add_copy(Copy(offset, run.start, nbytes), run.first)
        for view, source in run.views.items():
            manifest.place(view, storage, offset - base + source.address - run.start)
    manifest.add_storage(plan.segment, base, plan.size - base)


def _is_aligned(source: Source) -> bool:
    return source.address % source.layout.itemsize == 0
