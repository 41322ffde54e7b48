"""An entry as this process maps it for interned storages, and letting go of it again."""

import contextlib
import ctypes
import mmap
import os
import resource
import weakref
from functools import partial
from typing import Any

from shmtensor._models.interning import pause
from shmtensor._os import libc, memory
from shmtensor._os.finalizer import Finalized, Step
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._segments.mapping import MappedSegment
from shmtensor._units import MIB

_CHUNK = 32 * MIB  # that is made private at a time


class Region(MappedSegment):
    """A copy-on-write mapping of an entry's one segment. With no `hold`, it is private memory."""

    def __init__(self, fd: int, size: int) -> None:
        super().__init__(size)
        self.map(fd, "copy_on_write")
        self.pieces: WeakRegistry[Piece] = WeakRegistry()
        self.taken = 0  # the bytes of the storages that have moved here
        self.dropped: list[int] = []  # the size of each of those that has died or left since
        self._written = 0  # the bytes that were written to, at the last count
        self._counted_at = _page_faults()
        _regions.add(self)

    def is_mostly_unused(self) -> bool:
        """Whether more than half of what this process took is overwritten or dropped."""
        allowed = self.taken // 2 - sum(self.dropped)
        pid, faults = _page_faults()
        # Each page that is written to costs a fault, so few faults spare us the count.
        at_most = self._written + (faults - self._counted_at[1]) * mmap.PAGESIZE
        if pid != self._counted_at[0] or at_most > allowed:
            self._counted_at = (pid, faults)
            self._written = memory.private_bytes(self.address, self.size)
        return self._written > allowed

    def let_go(self) -> None:
        """Put private pages with the same values at the same addresses, and end the lease."""
        pieces = list(self.pieces)
        scratch = ctypes.create_string_buffer(min(_CHUNK, self.size))
        calls = libc.holding_gil
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | libc.MAP_FIXED | libc.MAP_NORESERVE
        steps: list[Step] = []
        for low in range(self.address, self.address + self.size, _CHUNK):
            high = min(low + _CHUNK, self.address + self.size)
            back: list[Step] = []
            for piece in pieces:
                start = max(piece.address, low)
                nbytes = min(piece.address + piece.nbytes, high) - start
                if nbytes > 0:
                    saved = ctypes.addressof(scratch) + start - low
                    steps.append(partial(calls.memmove, saved, start, nbytes))
                    back.append(partial(calls.memmove, start, saved, nbytes))
            replace = partial(calls.mmap, low, high - low, protection, flags, -1, 0)
            steps.append(pause.when([pause.returns(replace, low)], back))
        hold = self.hold  # so that its end, which is Python, comes after the pause
        pause.run([*steps, partial(setattr, self, "hold", None)])
        del hold


class Piece(Finalized):
    """One storage's part of a region. `np.asarray` of it gives its bytes, and keeps it alive."""

    def __init__(self, region: Region, offset: int, nbytes: int) -> None:
        self.region = region
        self.address = region.address + offset
        self.nbytes = nbytes
        self.storage: int | None = None
        pages = memory.whole_pages(self.address, nbytes)
        # The region outlives a storage, and would keep the pages that were written through it.
        self._clean_up: list[Step] = [partial(libc.madvise, *pages, mmap.MADV_DONTNEED)]
        self.finalize_with(self._clean_up)
        region.pieces.add(self)
        _pieces[self.address] = self

    def lend_to(self, storage: int) -> None:
        """Note that the storage with this identity has moved here."""
        self.storage = storage
        self.region.taken += self.nbytes
        self._clean_up.append(partial(self.region.dropped.append, self.nbytes))

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return memory.array_interface(self.address, self.nbytes)


_regions: WeakRegistry[Region] = WeakRegistry()
_pieces: weakref.WeakValueDictionary[int, Piece] = weakref.WeakValueDictionary()


def is_lent_to(address: int, storage: int) -> bool:
    """Whether `intern` has given the memory at this address to the storage with this identity."""
    piece = _pieces.get(address)
    return piece is not None and piece.storage == storage


def let_go_of_overwritten() -> bool:
    """As `let_go_if_overwritten`, for a caller that has the turn."""
    has_let_go = False
    for region in list(_regions):
        if region.hold and region.is_mostly_unused():
            with contextlib.suppress(pause.BusyError):
                region.let_go()
                has_let_go = True
    return has_let_go


def _page_faults() -> tuple[int, int]:
    """This process and its count of them, which starts anew in a forked child."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return os.getpid(), usage.ru_minflt + usage.ru_majflt
