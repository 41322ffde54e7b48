"""Writing a segment in host memory: give it pages, and copy into them. Every strategy uses this."""

import bisect
import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from shmtensor._os import headroom, libc, openings
from shmtensor._os.handles import Handle
from shmtensor._os.late_imports import np
from shmtensor._os.threads import in_parallel
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._os.witness import ForkWitness
from shmtensor._segments.backends import LeasedSegment, SegmentWriter
from shmtensor._segments.mapping import HUGE_PAGE, MappedSegment
from shmtensor._segments.room import require_room
from shmtensor._session import forks
from shmtensor._session.holds import Hold
from shmtensor._tree.plan import Copy, Plan
from shmtensor._units import MIB, format_size
from shmtensor._wire import permits
from shmtensor.errors import OutOfSpaceError

STEP = 2 * HUGE_PAGE  # small enough that pages just zeroed are still in cache for the copy
_RECHECK = 256 * MIB  # check the free memory this often, since other publishers may be taking it


class HostWriter(SegmentWriter):
    """A new segment, mapped for writing. It has no pages until it is filled."""

    # The draft's method that abandons this segment, and gives an empty one of the same size.
    start_over: "weakref.WeakMethod[Callable[[int], HostWriter]]"

    def __init__(self, handle: Handle, size: int, draft: Hold | None = None) -> None:
        """`draft` is the lease on the pending version. Without it, nothing is evicted for room."""
        self.handle = handle
        self.size = size
        self._draft = draft
        self._exposed = False
        self._witness: ForkWitness | None = None  # while forked children may write too
        self.mapping = MappedSegment(size)
        _writers.add(self)  # before the shared mapping exists, so that no fork can miss it
        self.mapping.map(self.handle.fd, "shared")

    @classmethod
    def of(cls, new: LeasedSegment) -> Self:
        assert new.handle
        return cls(new.handle, new.size, new.hold)

    def write(self, plan: Plan) -> None:
        buffer = np.asarray(self.mapping)
        whole = [(offset, leaf) for offset, leaf in plan.deferred if not leaf.fill_part]
        in_parts = [
            (offset, offset + leaf.layout.extent, leaf.fill_part)
            for offset, leaf in plan.deferred
            if leaf.fill_part
        ]
        stops = [stop for _, stop, _ in in_parts]

        def fill_parts(low: int, high: int) -> None:
            """Write what lies in this range of each tensor that can be filled in parts."""
            for index in range(bisect.bisect_right(stops, low), len(in_parts)):
                start, stop, fill_part = in_parts[index]
                if start >= high:
                    break
                fill_part(buffer[max(start, low) : min(stop, high)], max(low - start, 0))

        def fill_whole(index: int) -> None:
            offset, leaf = whole[index]
            leaf.fill(buffer[offset : offset + leaf.layout.extent])

        self.fill(plan.copies, then=fill_parts)
        if whole:
            in_parallel(fill_whole, range(len(whole)))
        for (offset, address, nbytes), source in plan.device_copies:
            source.read_into(buffer[offset : offset + nbytes], address)
        self.seal()

    def expose(self) -> MappedSegment:
        assert self._draft
        mark = permits.mark_of(self._draft.id)  # `seal` and `close` leave it to children
        with (
            contextlib.suppress(OSError),  # out of fds, or the file is private to another user
            openings.marked(self.handle.fd, mark, writable=True) as own,
        ):
            self.mapping.map(own.fd, "shared")
        self.fill()
        self._exposed = True
        self._witness = ForkWitness()
        return self.mapping

    def fill(
        self,
        copies: Sequence[Copy] = (),
        start: int = 0,
        then: Callable[[int, int], object] | None = None,
    ) -> None:
        """Allocate every page from `start` on, and make `copies`, which are in order of offset.

        The work goes in steps, on several threads, and `then(low, high)` is called at the end of
        each. A write to a page that the kernel cannot provide would kill the process with SIGBUS.
        Once this has returned, that cannot happen.
        """
        self._require_room(self.size - start)
        offsets = [copy.offset for copy in copies]

        def step(low: int) -> None:
            high = min(low + STEP, self.size)
            if low > start and low % _RECHECK == 0:
                self._recheck_room(self.size - low)
            self._allocate(low, high)
            # The first copy that concerns this step may have begun in an earlier one.
            first = max(bisect.bisect_right(offsets, low) - 1, 0)
            for offset, address, nbytes in copies[first : bisect.bisect_left(offsets, high)]:
                begin = max(offset, low)
                end = min(offset + nbytes, high)
                if begin < end:
                    self._copy(begin, address + begin - offset, end - begin)
            if then:
                then(low, high)

        in_parallel(step, range(start, self.size, STEP))

    def grow(self, size: int) -> None:
        """Call this after the daemon has resized the file. The new part has yet to be filled."""
        self.mapping.clear()
        self.mapping = MappedSegment(size)
        self.size = size
        self.mapping.map(self.handle.fd, "shared")

    def seal(self, *, writable: bool = False) -> None:
        """From now on, a write to the exposed memory changes only this process's own copy.

        A strategy that can forbid writes overrides this, and does so unless `writable`.
        """
        self.mapping.map(self.handle.fd, "copy_on_write")
        witness = self._witness
        self._witness = None
        if witness and witness.sees_a_child():
            self._move_to_a_copy()

    def _move_to_a_copy(self) -> None:
        """No one can take a writable mapping from a child, so leave the segment to it."""
        start_over = self.start_over()
        assert start_over
        try:
            fresh = start_over(self.size)
        except OutOfSpaceError as error:
            raise OutOfSpaceError(
                "a child that was forked inside the block still runs, so the tensor must be "
                f"copied; join that child before the block ends, or make room: {error}"
            ) from None
        fresh.fill([Copy(0, self.mapping.address, self.size)])
        fresh.mapping.clear()
        self.mapping.map(fresh.handle.fd, "copy_on_write")
        self.handle.close()
        self.handle = fresh.handle

    @property
    def is_open(self) -> bool:
        return self.handle.fd >= 0 and self.mapping.mode == "shared"

    def close(self) -> None:
        """An exposed tensor keeps its values, as private memory."""
        if self.handle.fd >= 0:
            if not self._exposed:
                self.mapping.clear()
            elif self.is_open:
                self.mapping.map(self.handle.fd, "copy_on_write")
            self.handle.close()
            self._draft = None
            self._witness = None

    def leave_to_the_parent(self) -> None:
        """In a forked child, which may help to fill an exposed tensor, but do nothing else."""
        if self._witness:
            self._witness.stay()
            self.handle.close()
        self.close()

    def _require_room(self, nbytes: int) -> None:
        require_room(partial(self._shortage, nbytes), self._draft)

    def _recheck_room(self, nbytes: int) -> None:
        headroom.require(nbytes)

    def _copy(self, offset: int, address: int, nbytes: int) -> None:
        libc.memmove(self.mapping.address + offset, address, nbytes)

    def _shortage(self, nbytes: int) -> headroom.Shortage | None:
        return headroom.shortage(nbytes)

    def _allocate(self, low: int, high: int) -> None:
        """Give this range its pages, and huge ones where the kernel will."""
        fd = self.handle.fd
        address = self.mapping.address + low
        huge = (high - low) // HUGE_PAGE * HUGE_PAGE
        try:
            # MADV_COLLAPSE gives huge pages even with shmem_enabled=never, but only to a range
            # that has a page already. Collapsing after the copy would be ten times slower.
            for offset in range(low, low + huge, HUGE_PAGE):
                os.pwrite(fd, b"\0", offset)
            if huge:
                libc.madvise(address, huge, libc.MADV_COLLAPSE)
            # The two madvise calls only make things faster, and may fail silently. This call is
            # the one that makes sure of the pages, or raises.
            os.posix_fallocate(fd, low, high - low)
            libc.madvise(address, high - low, libc.MADV_POPULATE_WRITE)
        except OSError as error:
            raise self._allocation_failed(error, self.size - low) from None

    def _allocation_failed(self, error: OSError, nbytes: int) -> OutOfSpaceError:
        return OutOfSpaceError(f"cannot allocate {format_size(nbytes)} more: {error.strerror}")


_writers: WeakRegistry[HostWriter] = WeakRegistry()


@forks.in_child
def _leave_writers_to_the_parent() -> None:
    """A forked child must not block the seal of its parent's draft, or pin its memory."""
    for writer in _writers:
        writer.leave_to_the_parent()
