"""A version being published: begin, allocate, fill, seal, then commit or abort."""

import bisect
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from shmtensor import following
from shmtensor._os.handles import Handle
from shmtensor._segments.host import Copy, WritableSegment, in_parallel
from shmtensor._session.channel import Call
from shmtensor._session.connection import Connection, Hold, Ticket
from shmtensor._tree import plan as packing
from shmtensor._tree.manifest import Manifest
from shmtensor._tree.nodes import Flat
from shmtensor._wire.protocol import Message
from shmtensor.entry import Entry
from shmtensor.errors import DeviceError, OutOfSpaceError
from shmtensor.sizes import MIB

if TYPE_CHECKING:
    from shmtensor._segments.cuda_ipc import Opened


class Draft:
    """A context manager: leaving it without a commit aborts the version.

    The publisher holds a lease on its pending version, so its death aborts that too.
    """

    def __init__(self, connection: Connection, terms: Message, *, writable: bool = False) -> None:
        self._connection = connection
        self._terms: Message = terms | {"writable": writable}
        self._segments: list[WritableSegment] = []
        self._on_gpus = 0
        self._opened: weakref.WeakSet[Opened] = weakref.WeakSet()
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

    def revise(self, wait: float | None) -> Call:
        """Begin, as the name's only builder, on its current version's terms. The reply names it."""
        return self._connection.call("revise", self._terms, hold=self.hold, wait=wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for segment in self._segments:
            segment.close()
        if not self._committed and not self._opened:  # memory open on a GPU ends it on closing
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

    def require_host(self, what: str) -> None:
        if self._terms.get("device") not in (None, "cpu"):
            raise DeviceError(f"{what} is for host memory; publish to a GPU with put()")

    def adopt(self, files: Sequence[Handle]) -> None:
        """Add shared memory that exists already."""
        if files:
            fields = {"version_id": self.hold.id, "count": len(files)}
            self._connection.call("adopt", fields, fds=[file.fd for file in files])

    def allocate_on(self, device: str, size: int) -> "Opened":
        """Add a new segment on a GPU, which its keeper allocates."""
        from shmtensor._segments import cuda_ipc as devices

        fields = {"version_id": self.hold.id, "sizes": [size], "device": device}
        self._connection.call("allocate", fields)
        self._on_gpus += 1
        opened = devices.open_segment(self.hold, len(self._segments) + self._on_gpus - 1, device)
        self._opened.add(opened)
        return opened

    def write(self, flat: Flat, *, keep: bool = False) -> Entry:
        """Pack a tree into one segment per device, and commit it."""
        plans = packing.Plans(flat, self._terms.get("device"))
        self.fill(plans)
        return self.commit(plans.manifest, keep=keep)

    def fill(self, plans: packing.Plans) -> None:
        """Add a new segment for each plan, and carry the plan out."""
        for device, plan in plans.items():
            if device == "cpu":
                _fill(plan, *self.allocate([plan.size]))
            else:
                from shmtensor._segments import cuda_ipc as devices

                devices.fill(plan, self.allocate_on(device, plan.size))

    def commit(
        self, manifest: Manifest, *, keep: bool = False, reuse: Message | None = None
    ) -> Entry:
        """With `keep`, `hold` goes on as an ordinary lease on the new version.

        A revision may `reuse` some `segments` of its `base`, which then follow its own.
        """
        fields = {"version_id": self.hold.id, "manifest": manifest.encode(), "keep": keep}
        fields |= reuse or {}
        reply = self._connection.call("commit", fields).reply
        self._committed = True
        following.note_published(self._connection, self._terms["name"])
        if not keep:
            self.hold.end()
        return Entry.from_wire(reply["entry"])

    def lease(self) -> tuple[Hold, Call]:
        """Turn a commit with `keep` into a reader's lease: by id, as the name may have moved on."""
        try:
            return Ticket(self._connection, self.hold.id).claim()
        finally:
            self.hold.end()


def _fill(plan: packing.Plan, segment: WritableSegment) -> None:
    buffer = np.asarray(segment.mapping)
    whole = [(offset, leaf) for offset, leaf in plan.deferred if not leaf.fill_part]
    parted = [
        (at, at + leaf.layout.extent, leaf.fill_part)
        for at, leaf in plan.deferred
        if leaf.fill_part
    ]
    stops = [stop for _, stop, _ in parted]

    def fill_parts(low: int, high: int) -> None:
        for index in range(bisect.bisect_right(stops, low), len(parted)):
            start, stop, fill_part = parted[index]
            if start >= high:
                break
            fill_part(buffer[max(start, low) : min(stop, high)], max(low - start, 0))

    def fill_whole(index: int) -> None:
        offset, leaf = whole[index]
        leaf.fill(buffer[offset : offset + leaf.layout.extent])

    segment.fill(plan.copies, then=fill_parts)
    in_parallel(fill_whole, range(len(whole)))
    if plan.device_copies:
        from shmtensor._segments import cuda_ipc as devices

        devices.copy_from_device(plan, buffer)
    segment.seal()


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
