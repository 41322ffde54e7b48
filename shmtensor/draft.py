"""A version being published: begin, allocate, fill, seal, then commit or abort."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from shmtensor import packing
from shmtensor.entry import Entry
from shmtensor.errors import OutOfSpaceError
from shmtensor.manifest import Manifest
from shmtensor.memory.fill import WritableSegment, in_parallel
from shmtensor.memory.handles import Handle
from shmtensor.protocol import Message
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
        if isinstance(error, OutOfSpaceError):
            error.args = (f"cannot publish {self._terms['name']!r}: {error}",)

    def allocate(self, sizes: Sequence[int]) -> list[WritableSegment]:
        """Add new segments, reserving their quota. They have no pages until they are filled."""
        if not sizes:
            return []
        call = self._connection.call("allocate", {"version_id": self.hold.id, "sizes": sizes})
        for handle, size in zip(call.handles, sizes, strict=True):
            self._segments.append(WritableSegment(handle, size, call.reply["strategy"]))
        return self._segments[-len(sizes) :]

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
