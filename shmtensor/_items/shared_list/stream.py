"""Writes a segment whose size is not known in advance."""

import numpy as np

from shmtensor._entries.draft import Draft
from shmtensor._segments.host import HostWriter
from shmtensor._tree.plan import Copy
from shmtensor._units import MIB


class SegmentStream:
    """Appends bytes to a new segment of a draft, which grows to exactly their size."""

    _STEP = 4 * MIB  # whole huge pages

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._segment: HostWriter | None = None
        self._written = 0
        self._pending = bytearray()

    @property
    def size(self) -> int:
        return self._written + len(self._pending)

    def write(self, data: bytes | memoryview, alignment: int = 1) -> int:
        """Returns the offset at which `data` begins."""
        if alignment > 1:
            self._pending += bytes(-len(self._pending) % alignment)
        offset = self.size
        taken = 0
        room = self._STEP - len(self._pending)
        while len(data) - taken >= room:
            self._pending += data[taken : taken + room]
            taken += room
            self._flush()
            room = self._STEP
        self._pending += data[taken:]
        return offset

    def seal(self) -> None:
        """Write what is pending. If nothing was ever written, the draft gets no segment."""
        if self._pending:
            self._flush()
        if self._segment:
            self._segment.seal()

    def _flush(self) -> None:
        size = self._written + len(self._pending)
        if self._segment:
            self._draft.grow(self._segment, size)
        else:
            (self._segment,) = self._draft.allocate([size])
        source = np.frombuffer(self._pending, np.uint8)
        self._segment.fill([Copy(self._written, source.ctypes.data, source.size)], self._written)
        self._written = size
        self._pending = bytearray()
