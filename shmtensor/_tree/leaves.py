"""The forms in which a tree's tensors reach the packer, whatever their framework."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmtensor._tree.manifest import Layout

Buffer = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class Source:
    """A strided view of this process's memory, which `owner` keeps alive."""

    layout: Layout
    address: int
    owner: Any
    storage: Hashable | None = None  # sources with one storage come back with one storage
    device: str = "cpu"


@dataclass(frozen=True, slots=True, eq=False)
class Deferred:
    """A tensor that `fill` writes straight into its `layout.extent` bytes of the segment.

    One object in several places of a tree makes tied tensors.
    """

    layout: Layout
    fill: Callable[[Buffer], object]
    device: str = "cpu"  # where it belongs, unless the publisher names a device
    # Faster, on pages still in cache: fills a part that begins a multiple of 64 bytes in.
    fill_part: Callable[[Buffer, int], object] | None = None


@dataclass(frozen=True, slots=True)
class Composite:
    """A sparse or quantized tensor: plain tensors, and the plain data that joins them."""

    kind: str
    params: dict[str, Any]
    parts: list[Any]


Leaf = Source | Deferred
