"""A reader's side of the segments of one lease. Each is opened when a tensor first needs it."""

from typing import Self

from shmtensor._os.handles import Handle
from shmtensor._os.late_imports import np
from shmtensor._segments import backends
from shmtensor._segments.backends import DeviceMemory, LeasedSegment
from shmtensor._segments.mapping import MappedSegment, Mode
from shmtensor._session.holds import Grant, Hold
from shmtensor._tree.devices import HOST
from shmtensor._tree.leaves import Buffer, Source
from shmtensor._tree.manifest import Layout
from shmtensor._wire.limits import MemoryKind
from shmtensor.errors import DeviceError


class Buffers(dict[int, Buffer]):
    """The bytes of each host segment, by its number. A segment is mapped on its first lookup.

    It is a dict so that later lookups run in C: a `get` makes one for every tensor.
    """

    __slots__ = ("_hold", "_mode", "devices", "mappings", "pins", "unmapped")

    def __init__(self, hold: Hold, mode: Mode) -> None:
        self._hold = hold
        self._mode = mode
        self.unmapped: dict[int, tuple[Handle, int]] = {}  # each one's fd and size, on a GPU too
        self.devices: dict[int, str] = {}  # of the segments that are on a GPU
        self.mappings: dict[int, MappedSegment] = {}
        self.pins = False  # whether to page-lock each segment as it is mapped

    def __missing__(self, segment: int) -> Buffer:
        if segment in self.devices:
            raise DeviceError("the entry has tensors on a GPU, which need framework='torch'")
        handle, size = self.unmapped.pop(segment)
        mapping = MappedSegment.of(handle.fd, size, self._mode)
        self.mappings[segment] = mapping
        mapping.set_hold(self._hold, segment)
        memory = backends.of_gpus().pin(mapping, handle.fd) if self.pins else mapping
        buffer = np.asarray(memory)
        self[segment] = buffer
        return buffer


class Attachment:
    """The segments of one lease, on the host and on GPUs, by their numbers in the manifest.

    It is needed only while tensors are being built. They refer to their memory, and not to this.
    """

    def __init__(self, hold: Hold, mode: Mode) -> None:
        self.hold = hold
        self.mode = mode
        self.buffers = Buffers(hold, mode)
        self.mappings = self.buffers.mappings
        self.devices = self.buffers.devices
        self.kinds: dict[int, MemoryKind] = {}  # of the segments that are on a GPU
        self.opened: dict[int, DeviceMemory] = {}  # those of them that have been opened

    @classmethod
    def of(cls, grant: Grant, mode: Mode, first: int = 0) -> Self:
        """Takes the handles out of `grant`. `first` is the number of its first segment."""
        hold, reply, handles = grant
        attachment = cls(hold, mode)
        handles.reverse()
        for index, (size, device) in enumerate(zip(reply.sizes, reply.devices, strict=True), first):
            if device != HOST:
                attachment.devices[index] = device
                attachment.kinds[index] = reply.kinds[index - first]
            if device == HOST or attachment.kinds[index] == "cuda_vmm":
                attachment.buffers.unmapped[index] = (handles.pop(), size)
        return attachment

    def add(self, segment: int, device: str, memory: MappedSegment | DeviceMemory) -> None:
        """Add a segment that is open already."""
        if isinstance(memory, MappedSegment):
            self.mappings[segment] = memory
            self.buffers[segment] = np.asarray(memory)
        else:
            self.devices[segment] = device
            self.opened[segment] = memory

    def on_device(self, segment: int) -> DeviceMemory:
        """A segment on a GPU. The first call opens it."""
        if segment not in self.opened:
            backend = backends.of_device_kind(self.kinds[segment])
            handle, size = self.buffers.unmapped.pop(segment, (None, 0))
            leased = LeasedSegment(self.hold, segment, size, self.devices[segment], handle)
            self.opened[segment] = backend.open_segment(leased)
        return self.opened[segment]

    def as_source(self, segment: int) -> Source:
        """All of a segment's bytes, wherever they are, to copy from while this object lives."""
        if segment in self.devices:
            return self.on_device(segment).as_source()
        buffer = self.buffers[segment]
        return Source(Layout.contiguous("uint8", buffer.shape), buffer.ctypes.data, buffer)
