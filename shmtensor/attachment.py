"""The segments of one lease, each mapped when a tensor first needs it."""

import numpy as np

from shmtensor.leaves import Buffer
from shmtensor.memory import Mode
from shmtensor.memory.handles import Handle
from shmtensor.memory.mapping import Mapping
from shmtensor.transport.connection import Hold


class Attachment:
    """Tensors refer to their mapping and not to this, so the handles close once they are built."""

    def __init__(self, hold: Hold, segments: dict[int, tuple[Handle, int]], mode: Mode) -> None:
        self.hold, self.mode = hold, mode
        self.buffers = _Buffers(hold, segments, mode)
        self.mappings = self.buffers.mappings
        self.take = segments.pop


class _Buffers(dict[int, Buffer]):
    """The bytes of each segment. A dict, because `get` looks one up for every tensor."""

    def __init__(self, hold: Hold, segments: dict[int, tuple[Handle, int]], mode: Mode) -> None:
        self._hold, self._segments, self._mode = hold, segments, mode
        self.mappings: dict[int, Mapping] = {}

    def __missing__(self, segment: int) -> Buffer:
        handle, size = self._segments.pop(segment)
        mapping = self.mappings[segment] = Mapping(size)
        mapping.map(handle.fd, self._mode)
        mapping.keep_leased(self._hold, segment)
        buffer = self[segment] = np.asarray(mapping)
        return buffer
