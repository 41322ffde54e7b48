"""A producer's end of a queue. Nothing here waits for room, or without end for another's turn."""

import fcntl
import io
import time
from functools import partial

from shmtensor._items.arena_layout import FREE, ID_IN_NOTE, MARKS, QUEUED
from shmtensor._items.messages import Message
from shmtensor._items.queue.queue_layout import (
    IS_DELETED,
    MAX_BYTES,
    MAX_ITEMS,
    MAXSIZE,
    NOTE,
    PRODUCING,
    RING,
    SENT,
    TOTALS,
    TURN,
    WORD_MASK,
)
from shmtensor._items.queue.queue_pool import QueuePool
from shmtensor._items.queue.shared import CUT_OFF, End, Shared
from shmtensor._items.slots import Slot
from shmtensor._os import linux, locks, unpatched

_PATIENCE = 0.5  # seconds that we wait for a producer that has the turn
_PAUSE = 0.0001  # seconds between two tries for the turn
_TRUST = 0.001  # seconds for which we rely on the daemon being there, and on being alone

Sender = list[int]  # stands for one call of `send`, and has its thread's id


class Outbox(End):
    """Its slots, and its turn at the limits."""

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self.pool = QueuePool(shared, partial(_write_note, self._pipe))
        # A lock on the file does not keep our own threads apart. Whoever has the turn is in here.
        self._turns: dict[int, Sender] = {}
        self._is_patient = True
        self._words = self._header.words
        self._trusted_until = 0.0
        self._is_alone = False
        self._most_queued = MAX_ITEMS
        try:
            self._announce()
        except CUT_OFF:
            if not self.is_inherited:
                raise

    def _announce(self) -> None:
        """A producer that has been alone takes no turns. Give it the time to notice us."""
        locks.try_lock(self._locks, PRODUCING, shared=True)
        if locks.is_locked(self._locks, PRODUCING, 1):
            unpatched.sleep(_TRUST)

    def copy(self, message: Message) -> Slot:
        """Put the message in a slot. This may have to ask the daemon for an arena."""
        slot = self.pool.take_free(message.room) or self.pool.take(message.room)
        message.fill(slot)
        return slot

    def send(self, slot: Slot, message: Message) -> bool:
        """Queue the message that lies in this slot, if there is room."""
        words = self._words
        if time.monotonic() > self._trusted_until or words[IS_DELETED]:
            self._look_around()
        if not (words[MAXSIZE] or words[MAX_BYTES]):
            return self._queue(slot, message)
        sender = [unpatched.get_ident()]
        # Not `finally`, which an interrupt could cut short.
        try:
            is_first = self._turns.setdefault(TURN, sender) is sender
            if is_first and self._is_alone and not words[MAX_BYTES]:
                is_sent = self._send_alone(slot, message)
                del self._turns[TURN]
            else:
                is_sent = self._send_in_turn(slot, message, sender)
        except BaseException:
            if not self.is_inherited:
                self._end_turn(sender)
            raise
        return is_sent

    def _look_around(self) -> None:
        """Ask the kernel what a producer in full flow cannot afford to ask for every item."""
        now = time.monotonic()
        self._shared.require_alive()
        self._most_queued = MAX_ITEMS
        # A producer of release 0.1.0 does not announce itself.
        if not self._header.is_old:
            self._is_alone = not locks.is_locked(self._locks, PRODUCING, 1)
        self._trusted_until = now + _TRUST

    def _send_alone(self, slot: Slot, message: Message) -> bool:
        """With no other producer, the queue holds at most what it held and what we have added."""
        maxsize = self._words[MAXSIZE]
        if self._most_queued >= maxsize:
            self._most_queued = self._shared.backlog()
            if self._most_queued >= maxsize:
                return False
        self._most_queued += 1
        return self._queue(slot, message)

    def _send_in_turn(self, slot: Slot, message: Message, sender: Sender) -> bool:
        self._wait_for_turn(sender)
        nbytes = message.nbytes if self._words[MAX_BYTES] else 0
        is_sent = self._shared.has_room(nbytes)
        if is_sent:
            if nbytes:
                self._count(nbytes)
            is_sent = self._queue(slot, message)
        if self._is_alone and not nbytes:  # `_most_queued` has missed this item
            self._trusted_until = 0
        self._end_turn(sender)
        return is_sent

    def _wait_for_turn(self, sender: Sender) -> None:
        """If the producer that has the turn is stopped, or is the one we interrupted, go on.

        The queue can then pass its limits, by one item for each producer.
        """
        deadline = time.monotonic() + _PATIENCE
        while True:
            first = self._turns.setdefault(TURN, sender)
            if first is sender and locks.try_lock(self._locks, TURN):
                self._is_patient = True
                return
            if first is not sender and first == sender:  # our own thread
                return
            if not self._is_patient or time.monotonic() > deadline:
                self._is_patient = False
                return
            unpatched.sleep(_PAUSE)

    def _end_turn(self, sender: Sender) -> None:
        if self._turns.get(TURN) is sender:
            locks.unlock(self._locks, TURN)
            del self._turns[TURN]

    def _count(self, nbytes: int) -> None:
        """Note the size of the item that is sent next."""
        words = self._words
        sent = words[SENT]
        words[TOTALS + (sent + 1) % RING] = (words[TOTALS + sent % RING] + nbytes) & WORD_MASK
        words[SENT] = (sent + 1) & WORD_MASK

    def _queue(self, slot: Slot, message: Message) -> bool:
        # The mark comes first, or it could overwrite that of a consumer who has read the note.
        slot.arena.flags[MARKS + slot.number] = QUEUED
        if _write_note(self._pipe, slot):
            return True
        slot.mark(FREE)
        return False


def _write_note(pipe: io.FileIO, slot: Slot) -> bool:
    """Returns False if the pipe is full and cannot grow.

    A pipe starts small, since Linux limits the size of all of a user's pipes together.
    """
    while not pipe.write(slot.arena.key + slot.number.to_bytes(NOTE - ID_IN_NOTE)):
        size = 2 * fcntl.fcntl(pipe, linux.F_GETPIPE_SZ)
        if size > MAX_ITEMS * NOTE:
            return False
        try:
            fcntl.fcntl(pipe, linux.F_SETPIPE_SZ, size)
        except OSError:
            return False
    return True
