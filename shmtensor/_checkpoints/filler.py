"""Read stored tensors straight into a segment.

A temporary buffer is needed only to cast to another dtype, or for a rank's piece that is not
contiguous within the whole tensor, such as a range of columns.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from shmtensor._checkpoints.contents import RankPiece, Stored, Stream, Tiled
from shmtensor._checkpoints.files import blaming
from shmtensor._tree import dtypes
from shmtensor._tree.devices import ALIGNMENT
from shmtensor._tree.leaves import Buffer, Deferred
from shmtensor._tree.manifest import Layout
from shmtensor._units import MIB

_CHUNK = 2 * MIB  # small enough that bytes just read are still in the CPU's cache for the cast


@dataclass(frozen=True)
class Filler:
    """Writes tensors as `dtype`, and calls `advance` with the size of each chunk written."""

    dtype: str
    advance: Callable[[int], None]

    def deferred(self, tensor: Stored | Tiled) -> Deferred:
        """A leaf that reads the tensor when the publisher gives it its place in a segment."""
        layout = tensor.layout._replace(dtype=self.dtype)
        if isinstance(tensor, Tiled):
            return Deferred(layout, partial(self._tiles, tensor))
        fill = partial(self._part, tensor)
        # A large tensor may be filled in parts, by several threads. That needs a storage that can
        # be read from any position, which a compressed or checksummed zip member cannot. Parts are
        # cut at multiples of ALIGNMENT, so the element size must divide it, or a cut could split an
        # element.
        divisible = tensor.storage.seekable and ALIGNMENT % layout.itemsize == 0
        return Deferred(layout, fill, fill_part=fill if divisible else None)

    def _part(self, tensor: Stored, buffer: Buffer, start: int = 0) -> None:
        """Fill `buffer`, which is the part of the published tensor from byte `start` on."""
        with _open(tensor, start // dtypes.itemsize(self.dtype)) as stream:
            self._pour(stream, tensor, buffer)

    def _tiles(self, tensor: Tiled, buffer: Buffer) -> None:
        """Fill `buffer` with a whole tensor, by reading each rank's piece into its region."""
        whole = buffer.view(f"u{dtypes.itemsize(self.dtype)}").reshape(tensor.layout.shape)
        for piece in tensor.pieces:
            with _open(piece.tensor, 0) as stream:
                for block in _blocks(whole[_region(piece)]):
                    target = block if block.flags.c_contiguous else np.empty_like(block, order="C")
                    self._pour(stream, piece.tensor, target.reshape(-1).view(np.uint8))
                    if target is not block:
                        block[...] = target

    def _pour(self, stream: Stream, tensor: Stored, target: Buffer) -> None:
        """Fill `target` with the stream's next elements, a chunk at a time."""
        old_size = tensor.layout.itemsize
        new_size = dtypes.itemsize(self.dtype)
        casting = self.dtype != tensor.layout.dtype
        per_chunk = max(_CHUNK // old_size, 1)  # elements
        scratch = None  # where a chunk is read before it is cast
        if casting:
            scratch = np.empty(min(per_chunk, len(target) // new_size) * old_size, np.uint8)
        for start in range(0, len(target), per_chunk * new_size):
            out = target[start : start + per_chunk * new_size]
            raw = out if scratch is None else scratch[: len(out) // new_size * old_size]
            with blaming(tensor.storage.file):
                if stream.readinto(raw.data) != len(raw):
                    raise EOFError("a tensor's data ends early")
            if tensor.storage.big_endian:
                raw.view(f"u{_word_size(tensor.layout)}").byteswap(inplace=True)
            if casting:
                # Imported here because it needs torch, and a load without a cast does not.
                from shmtensor._frameworks.torch.casting import cast_bytes

                cast_bytes(raw, tensor.layout.dtype, out, self.dtype)
            self.advance(len(out))


def _open(tensor: Stored, element: int) -> Stream:
    """A stream of the tensor's bytes, from this element on."""
    assert tensor.storage.open
    with blaming(tensor.storage.file):
        return tensor.storage.open(tensor.offset + element * tensor.layout.itemsize)


def _region(piece: RankPiece) -> tuple[slice, ...]:
    """The slices of the whole tensor that a piece covers."""
    spans = zip(piece.corner, piece.tensor.layout.shape, strict=True)
    return tuple(slice(low, low + length) for low, length in spans)


def _blocks(region: Buffer) -> Iterator[Buffer]:
    """Split a region into blocks, in the order that the file stores its elements.

    Each block is either contiguous, and can be read in place, or small enough to go through a
    buffer.
    """
    if region.flags.c_contiguous or region.nbytes <= _CHUNK:
        yield region
        return
    rows = _CHUNK // region[0].nbytes
    if rows:
        yield from (region[first : first + rows] for first in range(0, len(region), rows))
    else:
        for row in region:
            yield from _blocks(row)


def _word_size(layout: Layout) -> int:
    """The size of the units whose bytes are reversed to convert from big-endian.

    That is one element, except that each character of a string, and each half of a complex number,
    is reversed separately.
    """
    if layout.dtype.startswith("<U"):
        return 4
    return layout.itemsize // 2 if layout.dtype.startswith("complex") else layout.itemsize
