"""A version being published: begin, allocate, fill, seal, then commit or abort."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from shmtensor import packing
from shmtensor.entry import Entry
from shmtensor.errors import OutOfSpaceError
from shmtensor.manifest import Manifest
from shmtensor.memory.fill import Copy, WritableSegment, in_parallel
from shmtensor.memory.handles import Handle
from shmtensor.protocol import Message
from shmtensor.sizes import MIB
from shmtensor.transport.channel import Call
from shmtensor.transport.connection import Connection, Hold
from shmtensor.tree import Flat


class Draft:
    """A context manager: leaving it without a commit aborts the version.

    The publisher holds a lease on its pending version, so its death aborts that too.
    """

    def __init__(self, connection: Connection, terms: Message, *, writable: bool = False) -> None:
        self._connection = connection
        self._terms = terms | {"writable": writable}
        self._segments: list[WritableSegment] = []
        self._committed = False
        self.hold = Hold(connection)
        self.hold.version_id = self.hold.id

    def begin(self) -> Self:
        self._connection.call("begin", self._terms, hold=self.hold)
        return self

    def begin_unless_current(self, fields: Message, wait: float | None) -> Call | None:
        """Begin, as the name's only builder; or else lease what another has built, as `hold`."""
        call = self._connection.call(
            "get_or_begin", self._terms | fields, hold=self.hold, wait=wait
        )
        return call if "manifest" in call.reply else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for segment in self._segments:
            segment.close()
        if not self._committed:
            self.hold.end()
        if isinstance(error, OutOfSpaceError) and (name := self._terms["name"]):
            error.args = (f"cannot publish {name!r}: {error}",)

    def allocate(self, sizes: Sequence[int]) -> list[WritableSegment]:
        """Add new segments, reserving their quota. They have no pages until they are filled."""
        if not sizes:
            return []
        call = self._connection.call("allocate", {"version_id": self.hold.id, "sizes": sizes})
        for handle, size in zip(call.handles, sizes, strict=True):
            self._segments.append(WritableSegment(handle, size, call.reply["strategy"]))
        return self._segments[-len(sizes) :]

    def grow(self, size: int) -> None:
        """Enlarge the last segment, for a version whose size is learnt on the way."""
        self._connection.call("resize", {"version_id": self.hold.id, "size": size})
        self._segments[-1].grow(size)

    def adopt(self, files: Sequence[Handle]) -> None:
        """Add shared memory that exists already."""
        if files:
            fields = {"version_id": self.hold.id, "count": len(files)}
            self._connection.call("adopt", fields, fds=[file.fd for file in files])

    def write(self, flat: Flat, *, keep: bool = False) -> Entry:
        """Pack a tree into one segment, and commit it."""
        plan = packing.plan(flat)
        if plan.size:
            (segment,) = self.allocate([plan.size])
            segment.fill(plan.copies)
            buffer = np.asarray(segment.mapping)

            def fill(index: int) -> None:
                offset, leaf = plan.deferred[index]
                leaf.fill(buffer[offset : offset + leaf.layout.extent])

            in_parallel(fill, range(len(plan.deferred)))
            segment.seal()
        return self.commit(plan.manifest, keep=keep)

    def commit(self, manifest: Manifest, *, keep: bool = False) -> Entry:
        """With `keep`, `hold` goes on as an ordinary lease on the new version."""
        fields = {"version_id": self.hold.id, "manifest": manifest.encode(), "keep": keep}
        reply = self._connection.call("commit", fields).reply
        self._committed = True
        if not keep:
            self.hold.disown()
        return Entry.from_wire(reply["entry"])

    def lease(self) -> tuple[Hold, Call]:
        """Turn a commit with `keep` into a reader's lease: by id, as the name may have moved on."""
        hold, fields = Hold(self._connection), {"version_id": self.hold.id, "describe": True}
        try:
            return hold, self._connection.call("claim", fields, hold=hold)
        finally:
            self.hold.end()


class Stream:
    """Appends bytes to a new segment of a draft, which grows to exactly their size."""

    _STEP = 4 * MIB  # whole huge pages

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._segment: WritableSegment | None = None
        self._written = 0
        self._pending = bytearray()

    def write(self, data: bytes | memoryview, alignment: int = 1) -> int:
        """Returns the offset at which `data` begins."""
        if alignment > 1:
            self._pending += bytes(-len(self._pending) % alignment)
        offset, taken = self._written + len(self._pending), 0
        while len(data) - taken >= (room := self._STEP - len(self._pending)):
            self._pending += data[taken : taken + room]
            taken += room
            self._flush()
        self._pending += data[taken:]
        return offset

    def seal(self) -> None:
        if self._pending:
            self._flush()
        if self._segment:
            self._segment.seal()

    def _flush(self) -> None:
        size = self._written + len(self._pending)
        if self._segment:
            self._draft.grow(size)
        else:
            (self._segment,) = self._draft.allocate([size])
        source = np.frombuffer(self._pending, np.uint8)
        self._segment.fill([Copy(self._written, source.ctypes.data, source.size)], self._written)
        self._written, self._pending = size, bytearray()
