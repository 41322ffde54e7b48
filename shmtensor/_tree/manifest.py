"""A manifest: a tree of tensor views over storages, each a range of a segment.

The daemon calls `validate` once, at commit. Readers then `decode` the same bytes and trust them.

A tree node is a view's index, or one of:

    ["dict", keys, nodes]   ["list", nodes]   ["tuple", nodes]
    ["value", None | bool | int | float | str | bytes]
    ["int", hex]                         an int past 64 bits
    ["scalar", dtype, bytes]             a NumPy scalar
    ["composite", kind, params, views]   a sparse, quantized or subclassed tensor
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import msgpack

from shmtensor._tree import dtypes
from shmtensor._tree.devices import ALIGNMENT
from shmtensor._units import MIB, format_size
from shmtensor.errors import InvalidRequestError

FORMAT = 1
MAX_BYTES = 32 * MIB
MAX_DEPTH = 64
MAX_DIMENSIONS = 64
NO_STORAGE = -1  # of a view on the host with no elements
QUICK_TO_CHECK = 64 * 1024  # bytes of a manifest that the daemon checks in a few milliseconds
_OFTEN_REPEATED = 2048  # small entries tend to have the same manifest, of up to this many bytes

Node = Any


class Layout(NamedTuple):
    """How a view reads its bytes. Strides count elements."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conj: bool = False
    neg: bool = False

    @classmethod
    def contiguous(cls, dtype: str, shape: Sequence[int]) -> Self:
        strides, step = [], 1
        for length in reversed(shape):
            strides.append(step)
            step *= max(length, 1)
        return cls(dtype, tuple(shape), tuple(reversed(strides)))

    @property
    def itemsize(self) -> int:
        return dtypes.itemsize(self.dtype)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        itemsize = self.itemsize
        return tuple([stride * itemsize for stride in self.strides])

    @property
    def extent(self) -> int:
        """Bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)
        return (last + 1) * self.itemsize

    @property
    def is_gapless(self) -> bool:
        """Whether every byte from the view's first to its last belongs to one of its elements."""
        covered = 1
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and stride > covered:
                return False
            covered += stride * (length - 1)
        return True


@functools.lru_cache(4096)
def dense_size(layout: Layout) -> int:
    """The view's extent, if its elements fill that exactly, with no gap or overlap. Else 0."""
    nbytes = math.prod(layout.shape) * layout.itemsize
    return nbytes if layout.is_gapless and layout.extent == nbytes else 0


@dataclass
class Manifest:
    """Storages and views are held as columns, which decode many times faster than rows."""

    tree: Node = None
    layouts: list[Layout] = field(default_factory=list)
    storage_segments: list[int] = field(default_factory=list)
    storage_offsets: list[int] = field(default_factory=list)
    storage_sizes: list[int] = field(default_factory=list)
    view_layouts: list[int] = field(default_factory=list)
    view_storages: list[int] = field(default_factory=list)
    view_offsets: list[int] = field(default_factory=list)  # bytes into the storage
    notes: dict[str, str] = field(default_factory=dict)  # for rebuilding a model around the tree

    @classmethod
    def of_views(cls, tree: Node, layouts: Sequence[Layout]) -> Self:
        """A manifest whose views have yet to be given their storages."""
        table: dict[Layout, int] = {}
        indexes = [table.setdefault(layout, len(table)) for layout in layouts]
        return cls(
            tree,
            list(table),
            view_layouts=indexes,
            view_storages=[NO_STORAGE] * len(layouts),
            view_offsets=[0] * len(layouts),
        )

    def add_storage(self, segment: int, offset: int, nbytes: int) -> int:
        self.storage_segments.append(segment)
        self.storage_offsets.append(offset)
        self.storage_sizes.append(nbytes)
        return len(self.storage_sizes) - 1

    def place(self, view: int, storage: int, offset: int) -> None:
        self.view_storages[view] = storage
        self.view_offsets[view] = offset

    def repeated(self, count: int) -> "Manifest":
        """The views of `count` such trees, one after another, each in a segment of its own."""
        storages = len(self.storage_sizes)
        return Manifest(
            None,
            self.layouts,
            [segment for segment in range(count) for _ in range(storages)],
            [*self.storage_offsets] * count,
            [*self.storage_sizes] * count,
            [*self.view_layouts] * count,
            [
                storage if storage == NO_STORAGE else storage + tree * storages
                for tree in range(count)
                for storage in self.view_storages
            ],
            [*self.view_offsets] * count,
        )

    def encode(self) -> bytes:
        packed: bytes = msgpack.packb({"format": FORMAT, **vars(self)})
        check_size(len(packed))
        return packed

    @classmethod
    def decode(cls, packed: bytes) -> Self:
        fields = msgpack.unpackb(packed, use_list=False)
        if (found := operator.index(fields.pop("format"))) != FORMAT:
            raise InvalidRequestError(
                f"the manifest has format {found}, and this shmtensor reads format {FORMAT}"
            )
        fields["layouts"] = [Layout(*layout) for layout in fields["layouts"]]
        return cls(**fields)


class Summary(NamedTuple):
    nbytes: int
    num_tensors: int


def validate(packed: bytes, segment_sizes: Sequence[int]) -> Summary:
    """Check that every view stays inside its storage, and every storage inside its segment."""
    if len(packed) <= _OFTEN_REPEATED and len(segment_sizes) == 1:
        return _validate_or_recall(packed, tuple(segment_sizes))
    return _validate(packed, segment_sizes)


def _validate(packed: bytes, segment_sizes: Sequence[int]) -> Summary:
    check_size(len(packed))
    try:
        manifest = Manifest.decode(packed)
        _check_storages(manifest, segment_sizes)
        _check_views(manifest)
        if not all(type(text) is str for text in manifest.notes.values()):
            raise InvalidRequestError("the manifest's notes must be strings")
        num_tensors = _count_tensors(manifest.tree, len(manifest.view_layouts), MAX_DEPTH)
    except InvalidRequestError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, MemoryError) as error:
        raise InvalidRequestError(f"the manifest is malformed: {error!r:.200}") from None
    return Summary(sum(manifest.storage_sizes), num_tensors)


_validate_or_recall = functools.lru_cache(256)(_validate)


def check_window(offset: int, size: int, segment_size: int) -> int:
    """Returns the size of the part of a segment from which a manifest counts its offsets."""
    if offset % ALIGNMENT or not 0 <= offset < offset + size <= segment_size:
        raise InvalidRequestError(
            f"a window of {size} bytes from byte {offset} is misaligned, empty or out of bounds"
        )
    return size


def shifted(packed: bytes, offset: int) -> bytes:
    """The same manifest, with every storage this much further into its segment."""
    manifest = Manifest.decode(packed)
    manifest.storage_offsets = [start + offset for start in manifest.storage_offsets]
    return manifest.encode()


def check_size(nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise InvalidRequestError(
            f"the tree's keys, shapes and plain values take at least {nbytes:,} bytes, over the "
            f"limit of {format_size(MAX_BYTES)}; store long lists of numbers, and large str or "
            "bytes values, as arrays, or split the tree over several names"
        )


def _check_integers(what: str, values: Sequence[Any], low: int = 0, high: int = 1 << 63) -> None:
    if type(values) is not tuple or not set(map(type, values)) <= {int}:
        raise InvalidRequestError(f"the manifest's {what} must be an array of integers")
    if values and not (low <= min(values) and max(values) < high):
        raise InvalidRequestError(f"the manifest's {what} must be from {low} to {high - 1}")


def _check_storages(manifest: Manifest, segment_sizes: Sequence[int]) -> None:
    _check_integers("storage_segments", manifest.storage_segments, high=len(segment_sizes))
    _check_integers("storage_offsets", manifest.storage_offsets)
    _check_integers("storage_sizes", manifest.storage_sizes, low=1)
    for segment, offset, size in zip(
        manifest.storage_segments, manifest.storage_offsets, manifest.storage_sizes, strict=True
    ):
        if offset + size > segment_sizes[segment]:
            raise InvalidRequestError(
                f"a storage is out of bounds: it ends at byte {offset + size} "
                f"of a segment of {segment_sizes[segment]}"
            )


def check_layout(layout: Layout) -> None:
    _check_integers("shapes", layout.shape)
    _check_integers("strides", layout.strides)
    if not len(layout.shape) == len(layout.strides) <= MAX_DIMENSIONS:
        raise InvalidRequestError(
            f"a view needs one stride per dimension, and at most {MAX_DIMENSIONS} dimensions"
        )
    if type(layout.conj) is not bool or type(layout.neg) is not bool:
        raise InvalidRequestError("a view's conj and neg must be booleans")
    try:
        nbytes = math.prod(filter(None, layout.shape)) * layout.itemsize
    except KeyError:
        raise InvalidRequestError(f"unknown dtype {layout.dtype!r:.40}") from None
    if max((nbytes, *layout.byte_strides)) >= 1 << 63:
        raise InvalidRequestError(f"a view of shape {layout.shape} overflows 64 bits")


def _check_views(manifest: Manifest) -> None:
    starts, sizes = manifest.storage_offsets, manifest.storage_sizes
    _check_integers("view_layouts", manifest.view_layouts, high=len(manifest.layouts))
    _check_integers("view_storages", manifest.view_storages, NO_STORAGE, len(sizes))
    _check_integers("view_offsets", manifest.view_offsets)
    for layout in manifest.layouts:
        check_layout(layout)
    needs = [(layout.extent, dtypes.ITEMSIZES.get(layout.dtype, 1)) for layout in manifest.layouts]
    for index, storage, offset in zip(
        manifest.view_layouts, manifest.view_storages, manifest.view_offsets, strict=True
    ):
        extent, alignment = needs[index]
        size = 0 if storage == NO_STORAGE else sizes[storage]
        if offset + extent > size:
            raise InvalidRequestError(
                f"a view of shape {manifest.layouts[index].shape} is out of bounds: "
                f"it takes {extent} bytes from byte {offset} of a storage of {size}"
            )
        if size and (offset % alignment or starts[storage] % alignment):
            raise InvalidRequestError(
                f"a {manifest.layouts[index].dtype} view is not aligned to {alignment} bytes"
            )


def _is_shallow(value: object, depth: int) -> bool:
    if type(value) is tuple:
        return depth > 0 and all(_is_shallow(item, depth - 1) for item in value)
    return value is None or type(value) in (bool, int, float, str)


def _count_tensors(node: Node, num_views: int, depth: int) -> int:
    """Check a tree's nodes, and count its tensors."""
    if type(node) is int and 0 <= node < num_views:
        return 1
    match node:
        case ("dict", tuple(keys), tuple(children)) if set(map(type, keys)) <= {str, int}:
            if not len(keys) == len(set(keys)) == len(children):
                raise InvalidRequestError("a dict node needs one distinct key per child")
        case ("list" | "tuple", tuple(children)):
            pass
        case ("value", None | int() | float() | str() | bytes()):
            return 0
        case ("int", str(digits)):
            int(digits, 16)
            return 0
        case ("scalar", str(dtype), bytes(raw)) if len(raw) == dtypes.itemsize(dtype):
            if dtype.startswith("<U"):
                raw.decode("utf-32-le", "surrogatepass")  # or NumPy would raise a SystemError
            return 0
        case ("composite", str(), dict(params), views) if _is_shallow((*params.values(),), 3):
            _check_integers("composite parts", views, high=num_views)
            return 1
        case _:
            raise InvalidRequestError("the manifest's tree has a malformed node or an unknown view")
    if depth == 0:
        raise InvalidRequestError(f"the tree is more than {MAX_DEPTH} levels deep")
    return sum([_count_tensors(child, num_views, depth - 1) for child in children])
