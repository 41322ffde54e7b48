"""What the library needs from each kind of memory, and how it finds the module that provides it.

To add a kind, write a module with its name, here and in the daemon's `backends`, and add the name
to `MemoryKind`. A module is imported on first use, since the one for GPUs imports torch.
"""

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

from shmtensor._os.handles import Handle
from shmtensor._segments.mapping import MappedSegment
from shmtensor._session.holds import Hold
from shmtensor._tree.leaves import Source
from shmtensor._tree.plan import Plan
from shmtensor._wire.limits import MemoryKind


class DeviceMemory(Protocol):
    """A segment on a GPU, open in this process. It keeps its lease until it dies."""

    def as_source(self) -> Source:
        """All of its bytes, to copy from. Keep this object alive while the source is in use."""


class NewSegment(NamedTuple):
    """A segment that the daemon has just added to a pending version."""

    hold: Hold  # the publisher's lease on that version
    number: int  # its place among the version's segments
    size: int
    device: str
    handle: Handle | None  # for host memory


class SegmentWriter(ABC):
    """A publisher's side of a new segment: either `write` it, or `expose` it and then `seal` it."""

    @abstractmethod
    def write(self, plan: Plan) -> None:
        """Fill the segment as the plan says, and seal it."""

    @abstractmethod
    def expose(self) -> MappedSegment | DeviceMemory:
        """The segment's memory, zeroed, for a tensor that the user will fill in place."""

    @abstractmethod
    def seal(self) -> None:
        """Finish writing. After this the segment can be committed."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the segment, whether or not it was committed."""

    @property
    @abstractmethod
    def is_open(self) -> bool:
        """Whether a write through an exposed tensor would still reach the segment."""


class BackendModule(Protocol):
    """What the module for each kind of memory has."""

    writer: Callable[[NewSegment], SegmentWriter]


class DeviceBackendModule(BackendModule, Protocol):
    """Host memory of any kind is opened by mapping an fd. A device needs more of its back end."""

    def name_of(self, device: object) -> str:
        """The name on the wire of a device as the user gave it."""

    def visible(self) -> list[str]:
        """The devices of this process. Raises if it can use none."""

    def open_segment(self, hold: Hold, segment: int, device: str) -> DeviceMemory: ...

    def pin(self, mapping: MappedSegment, fd: int) -> object:
        """An object that NumPy views as the mapping, which is page-locked while that lives."""


@functools.cache
def of_kind(kind: MemoryKind) -> BackendModule:
    return cast(BackendModule, importlib.import_module(f"{__package__}.{kind}"))


def of_gpus() -> DeviceBackendModule:
    return cast(DeviceBackendModule, of_kind("cuda_ipc"))
