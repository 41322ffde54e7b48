"""The forms that a tree's tensors take on their way into a segment, whatever their framework."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from shmtensor._os import libc
from shmtensor._tree.devices import HOST
from shmtensor._tree.manifest import Layout

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Buffer: TypeAlias = "NDArray[np.uint8]"

SUBCLASS = "subclass"  # the kind of composite that stands for a subclass of torch.Tensor


@dataclass(frozen=True, slots=True)
class Source:
    """A strided view of this process's memory, which `owner` keeps alive."""

    layout: Layout
    address: int
    owner: Any
    storage: Hashable | None = None  # sources with one storage come back with one storage
    device: str = HOST

    def read_into(self, target: Buffer, address: int) -> None:
        """Fill `target` with the bytes at `address`. A device's back end overrides this."""
        libc.memmove(target.ctypes.data, address, target.size)


@dataclass(frozen=True, slots=True, eq=False)
class Deferred:
    """A tensor that `fill` writes straight into its `layout.extent` bytes of the segment.

    One object in several places of a tree makes tied tensors.
    """

    layout: Layout
    fill: Callable[[Buffer], object]
    device: str = HOST  # where it belongs, unless the publisher names a device
    # If given, `fill_part(buffer, offset)` is used instead, on each range just after its pages were
    # allocated, while they are still in the CPU's cache. The offset is a multiple of 64.
    fill_part: Callable[[Buffer, int], object] | None = None
    # For values that are on a GPU already: as `fill`, but it takes a torch tensor of bytes there.
    fill_on_gpu: Callable[[Any], object] | None = None
    source_gpu: int = 0  # the index of the GPU that those values are on


@dataclass(frozen=True, slots=True)
class Composite:
    """A sparse, quantized or subclassed tensor: plain tensors, and the data that joins them."""

    kind: str
    params: dict[str, Any]
    parts: list[Any]


Leaf = Source | Deferred

# Says where a tensor's bytes are, and returns any other value as it is. The frameworks provide it.
Describe = Callable[[Any], object]
