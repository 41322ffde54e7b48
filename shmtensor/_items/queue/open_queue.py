"""A queue as one process has it, and the waiting for room or for an item.

A put or a get comes in two halves. The first is a plain call that never waits, and is usually
enough. The second is a coroutine, which serves both a thread and an event loop.
"""

import os
import time
import weakref
from functools import partial
from queue import Empty, Full
from typing import Any, Literal, Self

from shmtensor._entries.containers import open_container
from shmtensor._items.codecs import Coder
from shmtensor._items.messages import Message
from shmtensor._items.queue.inbox import NOTHING, Inbox, Taking
from shmtensor._items.queue.outbox import Outbox
from shmtensor._items.queue.queue_layout import MAX_BYTES, MAX_ITEMS, MAXSIZE
from shmtensor._items.queue.shared import CUT_OFF, Shared
from shmtensor._items.slots import Slot
from shmtensor._items.waiting import deadline_of, one_task_at_a_time
from shmtensor._session import forks
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant
from shmtensor._session.waiters import InLoop, Waiter
from shmtensor._units import MIB, byte_count, format_size
from shmtensor.errors import InvalidRequestError

# Seconds between two looks for what wakes nobody: a consumer that was killed before it could ring
# the bell, an item that was given back, and the queue's end.
_RECHECK_ROOM = 0.1
_RECHECK_ITEMS = 0.5
_SLOW_TO_COPY = MIB  # an event loop has another thread copy an item of this size


class OpenQueue:
    """All of a process's `Queue` objects for one queue share this, and so its fds and slots.

    Each of its ends is made on first use, since most processes only put or only get.
    """

    kind: Literal["queue", "stream"] = "queue"
    spins = True  # whether a thread that must wait first looks for a moment
    _outbox_type: type[Outbox] = Outbox
    _outbox: Outbox | None = None
    _inbox: Inbox | None = None

    def __init__(self, grant: Grant) -> None:
        self.shared = Shared(grant)

    @classmethod
    def open(
        cls,
        connection: Connection,
        name: str | None,
        maxsize: int | None,
        max_bytes: int | str | None,
    ) -> Self:
        """The one with this name, which is made if there is none."""
        if maxsize is not None and (not isinstance(maxsize, int) or maxsize > MAX_ITEMS):
            raise InvalidRequestError(
                f"maxsize is an int of at most {MAX_ITEMS}, not {maxsize!r:.80}"
            )
        nbytes = 0 if max_bytes is None else byte_count(max_bytes, "max_bytes")
        opened = cls.of(open_container(connection, name, cls.kind))
        if maxsize is not None:
            opened._set_maxsize(maxsize)
        if nbytes > 0:
            opened.shared.words[MAX_BYTES] = nbytes
        return opened

    @classmethod
    def of(cls, grant: Grant) -> Self:
        key = (grant.hold.connection, grant.hold.version_id)
        opened: Self = _open.get(key) or _open.setdefault(key, cls(grant))
        opened.shared.hold = grant.hold  # in a forked child, the one before was the parent's
        return opened

    def _set_maxsize(self, maxsize: int) -> None:
        if maxsize > 0:
            self.shared.words[MAXSIZE] = maxsize

    def leave_to_the_parent(self) -> None:
        self._outbox = None
        self._inbox = None

    def outbox(self) -> Outbox:
        outbox = self._outbox
        while not (outbox and (outbox.at_home[0] or outbox.pid == os.getpid())):
            forks.notice()
            outbox = self._outbox_type(self.shared)
            self._outbox = outbox
        return outbox

    def inbox(self) -> Inbox:
        inbox = self._inbox
        while not (inbox and (inbox.at_home[0] or inbox.pid == os.getpid())):
            forks.notice()
            inbox = Inbox(self.shared)
            self._inbox = inbox
        return inbox

    def depth(self) -> int:
        return self.shared.header.depth(self.shared.notes.fd)

    # Producing

    def require_fit(self, nbytes: int) -> None:
        limit = self.shared.words[MAX_BYTES]
        if 0 < limit < nbytes:
            raise InvalidRequestError(
                f"an item of {format_size(nbytes)} can never fit a {self.shared.kind} of "
                f"{format_size(limit)}; raise max_bytes"
            )

    def try_put(self, message: Message, *, copies_ahead: bool) -> Slot | bool:
        """True if the message is sent. If not, the slot that it has been copied to, or False.

        A caller that will block its thread `copies_ahead`, so it has less to do once there is room.
        """
        if self.shared.words[MAX_BYTES]:
            self.require_fit(message.nbytes)
        if not copies_ahead and (
            message.room >= _SLOW_TO_COPY or not self.shared.has_room(message.nbytes)
        ):
            return False
        outbox = self.outbox()
        slot = outbox.pool.take_free(message.room)
        if slot is None:
            return False
        message.fill(slot)
        try:
            return outbox.send(slot, message) or slot
        except CUT_OFF:
            if not outbox.is_inherited:
                raise
            return False

    async def wait_to_put(
        self, waiter: Waiter, message: Message, slot: Slot | None, deadline: float
    ) -> None:
        """The rest of a put. Raises `queue.Full` if there is no room in time."""
        if isinstance(waiter, InLoop):
            async with one_task_at_a_time(self.shared.bell.fd, deadline):
                await self._put(waiter, message, slot, deadline)
        else:
            await self._put(waiter, message, slot, deadline)

    async def _put(
        self, waiter: Waiter, message: Message, slot: Slot | None, deadline: float
    ) -> None:
        has_waited = False
        while True:
            has_waited |= await self.wait_for_room(waiter, message.nbytes, deadline)
            outbox = self.outbox()
            try:
                if slot is None or slot.arena.is_inherited:
                    slot = await waiter.aside(partial(outbox.copy, message))
                if outbox.send(slot, message):
                    break
                # Another producer has taken the room, or else the pipe cannot grow.
                self.shared.ask_for_ring()
                has_waited = True
                if outbox.send(slot, message):
                    break
            except CUT_OFF:
                if not outbox.is_inherited:
                    raise
                slot = None
                continue
            await self._wait_for_bell(waiter, deadline)
        if has_waited:
            self.shared.pass_ring_on()

    async def wait_for_room(self, waiter: Waiter, nbytes: int, deadline: float) -> bool:
        """Returns whether it had to wait. If so, pass the ring on once the room is used."""
        shared = self.shared
        shared.require_alive()
        if shared.has_room(nbytes):
            return False
        while True:
            shared.ask_for_ring()
            if shared.has_room(nbytes):  # a consumer may have made room before it saw our request
                return True
            await self._wait_for_bell(waiter, deadline)
            if shared.has_room(nbytes):
                return True
            shared.require_alive()
            self.require_fit(nbytes)

    async def _wait_for_bell(self, waiter: Waiter, deadline: float) -> None:
        left = deadline - time.monotonic()
        if not left > 0:  # also if the timeout is NaN
            raise Full
        await waiter.until_readable(self.shared.bell.fd, min(left, _RECHECK_ROOM))

    # Consuming

    def try_take(self, taking: Taking, coder: Coder | None) -> Any:
        """The next item, or NOTHING."""
        while True:
            inbox = self.inbox()
            try:
                return inbox.take(taking, coder)
            except CUT_OFF:
                if not inbox.is_inherited:
                    raise
                taking.hand = None

    async def wait_to_take(
        self, waiter: Waiter, taking: Taking, coder: Coder | None, deadline: float
    ) -> Any:
        """It never suspends while it has an item, which is why a cancelled task loses none."""
        while True:
            left = deadline - time.monotonic()
            if left > 0:
                await waiter.until_readable(self.shared.notes.fd, min(left, _RECHECK_ITEMS))
                item = self.try_take(taking, coder)
                if item is not NOTHING:
                    return item
            if not self.depth():  # the items that a queue had at its end can still be taken
                self.shared.require_alive()
            if not left > 0:  # also if the timeout is NaN
                raise Empty


class Reserver:
    """Where a `Reservation` of a queue gets its slot, and sends it."""

    def __init__(self, queue: OpenQueue, block: bool, timeout: float | None) -> None:
        self._queue = queue
        self._deadline = partial(deadline_of, block, timeout)

    async def lend(self, waiter: Waiter, room: int, nbytes: int) -> Slot:
        queue = self._queue
        queue.require_fit(nbytes)
        deadline = self._deadline()
        if isinstance(waiter, InLoop):
            async with one_task_at_a_time(queue.shared.bell.fd, deadline):
                await queue.wait_for_room(waiter, nbytes, deadline)
        else:
            await queue.wait_for_room(waiter, nbytes, deadline)
        pool = queue.outbox().pool
        return pool.take_free(room) or await waiter.aside(partial(pool.take, room))

    async def send(self, waiter: Waiter, message: Message, slot: Slot | None) -> None:
        self._queue.require_fit(message.nbytes)
        await self._queue.wait_to_put(waiter, message, slot, self._deadline())


_open: weakref.WeakValueDictionary[tuple[Connection, str], Any] = weakref.WeakValueDictionary()


@forks.in_child
def _drop_ends() -> None:
    for opened in list(_open.values()):
        opened.leave_to_the_parent()
