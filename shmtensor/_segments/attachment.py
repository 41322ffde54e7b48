"""The segments of one lease, each mapped when a tensor first needs it."""

from typing import Self

import numpy as np

from shmtensor._os.handles import Handle
from shmtensor._segments import Mode
from shmtensor._segments.mapping import Mapping
from shmtensor._session.channel import Call
from shmtensor._session.connection import Hold
from shmtensor._tree.leaves import Buffer
from shmtensor.errors import DeviceError


class Buffers(dict[int, Buffer]):
    """The bytes of each host segment. A dict, because `get` looks one up for every tensor."""

    def __init__(self, hold: Hold, mode: Mode) -> None:
        self._hold, self._mode = hold, mode
        self.unmapped: dict[int, tuple[Handle, int]] = {}
        self.mappings: dict[int, Mapping] = {}

    def __missing__(self, segment: int) -> Buffer:
        if segment not in self.unmapped:
            raise DeviceError("the entry has tensors on a GPU, which need framework='torch'")
        handle, size = self.unmapped.pop(segment)
        mapping = self.mappings[segment] = Mapping(size)
        mapping.map(handle.fd, self._mode)
        mapping.keep_leased(self._hold, segment)
        buffer = self[segment] = np.asarray(mapping)
        return buffer


class Attachment:
    """Tensors refer to their mapping and not to this, so the handles close once they are built."""

    def __init__(self, hold: Hold, mode: Mode) -> None:
        self.hold, self.mode = hold, mode
        self.buffers = Buffers(hold, mode)
        self.mappings = self.buffers.mappings
        self.devices: dict[int, str] = {}  # of the segments that are on a GPU

    def take_segments(self, call: Call, first: int = 0) -> Self:
        call.handles.reverse()
        segments = zip(call.reply["sizes"], call.reply["devices"], strict=True)
        for index, (size, device) in enumerate(segments, first):
            if device == "cpu":
                self.buffers.unmapped[index] = (call.handles.pop(), size)
            else:
                self.devices[index] = device
        return self
