"""The steps that read, compare and exchange a storage's memory, each for use in a pause."""

import contextlib
import ctypes
import mmap
import operator
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from shmtensor._frameworks.torch import private, storage_fields, storages
from shmtensor._models.interning import pause
from shmtensor._models.interning.finding import Used
from shmtensor._models.interning.regions import EntryRegion, RegionPart
from shmtensor._os import libc, memory
from shmtensor._os.finalizer import Step
from shmtensor._segments.mapping import HUGE_PAGE, MappedSegment
from shmtensor._tree.devices import ALIGNMENT
from shmtensor._tree.manifest import Manifest
from shmtensor._units import MIB

SAMPLE = 64  # bytes from each of a storage's start, middle and end
_CHUNK = 32 * MIB

_calls = libc.holding_gil
_retired: list[object] = []  # old memory that an operation may still be using


class Move:
    """A storage that is to move, as it was when we decided so."""

    def __init__(self, used: Used) -> None:
        self.used = used
        self.start_from(used.storage)
        self.sample = ctypes.create_string_buffer(3 * SAMPLE)
        self.is_done = False
        # A kernel's rounding may depend on alignment, so the new address is to have the old one's.
        self.padding = self.address % ALIGNMENT
        self.is_in_a_file = False  # whose mapping may outlive the storage

    def start_from(self, storage: UntypedStorage) -> None:
        self.storage = storage
        self.address: int = storage.data_ptr()
        self.nbytes: int = storage.nbytes()
        self.is_resizable: bool = storage.resizable()
        self._shows_arrays = self.is_resizable
        self.count_users()

    def count_users(self) -> None:
        self._users = private.user_counter(self.storage)()

    @property
    def has_unseen_users(self) -> bool:
        """Whether it had more tensors, at the last count, than those that we know."""
        return self._users > len(self.used.tensors) + 1  # the storage's own object counts too

    @contextlib.contextmanager
    def noticing_arrays(self) -> Iterator[None]:
        """Inside, the storage is resizable until NumPy views it, even if it was not before."""
        storage = self.storage
        if self.is_resizable:
            yield
            return
        try:
            storage_fields.make_resizable(storage)
            self._shows_arrays = storage.resizable()
            yield
        finally:
            storage_fields.make_fixed(storage)

    def is_in_place(self) -> Step:
        """A condition: no other thread has resized the storage, or moved it to shared memory."""
        has_address = pause.returns(self.storage.data_ptr, self.address)
        return pause.all_of([has_address, pause.returns(self.storage.nbytes, self.nbytes)])

    def has_no_new_viewer(self) -> Step:
        """A condition: nothing can have taken the memory's address since we looked."""
        if self._shows_arrays and private.can_swap_memory():
            return self.storage.resizable
        return pause.feeding(partial(operator.ge, self._users), private.user_counter(self.storage))

    def equals(self, address: int) -> Step:
        """A condition: every byte is the same as at that address."""
        compare = partial(_calls.memcmp, self.address, address, self.nbytes)
        return pause.all_of([self.is_in_place(), pause.returns(compare, 0)])

    def take_sample(self) -> Step:
        size = min(SAMPLE, self.nbytes)
        last = self.nbytes - size
        sample = ctypes.addressof(self.sample)
        copies = [
            partial(_calls.memmove, sample + index * SAMPLE, self.address + offset, size)
            for index, offset in enumerate([0, last // 2, last])
        ]
        return pause.when([self.is_in_place()], copies)

    def copy_to(self, address: int) -> Step:
        copy = partial(_calls.memmove, address, self.address, self.nbytes)
        return pause.when([self.is_in_place()], [copy])

    def drain_to(self, segment: int) -> list[Step]:
        """Copy into a segment that has no pages yet, and free each part as soon as it is copied.

        The storage is ruined unless it is exchanged in the same pause.
        """
        steps: list[Step] = []
        for offset in range(0, self.nbytes, _CHUNK):
            size = min(_CHUNK, self.nbytes - offset)
            target = segment + offset
            source = self.address + offset
            # MADV_COLLAPSE gives a huge page only to a range that has a page already.
            starts = range(target + self.padding, target + size, HUGE_PAGE)
            steps += [partial(_calls.memset, start, 0, 1) for start in starts]
            steps.append(partial(_calls.madvise, target, size, libc.MADV_COLLAPSE))
            steps.append(partial(_calls.memmove, target + self.padding, source, size))
            pages = memory.whole_pages(source, size)
            steps.append(partial(_calls.madvise, *pages, mmap.MADV_DONTNEED))
        return steps


class Exchange:
    """A move to one place in a region. After it, this object keeps the old memory alive."""

    def __init__(self, move: Move, region: EntryRegion, offset: int) -> None:
        self.move = move
        self.offset = offset
        self.part = RegionPart(region, offset, move.nbytes)
        self._other = torch.from_numpy(np.asarray(self.part)).untyped_storage()
        self._old_address = move.address
        self._old_storage = move.storage
        self._was_in_a_file = move.is_in_a_file
        self._made: list[bool] = []
        storages.interned.add(region.mapping)
        if move.is_resizable:
            storage_fields.make_resizable(self._other)

    def steps(self) -> list[Step]:
        move = self.move
        if private.can_swap_memory():
            steps = [private.swap_step(move.storage, self._other)]
        else:
            tensors = move.used.tensors.values()
            steps = [private.set_data_step(each, _alike(each, self._other)) for each in tensors]
        return [*steps, partial(self._made.append, True)]

    def finish(self) -> bool:
        """After the pause: note the storage's new state. Returns whether it has moved."""
        if self._made:
            storage = self.move.storage if private.can_swap_memory() else self._other
            self.move.start_from(storage)
            self.move.is_in_a_file = False
            self.part.lend_to(private.identity(storage))
        return bool(self._made)

    def free_written_pages(self) -> None:
        """The other tensors of a mapped file would keep the pages that this one has written."""
        if self._was_in_a_file:
            pages = memory.whole_pages(self._old_address, self.part.nbytes)
            libc.madvise(*pages, mmap.MADV_DONTNEED)

    def carry_late_writes(self, original: MappedSegment) -> None:
        """Repeat in the new memory what has been written to the old since the exchange."""
        for offset in range(0, self.part.nbytes, _CHUNK):
            size = min(_CHUNK, self.part.nbytes - offset)
            old = self._old_address + offset
            first = original.address + self.offset + offset
            if _calls.memcmp(old, first, size):
                late = memory.bytes_at(old, size)
                unwritten = memory.bytes_at(first, size)
                new = memory.bytes_at(self.part.address + offset, size)
                np.copyto(new, late, where=(late != unwritten) & (new == unwritten))
            # These pages are mapped twice, and would count twice in the process's resident size.
            _calls.madvise(*memory.whole_pages(first, size), mmap.MADV_DONTNEED)


def places_by_size(manifest: Manifest, alignment: int) -> dict[int, deque[int]]:
    """The offsets of an entry's aligned storages."""
    places: dict[int, deque[int]] = defaultdict(deque)
    for offset, size in zip(manifest.storage_offsets, manifest.storage_sizes, strict=True):
        if offset % alignment == 0:
            places[size].append(offset)
    return places


def settle(exchanges: list[Exchange], fd: int, size: int) -> None:
    """Keep the old memory until operations that were asleep in the pause have ended."""
    _retired.extend(exchanges)
    original = MappedSegment(size)
    original.map(fd, "read_only")
    try:
        pause.wait_for_sleepers()
    finally:  # the exchange stands even if the threads do not come to rest again
        for exchange in exchanges:
            exchange.carry_late_writes(original)
    _retired.clear()


def _alike(tensor: Tensor, storage: UntypedStorage) -> Tensor:
    """A tensor that views `storage` as this one views its own."""
    with torch.inference_mode(tensor.is_inference()):
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
