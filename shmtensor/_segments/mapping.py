"""A segment mapped into this process, for as long as any tensor points into it."""

import bisect
import mmap
import weakref
from collections import deque
from functools import partial
from itertools import starmap
from typing import Any, Literal, Self

from shmtensor._os import libc
from shmtensor._os.finalizer import Finalized, Step
from shmtensor._os.memory import array_interface, private_pages
from shmtensor._session.holds import Hold
from shmtensor._units import MIB, format_size
from shmtensor.errors import OutOfSpaceError

Mode = Literal["copy_on_write", "read_only", "shared"]
Patch = list[tuple[int, bytes]]  # bytes to write, each at an offset in a mapping

HUGE_PAGE = 2 * MIB

_FAILED = (1 << 64) - 1  # what mmap returns
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_PRIVATE = mmap.MAP_PRIVATE | libc.MAP_NORESERVE
_ANONYMOUS = _PRIVATE | mmap.MAP_ANONYMOUS
_MODES = {
    "copy_on_write": (_READ_WRITE, _PRIVATE),
    "read_only": (mmap.PROT_READ, _PRIVATE),  # older kernels refuse MAP_SHARED on a sealed memfd
    "shared": (_READ_WRITE, mmap.MAP_SHARED),
}


class MappedSegment(Finalized):
    """A segment at a range of addresses. `np.asarray` of it gives its bytes, and keeps it alive.

    It has no `close`: nothing can unmap the memory under a live tensor.
    """

    mode: Mode = "read_only"
    hold: Hold | None = None
    segment = 0  # its number in the version that `hold` leases
    # True for a DataLoader's slots. Their bytes are overwritten once this process lets go, so a
    # tensor in one must be sent to another process as a copy, and not as a handle.
    reused = False

    def __init__(self, size: int) -> None:
        """Reserve empty addresses. `map` then puts a segment there.

        With two steps, the finalizer is in place before any segment is mapped, so an interrupt
        can leak only addresses and never memory.
        """
        self.size = size
        # The kernel maps huge pages only at aligned addresses, so take enough to align the start.
        slack = HUGE_PAGE if size >= HUGE_PAGE else 0
        base = self._mmap(0, size + slack, libc.PROT_NONE, _ANONYMOUS)
        self._clean_up: list[Step] = [partial(libc.munmap, base, size + slack)]
        self.finalize_with(self._clean_up)
        self.address = base + (-base % HUGE_PAGE if slack else 0)

    @classmethod
    def of(cls, fd: int, size: int, mode: Mode) -> Self:
        """A new mapping of a segment. A small one may lie anywhere, which saves a system call."""
        if size < HUGE_PAGE:
            mapping = cls.__new__(cls)
            addresses: list[int] = []
            unmap = map(libc.holding_gil.munmap, addresses, (size,))
            mapping._clean_up = [partial(deque, unmap, 0)]
            mapping.finalize_with(mapping._clean_up)
            # One call into C maps it and tells the finalizer, so no interrupt can come between.
            addresses.extend(starmap(libc.holding_gil.mmap, [(0, size, *_MODES[mode], fd, 0)]))
            if addresses[0] != _FAILED:
                mapping.address = addresses[0]
                mapping.size = size
                mapping.mode = mode
                return mapping
        mapping = cls(size)  # after a failure too, since this way raises with the cause
        mapping.map(fd, mode)
        return mapping

    def map(self, fd: int, mode: Mode, *, as_shared: bool = False) -> None:
        """Put a segment at these addresses, atomically replacing what was there."""
        protection, flags = _MODES[mode]
        if as_shared:
            flags = mmap.MAP_SHARED
        self._mmap(self.address, self.size, protection, flags | libc.MAP_FIXED, fd)
        self.mode = mode

    def clear(self) -> None:
        """Let go of the segment, but keep the addresses readable, as zeros.

        A debugger or a test runner that prints a leftover array would otherwise crash.
        """
        self._mmap(self.address, self.size, mmap.PROT_READ, _ANONYMOUS | libc.MAP_FIXED)

    def set_hold(self, hold: Hold, segment: int) -> None:
        """Make the lease last as long as this mapping, which is that segment of its version."""
        self.hold = hold
        self.segment = segment
        _unfiled.add(weakref.ref(self, _unfiled.discard))

    def part_at(self, address: int) -> "MappedSegment | None":
        """What keeps the lease on the bytes at this address."""
        return self

    def _let_be_found(self) -> None:
        """File this mapping for `find`. The comment on `_leased` tells how."""
        step = max(1 << (self.size.bit_length() - 1), mmap.PAGESIZE)
        _steps.add(step)
        reference = weakref.ref(self)
        for mark in range(self.address + -self.address % step, self.address + self.size, step):
            # A mark must go before the munmap, after which another mapping may have its address.
            self._clean_up.insert(0, partial(_leased.pop, mark, None))
            _leased[mark] = reference

    def _mmap(self, address: int, size: int, protection: int, flags: int, fd: int = -1) -> int:
        try:
            return libc.mmap(address, size, protection, flags, fd)
        except OSError as error:
            raise OutOfSpaceError(
                f"cannot map {format_size(self.size)}: {error.strerror}; check 'ulimit -v', "
                "vm.max_map_count and vm.overcommit_memory"
            ) from None

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return array_interface(self.address, self.size)

    def private_changes(self, offset: int, nbytes: int) -> Patch:
        """The pages of a range that this process has written to, which no other process sees."""
        if self.mode != "copy_on_write":
            return []
        patch = []
        stop = offset + nbytes
        for first, last in private_pages(self.address + offset, nbytes):
            start = max(first - self.address, offset)
            length = min(last - self.address, stop) - start
            patch.append((start, libc.read(self.address + start, length)))
        return patch

    def apply(self, patch: Patch) -> None:
        """Make the changes that `private_changes` found in another process."""
        for offset, data in patch:
            libc.memmove(self.address + offset, data, len(data))


class PackedSegment(MappedSegment):
    """A segment that several entries lie in. Each has a `Window` on it, which keeps its lease."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.windows: dict[int, weakref.ref[Window]] = {}  # by offset
        self._offsets: list[int] = []
        self._let_be_found()

    def part_at(self, address: int) -> MappedSegment | None:
        if len(self._offsets) < len(self.windows):
            self._offsets = sorted(self.windows)
        index = bisect.bisect_right(self._offsets, address - self.address)
        return self.windows[self._offsets[index - 1]]() if index else None


class Window(MappedSegment):
    """One entry's part of a `PackedSegment`, with that entry's lease.

    Its `address` and `size` are those of the whole segment, but `np.asarray` gives only its part.
    It maps nothing itself, and so it does not call the base class's `__init__`.
    """

    def __init__(self, whole: PackedSegment, offset: int, size: int, hold: Hold) -> None:
        self._whole = whole
        self.mode = whole.mode
        self.hold = hold
        self.address = whole.address
        self.size = whole.size
        self._part = (whole.address + offset, size)
        whole.windows[offset] = weakref.ref(self)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return array_interface(*self._part)


# A leased mapping's *step* is its size, rounded down to a power of two. It is filed under each
# multiple of its step that it contains, which is one or two addresses. So `find` tries just the two
# nearest multiples for each step in use, however many mappings there are. A sorted list would need
# a lock, which a finalizer cannot take. Most mappings die before anyone looks for one, so a mapping
# waits in `_unfiled` until then.
_unfiled: set[weakref.ref[MappedSegment]] = set()
_leased: dict[int, weakref.ref[MappedSegment]] = {}
_steps: set[int] = set()


def _file_all() -> None:
    for reference in _unfiled.copy():
        found = reference()
        if found:
            found._let_be_found()
        _unfiled.discard(reference)  # only now, or another thread could miss it in both places


def clear_all_of(hold: Hold) -> None:
    """For a `get` that has failed. A traceback may keep its mappings, and so its lease, alive."""
    _file_all()
    for reference in _leased.copy().values():
        found = reference()
        if found and found.hold is hold:
            found.clear()


def find(address: int) -> MappedSegment | None:
    """The leased mapping that contains an address."""
    if _unfiled:
        _file_all()
    for step in _steps.copy():
        below = address - address % step
        for mark in (below, below + step):
            reference = _leased.get(mark)
            found = reference and reference()
            if found and 0 <= address - found.address < found.size:
                return found.part_at(address)
    return None
