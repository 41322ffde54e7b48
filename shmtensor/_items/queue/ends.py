"""One process's two ends of a queue. `queue_layout` describes what they share with the others.

No method here waits for an item or for room, and no process waits without end for another's lock.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time

import numpy as np

from shmtensor._items import arena_layout, items, janitor, slots
from shmtensor._items.arena_layout import ID_IN_NOTE
from shmtensor._items.queue import queue_layout
from shmtensor._items.queue.queue_layout import (
    IS_AWAITED,
    MAX_BYTES,
    MAXSIZE,
    NOTE,
    RING,
    SENT,
    TOTALS,
)
from shmtensor._os import locks, unpatched
from shmtensor._segments.mapping import MappedSegment
from shmtensor._session.holds import Grant
from shmtensor._tree.leaves import Buffer
from shmtensor.errors import NotFoundError, OutOfSpaceError

_PATIENCE = 0.5  # seconds that we wait for a producer that has the turn
_PAUSE = 0.0001  # seconds between two tries for the turn


class Shared:
    """The queue's own segments, for as long as this process has it open."""

    def __init__(self, grant: Grant) -> None:
        self.hold = grant.hold
        self.file, self.notes, self.bell = grant.handles
        mapping = MappedSegment(queue_layout.HEADER_SIZE)
        with locks.reopen(self.file.fd) as own:  # the mapping keeps the lock
            locks.try_lock(own.fd, queue_layout.PRESENT, shared=True)
            mapping.map(own.fd, "shared")
        self.header = np.asarray(mapping).data.cast("Q")
        for pipe in (self.notes, self.bell):
            os.set_blocking(pipe.fd, False)

    @property
    def is_bounded(self) -> bool:
        return bool(self.header[MAXSIZE] or self.header[MAX_BYTES])

    def has_room(self, item: items.Item | None = None) -> bool:
        """Whether the limits allow this item, or with None the smallest one."""
        header = self.header
        depth = queue_layout.depth(self.notes.fd)
        if depth >= (header[MAXSIZE] or queue_layout.MAX_ITEMS):
            return False
        if not (depth and header[MAX_BYTES]):
            return True
        queued = self._total(header[SENT]) - self._total(max(header[SENT] - depth, 0))
        return queued + (item.nbytes if item else 1) <= header[MAX_BYTES]

    def count(self, nbytes: int) -> None:
        """Note the size of the item that is sent next."""
        sent = self.header[SENT]
        self.header[TOTALS + (sent + 1) % RING] = self._total(sent) + nbytes
        self.header[SENT] = sent + 1

    def _total(self, sent: int) -> int:
        """The bytes of the first `sent` items that were ever sent."""
        return self.header[TOTALS + sent % RING]

    def write(self, note: bytes) -> bool:
        """Returns False if the pipe is full and cannot grow.

        A pipe starts small, since Linux limits the size of all of a user's pipes together.
        """
        while True:
            try:
                return bool(os.write(self.notes.fd, note))
            except BlockingIOError:
                size = 2 * fcntl.fcntl(self.notes.fd, fcntl.F_GETPIPE_SZ)
            if size > queue_layout.MAX_ITEMS * NOTE:
                return False
            try:
                fcntl.fcntl(self.notes.fd, fcntl.F_SETPIPE_SZ, size)
            except OSError:
                return False

    def ring(self) -> None:
        """Tell waiting producers that there may be room."""
        self.header[IS_AWAITED] = 0
        with contextlib.suppress(BlockingIOError):
            os.write(self.bell.fd, b"\0")

    def pass_ring_on(self) -> None:
        """After a wait: other producers may be waiting for the ring that we have used up."""
        self.header[IS_AWAITED] = 1
        if self.has_room():
            self.ring()

    def ask_for_ring(self) -> None:
        """Look for room once more after this, and only then wait for the bell."""
        with contextlib.suppress(BlockingIOError):
            os.read(self.bell.fd, 4096)
        self.header[IS_AWAITED] = 1


class Outbox:
    """A producer's end: its slots, and its turn at the limits."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._file = locks.reopen(shared.file.fd)
        self.pool = slots.Pool(shared.hold.connection, shared.hold.version_id)
        # A lock on the file does not keep our own threads apart. A signal handler may put too.
        self._lock = unpatched.RLock()
        self._is_patient = True

    def copy(self, item: items.Item) -> slots.Slot:
        """Put the item in a slot. This may have to ask the daemon for an arena."""
        try:
            slot = self.pool.take(item.size)
        except OutOfSpaceError as error:
            raise OutOfSpaceError(
                f"no room for another item: {error}; or give the queue a max_bytes, or keep fewer "
                "of its items"
            ) from None
        janitor.watch(self)
        item.write(slot.view, slot.address)
        return slot

    def send(self, slot: slots.Slot, item: items.Item) -> bool:
        """Queue the item in this slot, if there is room."""
        if not self._shared.is_bounded:
            return self._write(slot)
        with self._lock:
            try:
                self._take_turn()
                if not self._shared.has_room(item):
                    return False
                if self._shared.header[MAX_BYTES]:
                    self._shared.count(item.nbytes)
                return self._write(slot)
            finally:
                locks.unlock(self._file.fd, queue_layout.TURN)

    def _take_turn(self) -> None:
        """If the producer that has the turn is stopped, go on without it.

        The queue can then pass its limits, by one item for each producer.
        """
        deadline = 0.0
        while not locks.try_lock(self._file.fd, queue_layout.TURN):
            deadline = deadline or time.monotonic() + _PATIENCE
            if not self._is_patient or time.monotonic() > deadline:
                self._is_patient = False
                return
            unpatched.sleep(_PAUSE)
        self._is_patient = True

    def _write(self, slot: slots.Slot) -> bool:
        # The mark comes first, or it could overwrite that of a consumer who has read the note.
        slot.mark(arena_layout.QUEUED)
        note = slot.arena.key + slot.number.to_bytes(NOTE - ID_IN_NOTE)
        is_sent = self._shared.write(note)
        if not is_sent:
            slot.mark(arena_layout.FREE)
        return is_sent

    def tidy(self, now: float) -> bool:
        """For the janitor: take back the slots of the dead, and give up arenas that are idle."""
        shared = self._shared
        arenas = self.pool.arenas
        for arena in [*arenas]:
            arena.free_abandoned(lambda: queue_layout.is_drained(shared.file.fd, shared.notes.fd))
            is_idle = now - arena.last_used > slots.IDLE and not any(arena.marks())
            # The daemon keeps an arena that we give up for as long as it has a queued item.
            if (is_idle or arena.flags[arena_layout.RETIRED]) and not arena.uses:
                arenas.remove(arena)
        return bool(arenas)


class Inbox:
    """A consumer's end: it reads notes, and opens the slots that they name."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._file = locks.reopen(shared.file.fd)
        self._receiver = slots.Receiver(shared.hold.connection, forgets=True)
        self._prefix = shared.hold.version_id[: -2 * ID_IN_NOTE]
        self._lock = unpatched.Lock()
        # A note that we have read, whose arena we have yet to claim. If the daemon is away, or
        # Ctrl-C comes, the note stays here for the next `take`.
        self.notes: list[bytes] = []

    def take(self) -> Buffer | None:
        """The next item's bytes. If its arena is new to us, this asks the daemon."""
        with self._lock:
            try:
                if not self.notes:
                    locks.try_lock(self._file.fd, queue_layout.TAKING, shared=True)
                    self._read()
                return self._open(self.notes[0]) if self.notes else None
            finally:
                if not self.notes:
                    locks.unlock(self._file.fd, queue_layout.TAKING)

    def _read(self) -> None:
        try:
            # One call into C, so that Ctrl-C cannot come between reading the note and keeping it.
            self.notes.extend(map(os.read, [self._shared.notes.fd], [NOTE]))
        except BlockingIOError:
            return
        if self._shared.header[IS_AWAITED]:
            self._shared.ring()

    def _open(self, note: bytes) -> Buffer:
        try:
            arena = self._receiver.claim(self._prefix + note[:ID_IN_NOTE].hex())
        except NotFoundError:
            self.notes.clear()
            raise NotFoundError(
                "an item is lost, since the daemon was stopped; open the queue again"
            ) from None
        self.notes.clear()
        return self._receiver.open(arena, int.from_bytes(note[ID_IN_NOTE:]))
