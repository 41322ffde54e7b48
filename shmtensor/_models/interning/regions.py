"""An entry as this process maps it for interned storages, and letting go of it again."""

import ctypes
import mmap
import os
import resource
import time
import weakref
from functools import partial
from typing import Any, Self

from shmtensor._models.interning import pause
from shmtensor._os import libc, memory
from shmtensor._os.finalizer import Finalized, Step
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._segments.mapping import MappedSegment
from shmtensor._units import MIB

_CHUNK = 32 * MIB  # that is made private at a time
_FIRST_REST = 60.0


class EntryRegion:
    """A copy-on-write mapping of an entry's segment. Once it has no hold, it is private memory."""

    def __init__(self, mapping: MappedSegment, tolerance: float) -> None:
        """`tolerance` is the share of the bytes taken that may go unused, with the lease kept."""
        self.mapping = mapping
        self.address = mapping.address
        self.size = mapping.size
        self.parts: WeakRegistry[RegionPart] = WeakRegistry()
        self.gaps: list[tuple[int, int]] = []  # the start and end of what others may be using
        self.taken = 0  # the bytes of the storages that have moved here
        self.dropped: list[int] = []  # the size of each of those that has died or left since
        self._tolerance = tolerance
        self._written = 0  # the bytes that were written to, at the last count
        self._counted_at = (0, 0)
        self._rest = 0.0  # seconds to leave other threads alone, after they did not pause
        self._rests_until = 0.0
        _regions.add(self)

    @classmethod
    def of_file(cls, fd: int, size: int) -> Self:
        mapping = MappedSegment(size)
        mapping.map(fd, "copy_on_write")
        return cls(mapping, tolerance=0.5)

    def let_go_if_unused(self) -> bool:
        if self.mapping.hold and time.monotonic() >= self._rests_until and self._is_unused():
            try:
                self._let_go()
                return True
            except pause.BusyError:
                self._rest = max(2 * self._rest, _FIRST_REST)
                self._rests_until = time.monotonic() + self._rest
        return False

    def _is_unused(self) -> bool:
        """Whether too much of what this process took is overwritten or dropped."""
        allowed = self.taken * self._tolerance - sum(self.dropped)
        pid, faults = _page_faults()
        # Each page that is written to costs a fault, so few faults spare us the count.
        at_most = self._written + (faults - self._counted_at[1]) * mmap.PAGESIZE
        if pid != self._counted_at[0] or at_most > allowed:
            self._counted_at = (pid, faults)
            self._written = memory.private_bytes(self.address, self.size)
        return self._written > allowed

    def _let_go(self) -> None:
        """Put private pages with the same values at the same addresses, and end the lease."""
        used = [(each.address, each.address + each.nbytes) for each in self.parts] + self.gaps
        scratch = ctypes.create_string_buffer(min(_CHUNK, self.size))
        calls = libc.holding_gil
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | libc.MAP_FIXED | libc.MAP_NORESERVE
        steps: list[Step] = []
        for low in range(self.address, self.address + self.size, _CHUNK):
            high = min(low + _CHUNK, self.address + self.size)
            back: list[Step] = []
            for first, last in used:
                start = max(first, low)
                nbytes = min(last, high) - start
                if nbytes > 0:
                    saved = ctypes.addressof(scratch) + start - low
                    steps.append(partial(calls.memmove, saved, start, nbytes))
                    back.append(partial(calls.memmove, start, saved, nbytes))
            replace = partial(calls.mmap, low, high - low, protection, flags, -1, 0)
            steps.append(pause.when([pause.returns(replace, low)], back))
        hold = self.mapping.hold  # so that its end, which is Python, comes after the pause
        pause.run([*steps, partial(setattr, self.mapping, "hold", None)])
        del hold


class RegionPart(Finalized):
    """One storage's part of a region. `np.asarray` of it gives its bytes, and keeps it alive."""

    def __init__(self, region: EntryRegion, offset: int, nbytes: int) -> None:
        self.region = region
        self.address = region.address + offset
        self.nbytes = nbytes
        self.storage: int | None = None
        pages = memory.whole_pages(self.address, nbytes)
        # The region outlives a storage, and would keep the pages that were written through it.
        self._clean_up: list[Step] = [partial(libc.madvise, *pages, mmap.MADV_DONTNEED)]
        self.finalize_with(self._clean_up)
        region.parts.add(self)
        _parts[self.address] = self

    def lend_to(self, storage: int) -> None:
        """Note that the storage with this identity has moved here."""
        self.storage = storage
        self.region.taken += self.nbytes
        self._clean_up.append(partial(self.region.dropped.append, self.nbytes))

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return memory.array_interface(self.address, self.nbytes)


_regions: WeakRegistry[EntryRegion] = WeakRegistry()
_parts: weakref.WeakValueDictionary[int, RegionPart] = weakref.WeakValueDictionary()


def is_lent_to(address: int, storage: int) -> bool:
    """Whether `intern` has given the memory at this address to the storage with this identity."""
    part = _parts.get(address)
    return part is not None and part.storage == storage


def let_go_of_overwritten() -> bool:
    """As `let_go_if_overwritten`, for a caller that has the turn."""
    results = [region.let_go_if_unused() for region in _regions]
    return any(results)


def _page_faults() -> tuple[int, int]:
    """This process and its count of them, which starts anew in a forked child."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return os.getpid(), usage.ru_minflt + usage.ru_majflt
