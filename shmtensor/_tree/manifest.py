"""A manifest: a tree of tensor views over storages, each a range of a segment.

It is stored as one msgpack map. The daemon calls `validate` once, at commit. That has msgspec check
the fields against the types of `_StoredManifest`, and then checks what types cannot say: that each
index points at something, and that each view stays inside its memory. Readers `decode` the same
bytes and trust them, since checking the types again would slow every `get` of a large tree.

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
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import msgpack
import msgspec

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

_MAX_INT64 = (1 << 63) - 1

Node = Any
_T = TypeVar("_T")
_Count = Annotated[int, msgspec.Meta(ge=0, le=_MAX_INT64)]
_PerDimension = Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]


class Layout(NamedTuple):
    """How a view reads its bytes. Strides count elements."""

    dtype: str
    shape: _PerDimension
    strides: _PerDimension
    conj: bool = False  # torch's flag for "read each element as its complex conjugate"
    neg: bool = False  # and that for "read each element negated"

    @classmethod
    def contiguous(cls, dtype: str, shape: Sequence[int]) -> Self:
        """The layout in which elements follow each other, with the last dimension innermost."""
        strides = []
        step = 1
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
    """A tree, and where the bytes of each of its tensors are.

    Storages and views are held as columns, which decode many times faster than rows. So storage `s`
    is `storage_sizes[s]` bytes, from `storage_offsets[s]` in the segment `storage_segments[s]`. And
    view `v` reads the storage `view_storages[v]` from `view_offsets[v]` on, with the layout
    `layouts[view_layouts[v]]`. A layout that many views have is listed once.
    """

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
        """Returns the index of the new storage."""
        self.storage_segments.append(segment)
        self.storage_offsets.append(offset)
        self.storage_sizes.append(nbytes)
        return len(self.storage_sizes) - 1

    def place(self, view: int, storage: int, offset: int) -> None:
        """Say that a view begins `offset` bytes into a storage."""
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
        """Read a manifest that `validate` has passed. Its columns come as tuples."""
        fields = msgpack.unpackb(packed, use_list=False)
        _require_format(fields.pop("format"))
        fields["layouts"] = [Layout(*layout) for layout in fields["layouts"]]
        return cls(**fields)


class _StoredManifest(msgspec.Struct, forbid_unknown_fields=True):
    """The types of a stored manifest's fields. `Manifest` says what they mean."""

    format: int
    tree: msgspec.Raw  # decoded apart, just as readers do, and checked by `_count_tensors`
    layouts: list[Layout]
    storage_segments: list[_Count]
    storage_offsets: list[_Count]
    storage_sizes: list[Annotated[int, msgspec.Meta(ge=1, le=_MAX_INT64)]]
    view_layouts: list[_Count]
    view_storages: list[Annotated[int, msgspec.Meta(ge=NO_STORAGE)]]
    view_offsets: list[_Count]
    notes: dict[str, str] = {}


class _AnyManifest(msgspec.Struct):
    """The one field that a manifest of every format has."""

    format: int


def _read_as(kind: type[_T], packed: bytes) -> _T:
    try:
        return msgspec.msgpack.decode(packed, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise _malformed(error) from None


def _require_format(found: int) -> None:
    if found != FORMAT:
        raise InvalidRequestError(
            f"the manifest has format {found}, and this shmtensor reads format {FORMAT}"
        )


def _malformed(cause: object) -> InvalidRequestError:
    return InvalidRequestError(f"the manifest is malformed: {str(cause) or repr(cause):.200}")


class Summary(NamedTuple):
    """What the daemon learns from a valid manifest. `nbytes` is the size of all its storages."""

    nbytes: int
    num_tensors: int


def validate(packed: bytes, segment_sizes: Sequence[int]) -> Summary:
    """Check that every view stays inside its storage, and every storage inside its segment."""
    if len(packed) <= _OFTEN_REPEATED and len(segment_sizes) == 1:
        return _validate_or_recall(packed, tuple(segment_sizes))
    return _validate(packed, segment_sizes)


def _validate(packed: bytes, segment_sizes: Sequence[int]) -> Summary:
    check_size(len(packed))
    # The format comes first, since another may have other fields. Reading it also passes over all
    # the bytes, so an array that claims more items than it has is refused before it gets memory.
    _require_format(_read_as(_AnyManifest, packed).format)
    stored = _read_as(_StoredManifest, packed)
    try:
        tree = msgpack.unpackb(stored.tree, use_list=False)
    except (ValueError, TypeError, MemoryError) as error:
        raise _malformed(error) from None
    _check_storages(stored, segment_sizes)
    _check_views(stored)
    num_tensors = _count_tensors(tree, len(stored.view_layouts), MAX_DEPTH)
    return Summary(sum(stored.storage_sizes), num_tensors)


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


def _check_indexes(column: str, indexes: Sequence[int], count: int) -> None:
    """Each must point into a list of `count` items. Their type has ruled out any too low."""
    if indexes and max(indexes) >= count:
        raise InvalidRequestError(
            f"the manifest's {column} must be less than {count}, and one is {max(indexes)}"
        )


def _check_storages(manifest: _StoredManifest, segment_sizes: Sequence[int]) -> None:
    count = len(manifest.storage_sizes)
    if not count == len(manifest.storage_segments) == len(manifest.storage_offsets):
        raise _malformed("its three columns of storages differ in length")
    _check_indexes("storage_segments", manifest.storage_segments, len(segment_sizes))
    for segment, offset, size in zip(
        manifest.storage_segments, manifest.storage_offsets, manifest.storage_sizes, strict=True
    ):
        if offset + size > segment_sizes[segment]:
            raise InvalidRequestError(
                f"a storage is out of bounds: it ends at byte {offset + size} "
                f"of a segment of {segment_sizes[segment]}"
            )


def check_layout(layout: Layout) -> None:
    """Refuse a layout from outside, such as from a file, that no valid manifest could hold."""
    try:
        typed = msgspec.convert(layout._asdict(), _LayoutFields)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"a view's layout is malformed: {error}") from None
    if (typed.shape, typed.strides) != (layout.shape, layout.strides):  # a list passes `convert`
        raise InvalidRequestError("a view's shape and strides must be tuples")
    _check_size_of(layout)


# With the fields by name, so that an error says "shape" where it would say "[1]".
_LayoutFields: Any = msgspec.defstruct("_LayoutFields", [*Layout.__annotations__.items()])


def _check_size_of(layout: Layout) -> None:
    """Make sure that a layout of the right types has a size, and that 64 bits can hold it."""
    if len(layout.shape) != len(layout.strides):
        raise InvalidRequestError("a view needs one stride per dimension")
    try:
        nbytes = math.prod(filter(None, layout.shape)) * layout.itemsize
    except KeyError:
        raise InvalidRequestError(f"unknown dtype {layout.dtype!r:.40}") from None
    if max((nbytes, *layout.byte_strides)) > _MAX_INT64:
        raise InvalidRequestError(f"a view of shape {layout.shape} overflows 64 bits")


def _check_views(manifest: _StoredManifest) -> None:
    starts = manifest.storage_offsets
    sizes = manifest.storage_sizes
    if not len(manifest.view_layouts) == len(manifest.view_storages) == len(manifest.view_offsets):
        raise _malformed("its three columns of views differ in length")
    _check_indexes("view_layouts", manifest.view_layouts, len(manifest.layouts))
    _check_indexes("view_storages", manifest.view_storages, len(sizes))
    for layout in manifest.layouts:
        _check_size_of(layout)
    # For each layout, the bytes that it spans and their alignment.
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
    """Whether it is a plain value, or tuples of such values at most `depth` levels deep."""
    if type(value) is tuple:
        return depth > 0 and all(_is_shallow(item, depth - 1) for item in value)
    return value is None or type(value) in (bool, int, float, str)


def _is_scalar(dtype: str, raw: bytes) -> bool:
    """Whether NumPy can read these bytes as one element of that type."""
    try:
        if dtype.startswith("<U"):
            raw.decode("utf-32-le", "surrogatepass")  # or NumPy would raise a SystemError
        return len(raw) == dtypes.itemsize(dtype)
    except (KeyError, UnicodeDecodeError):
        return False


def _is_hex(digits: str) -> bool:
    try:
        int(digits, 16)
    except ValueError:
        return False
    return True


def _count_tensors(node: Node, num_views: int, depth: int) -> int:
    """Check a tree's nodes, and count its tensors. It may go `depth` containers deeper.

    Patterns stand in for msgspec's types here, which cannot say "str or bytes", nor limit a depth.
    """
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
        case ("int", str(digits)) if _is_hex(digits):
            return 0
        case ("scalar", str(dtype), bytes(raw)) if _is_scalar(dtype, raw):
            return 0
        case ("composite", str(), dict(params), tuple(views)) if _is_shallow(
            tuple(params.values()), 3
        ):
            if not all(type(view) is int and 0 <= view < num_views for view in views):
                raise InvalidRequestError("a part of a composite is an unknown view")
            return 1
        case _:
            raise InvalidRequestError("the manifest's tree has a malformed node or an unknown view")
    if depth == 0:
        raise InvalidRequestError(f"the tree is more than {MAX_DEPTH} levels deep")
    return sum([_count_tensors(child, num_views, depth - 1) for child in children])
