"""What the library needs from each kind of memory, and how it finds the module that provides it.

To add a kind, write a module with its name, here and in the daemon's `backends`, and add the name
to `MemoryKind`. A module is imported on first use, since those for GPUs import torch.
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


class LeasedSegment(NamedTuple):
    """One segment of a version, which for a publisher the daemon has just added."""

    hold: Hold  # the lease on that version
    number: int  # its place among the version's segments
    size: int
    device: str
    handle: Handle | None  # if the daemon has an fd of it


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

    writer: Callable[[LeasedSegment], SegmentWriter]


class DeviceBackendModule(BackendModule, Protocol):
    """Host memory of any kind is opened by mapping an fd. A device needs more of its back end."""

    def open_segment(self, segment: LeasedSegment) -> DeviceMemory: ...


class GpuModule(Protocol):
    """What does not depend on the kind of a GPU's memory."""

    def name_of(self, device: object) -> str:
        """The name on the wire of a device as the user gave it."""

    def visible(self) -> list[str]:
        """The devices of this process. Raises if it can use none."""

    def pin(self, mapping: MappedSegment, fd: int) -> object:
        """An object that NumPy views as the mapping, which is page-locked while that lives."""


@functools.cache
def of_kind(kind: MemoryKind) -> BackendModule:
    return cast(BackendModule, importlib.import_module(f"{__package__}.{kind}"))


def of_device_kind(kind: MemoryKind) -> DeviceBackendModule:
    return cast(DeviceBackendModule, of_kind(kind))


def of_gpus() -> GpuModule:
    return cast(GpuModule, importlib.import_module(f"{__package__}.cuda_memory"))
