"""Slots: reusable places for a batch, which a worker fills and the trainer reads.

An *arena* is one segment of equal slots, owned by the daemon as an unnamed version. It begins
with flags, through which the two sides take turns without a message:

- The worker sets a slot's *busy* byte to use it. The trainer clears it when the last view dies.
- The trainer sets CLAIMED once it has a lease of its own, and the worker may then drop the arena.
- The trainer sets RETIRED if it forks with a view alive, since the child keeps that view too.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from shmtensor._entries.draft import Draft
from shmtensor._entries.terms import terms_of
from shmtensor._os.finalizer import Finalized
from shmtensor._os.memory import array_interface
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._segments.mapping import HUGE_PAGE, Mapping
from shmtensor._session import forks
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Hold, Ticket
from shmtensor._tree.devices import aligned
from shmtensor._tree.leaves import Buffer
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor._wire.commands import GetStats
from shmtensor.errors import DaemonUnavailableError, OutOfSpaceError
from shmtensor.sizes import MIB

_CLAIMED, _RETIRED, _BUSY = 0, 1, 2  # offsets of the flags
_MIN_SLOT = 4096
_RECENT_BATCHES = 32  # the largest of which sets the size of a slot
_IDLE_BATCHES = 64  # after which a worker gives up an arena that it has not needed
_MAX_RESTARTS = 8  # of the daemon while we make one arena; our request may be what crashes it


class Address(NamedTuple):
    """Where a batch is."""

    arena: str
    slot: int
    offset: int
    size: int


class Use(Finalized):
    """One batch's time in a slot. Every view of the batch keeps this alive."""

    def __init__(self, mapping: Mapping, address: Address) -> None:
        self.mapping = mapping
        self.__array_interface__ = array_interface(mapping.address + address.offset, address.size)


def _map(handle_fd: int, size: int, hold: Hold) -> Mapping:
    mapping = Mapping(size)
    mapping.map(handle_fd, "shared")
    mapping.keep_leased(hold, 0)
    mapping.reused = True
    return mapping


def _flags(mapping: Mapping) -> memoryview:
    return np.asarray(mapping).data


class _Arena:
    def __init__(self, connection: Connection, slot_size: int, count: int) -> None:
        self.slot_size, self.count, self.start = slot_size, count, aligned(_BUSY + count)
        size = self.start + slot_size * count
        size += -size % HUGE_PAGE if size > 8 * HUGE_PAGE else 0
        metadata = {"purpose": "DataLoader batches", "slots": count}
        # Never `file_system`: /dev/shm is often tiny in a container.
        terms = terms_of(None, metadata, "file_descriptor", may_be_unnamed=True)
        with Draft(connection, terms).begin(writable=True) as draft:
            (writer,) = draft.allocate([size])
            writer.fill()
            writer.seal(writable=True)
            manifest = Manifest.of_views(0, [Layout.contiguous("uint8", [size])])
            manifest.place(0, manifest.add_storage(0, 0, size), 0)
            self.mapping = _map(writer.handle.fd, size, draft.hold)
            draft.commit(manifest, keep=True)
        self.id, self.flags = draft.hold.id, _flags(self.mapping)
        self.last_used = 0
        # A collate_fn may keep a view of a batch, and then its slot is not free either.
        self.uses: weakref.WeakValueDictionary[int, Use] = weakref.WeakValueDictionary()

    def busy(self) -> bytes:
        return bytes(self.flags[_BUSY : _BUSY + self.count])

    def free_slot(self) -> int | None:
        busy, slot = self.busy(), -1
        while (slot := busy.find(0, slot + 1)) >= 0:
            if slot not in self.uses:
                # Read the flag after the busy bytes. The trainer sets it before it forks, so if a
                # child of the trainer cleared this byte, we are sure to see the flag.
                return None if self.flags[_RETIRED] else slot
        return None


@dataclass
class Slot:
    address: Address
    base: int
    buffer: Buffer
    arena: _Arena

    def hand_over(self) -> None:
        self.arena.flags[_BUSY + self.address.slot] = 1


class Pool:
    """A worker's side. It never waits for a slot, so keeping every batch cannot deadlock."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._arenas: list[_Arena] = []
        self._recent: deque[int] = deque(maxlen=_RECENT_BATCHES)
        self._clock = 0
        self.dropped: list[str] = []  # arenas that the trainer has yet to hear of

    def take(self, nbytes: int) -> Slot:
        """A free slot of at least this size. It stays free unless it is handed over."""
        self._clock += 1
        size = max(nbytes, *self._recent, _MIN_SLOT)
        # Round up, by at most an eighth, so that a slightly larger batch fits the same slots.
        size += -size % (1 << (size.bit_length() - 4))
        for arena in [arena for arena in self._arenas if self._is_spent(arena, size)]:
            self._arenas.remove(arena)
            self.dropped.append(arena.id)
        for arena in self._arenas:
            if size <= arena.slot_size <= 2 * size and (slot := arena.free_slot()) is not None:
                return self._open(arena, slot)
        self._arenas.append(self._new_arena(size))
        return self._open(self._arenas[-1], 0)

    def take_like_the_last(self) -> Slot | None:
        """A slot as large as recent batches needed, or None if there were none or there is no room.

        The batch does not exist yet and may need less, so a lack of room is not yet an error.
        """
        try:
            return self.take(0) if self._recent else None
        except OutOfSpaceError:
            self._recent.clear()
            return None

    def expect(self, nbytes: int) -> None:
        """A batch has taken this much, so the next may."""
        self._recent.append(nbytes)

    def _is_spent(self, arena: _Arena, size: int) -> bool:
        if arena.flags[_RETIRED] or not size <= arena.slot_size <= 2 * size:
            return bool(arena.flags[_CLAIMED]) or not any(arena.busy())
        return self._clock - arena.last_used > _IDLE_BATCHES and 1 not in arena.busy()

    def _new_arena(self, size: int) -> _Arena:
        # A new arena has a quarter as many slots as all the others together. So a trainer that
        # keeps n batches needs only about log(n) fds and mappings.
        alike = sum(arena.count for arena in self._arenas if arena.slot_size >= size)
        try:
            make = partial(_Arena, self._connection, size, max(1, alike // 4, min(8, MIB // size)))
            for _ in range(_MAX_RESTARTS):
                try:
                    return make()
                except DaemonUnavailableError:  # a restart loses an unfinished version
                    self._connection.call(GetStats())  # raises, unless a daemon is back
            return make()
        except OutOfSpaceError as error:
            raise OutOfSpaceError(
                f"no room for another batch: {error}; or keep fewer batches, clone() the parts "
                "that you keep, or lower prefetch_factor"
            ) from None

    def _open(self, arena: _Arena, slot: int) -> Slot:
        address = Address(arena.id, slot, arena.start + slot * arena.slot_size, arena.slot_size)
        use = arena.uses[slot] = Use(arena.mapping, address)
        arena.last_used = self._clock
        return Slot(address, arena.mapping.address + address.offset, np.asarray(use), arena)


class Receiver:
    """The trainer's side. It keeps its workers' arenas mapped between batches."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._mappings: dict[str, Mapping] = {}
        _receivers.add(self)

    def open(self, address: Address, dropped: Sequence[str]) -> Buffer:
        """The slot's bytes. The slot is the worker's again when the last view of them dies."""
        for arena in dropped:
            self._mappings.pop(arena, None)
        if (mapping := self._mappings.get(address.arena)) is None:
            hold, grant, handles = Ticket(self._connection, address.arena).claim(0)
            mapping = _map(handles[0].fd, grant.sizes[0], hold)
            self._mappings[address.arena] = mapping
        flags, use = _flags(mapping), Use(mapping, address)
        flags[_CLAIMED] = 1
        with forks.lock:
            _in_use.add(use)
            use.finalize_with([partial(flags.__setitem__, _BUSY + address.slot, 0)])
        return np.asarray(use)


_receivers: WeakRegistry[Receiver] = WeakRegistry()
_in_use: WeakRegistry[Use] = WeakRegistry()


@forks.before
def _retire_arenas_in_use() -> None:
    for use in _in_use:
        _flags(use.mapping)[_RETIRED] = 1


@forks.in_child
def _unmap_arenas() -> None:
    """Otherwise the child would keep every arena's memory, with no lease to show for it."""
    for receiver in _receivers:
        receiver._mappings.clear()
