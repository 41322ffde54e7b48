"""A publisher's side of a segment: give it pages, copy into them, and seal it."""

import bisect
import errno
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from shmtensor._os import headroom, libc
from shmtensor._os.finalizer import start_thread
from shmtensor._os.handles import Handle
from shmtensor._segments import Strategy, file_descriptor, file_system
from shmtensor._segments.mapping import HUGE_PAGE, Mapping
from shmtensor.errors import OutOfSpaceError
from shmtensor.sizes import MIB, format_size

STEP = 2 * HUGE_PAGE  # small enough that pages just zeroed are still in cache for the copy
_RECHECK = 256 * MIB  # other publishers may be taking the same headroom
_MAX_THREADS = 8


class Copy(NamedTuple):
    offset: int
    address: int
    nbytes: int


class WritableSegment:
    """A new segment, mapped for writing. With `exposed`, the user holds a tensor over it."""

    def __init__(self, handle: Handle, size: int, strategy: Strategy) -> None:
        self.handle, self.size, self.strategy = handle, size, strategy
        self.exposed = False
        self.mapping = Mapping(size)
        _unsealed.add(self)  # before the shared mapping exists, so that no fork can miss it
        self.mapping.map(handle.fd, "shared")

    def fill(
        self,
        copies: Sequence[Copy] = (),
        start: int = 0,
        then: Callable[[int, int], object] | None = None,
    ) -> None:
        """Allocate every page from `start` on, and make `copies`, which are in order of offset.

        `then` is called with each range, just allocated. Afterwards no write can raise SIGBUS.
        """
        file_system.require_room(self.handle.fd, self.size - start)
        if self.size - start >= MIB:  # less fits in the margin, and asking takes longer
            headroom.require(self.size - start)
        offsets = [copy.offset for copy in copies]
        base = self.mapping.address

        def step(low: int) -> None:
            high = min(low + STEP, self.size)
            if low > start and low % _RECHECK == 0:
                headroom.require(self.size - low)
            self._allocate(low, high)
            first = max(bisect.bisect_right(offsets, low) - 1, 0)
            for offset, address, nbytes in copies[first : bisect.bisect_left(offsets, high)]:
                begin, end = max(offset, low), min(offset + nbytes, high)
                if begin < end:
                    libc.memmove(base + begin, address + begin - offset, end - begin)
            if then:
                then(low, high)

        in_parallel(step, range(start, self.size, STEP))

    def grow(self, size: int) -> None:
        """After the daemon has resized the file. The new part has no pages until it is filled."""
        self.mapping.clear()
        self.size, self.mapping = size, Mapping(size)
        self.mapping.map(self.handle.fd, "shared")

    def _allocate(self, low: int, high: int) -> None:
        fd, address = self.handle.fd, self.mapping.address + low
        huge = (high - low) // HUGE_PAGE * HUGE_PAGE
        try:
            # MADV_COLLAPSE gives huge pages even with shmem_enabled=never, but only to a range
            # that has a page already. Collapsing after the copy would be ten times slower.
            for offset in range(low, low + huge, HUGE_PAGE):
                os.pwrite(fd, b"\0", offset)
            if huge:
                libc.madvise(address, huge, libc.MADV_COLLAPSE)
            # Both calls are best effort, and this one reports a full tmpfs.
            os.posix_fallocate(fd, low, high - low)
            libc.madvise(address, high - low, libc.MADV_POPULATE_WRITE)
        except OSError as error:
            if error.errno == errno.ENOSPC and self.strategy == "file_system":
                raise file_system.full(fd, self.size - low) from None
            raise OutOfSpaceError(
                f"cannot allocate {format_size(self.size - low)} more: {error.strerror}"
            ) from None

    def seal(self, *, writable: bool = False) -> None:
        """Stop writing. Whoever still uses the mapping now has it copy-on-write."""
        self.mapping.map(self.handle.fd, "copy_on_write")
        if self.strategy == "file_descriptor":
            file_descriptor.seal(self.handle.fd, writable=writable)

    def close(self) -> None:
        """Let go of the segment, but for a tensor that the user holds, which becomes private."""
        if self.handle.fd >= 0:
            if not self.exposed:
                self.mapping.clear()
            elif self.mapping.mode == "shared":
                self.mapping.map(self.handle.fd, "copy_on_write")
            self.handle.close()


_unsealed: "weakref.WeakSet[WritableSegment]" = weakref.WeakSet()


def _close_in_child() -> None:
    """A forked child must not write to its parent's draft, block its seal or pin its memory."""
    for segment in list(_unsealed):
        segment.close()


os.register_at_fork(after_in_child=_close_in_child)


def in_parallel(work: Callable[[int], object], items: Iterable[int]) -> None:
    """Call `work` on each item, on several cores. No call outlasts this one, even on Ctrl-C."""
    queue = deque(items)
    failures: list[BaseException] = []

    def drain(busy: threading.Lock) -> None:
        try:
            with busy:
                while True:
                    try:
                        item = queue.popleft()
                    except IndexError:
                        return
                    work(item)
        except BaseException as error:
            queue.clear()
            failures.append(error)

    count = min(len(os.sched_getaffinity(0)), _MAX_THREADS, len(queue))
    helpers = [threading.Lock() for _ in range(count - 1)]
    try:
        for busy in helpers:
            start_thread(drain, (busy,))
        drain(threading.Lock())
    finally:
        # The caller goes on to unmap and close what a helper may still be writing to.
        while helpers:
            try:
                queue.clear()
                with helpers[-1]:
                    helpers.pop()
            except BaseException as interrupt:
                failures.append(interrupt)
    if failures:
        raise failures.pop(0)
