"""A queue as one process has it: opening it, sending it on, and waiting for room or for an item.

A put or a get comes in two halves. The first is a plain call that never waits, and is usually
enough. The second is a coroutine, which serves both a thread and an event loop.
"""

import math
import time
from functools import partial
from queue import Empty, Full
from typing import NamedTuple, Self

from shmtensor._entries.containers import open_container
from shmtensor._items import items, slots
from shmtensor._items.codecs import Coder
from shmtensor._items.queue import queue_layout
from shmtensor._items.queue.ends import Inbox, Outbox, Shared
from shmtensor._os.weak_registry import WeakRegistry
from shmtensor._session import forks
from shmtensor._session.connection import Connection
from shmtensor._session.holds import Grant, Ticket
from shmtensor._session.waiters import Waiter
from shmtensor._tree.leaves import Buffer
from shmtensor._units import MIB, byte_count, format_size
from shmtensor.errors import InvalidRequestError

_RECHECK = 0.1  # seconds; a consumer may be killed between taking an item and ringing the bell
_SLOW_TO_COPY = MIB  # an event loop has another thread copy an item of this size

# How far a put has got. The slot is None until the item has been copied into one.
Unsent = tuple[Outbox, items.Item, slots.Slot | None]


class QueueBounds(NamedTuple):
    """One that is not positive is not stated."""

    maxsize: int
    max_bytes: int


def check_limits(maxsize: int, max_bytes: int | str | None) -> QueueBounds:
    if not isinstance(maxsize, int) or maxsize > queue_layout.MAX_ITEMS:
        raise InvalidRequestError(
            f"maxsize is an int of at most {queue_layout.MAX_ITEMS}, not {maxsize!r:.80}"
        )
    return QueueBounds(maxsize, 0 if max_bytes is None else byte_count(max_bytes, "max_bytes"))


class OpenQueue:
    """Each of its ends is made on first use, since most processes only put or only get."""

    def __init__(self, grant: Grant, is_named: bool, coder: Coder | None) -> None:
        self.coder = coder
        self._is_named = is_named
        self._shared: Shared | None = Shared(grant)
        self._outbox: Outbox | None = None
        self._inbox: Inbox | None = None
        _queues.add(self)

    @classmethod
    def open(
        cls, connection: Connection, name: str | None, limits: QueueBounds, coder: Coder | None
    ) -> Self:
        """The queue with this name, which is made if there is none."""
        queue = cls(open_container(connection, name, "queue"), bool(name), coder)
        # The limits are the queue's, so a process that states none keeps those that it finds.
        header = queue.shared().header
        if limits.maxsize > 0:
            header[queue_layout.MAXSIZE] = limits.maxsize
        if limits.max_bytes > 0:
            header[queue_layout.MAX_BYTES] = limits.max_bytes
        return queue

    def __reduce__(self) -> tuple[object, ...]:
        """A queue with no name could end before its pickle is loaded, so the pickle holds it."""
        hold = self.shared().hold
        ticket = hold.ticket() if self._is_named else hold.transfer()
        return _claim, (ticket, self._is_named, self.coder)

    def shared(self) -> Shared:
        """Every use of the queue begins here. Raises ValueError if it is closed."""
        forks.notice()
        shared = self._shared
        if shared is None:
            raise ValueError("the queue is closed")
        return shared

    @property
    def is_closed(self) -> bool:
        return self._shared is None

    def close(self) -> None:
        self._shared = None
        self.drop_ends()

    def drop_ends(self) -> None:
        self._outbox = None
        self._inbox = None

    def depth(self) -> int:
        """It counts an item whose note we have read, but which we have yet to hand over."""
        in_pipe = queue_layout.depth(self.shared().notes.fd)
        inbox = self._inbox
        return in_pipe + (len(inbox.notes) if inbox else 0)

    # Producing

    def try_put(self, value: object, block: bool) -> Unsent | None:
        """All of a put that takes no waiting. If that is not enough, it returns how far it got."""
        shared = self.shared()
        item = items.Item(value, self.coder, "cannot put item")
        limit = shared.header[queue_layout.MAX_BYTES]
        if 0 < limit < item.nbytes:
            raise InvalidRequestError(
                f"an item of {format_size(item.nbytes)} can never fit a queue of "
                f"{format_size(limit)}; raise max_bytes"
            )
        if not block and not shared.has_room(item):
            raise Full
        outbox = self._outbox
        if outbox is None:
            with forks.lock:  # two threads must not each make one
                outbox = self._outbox or Outbox(shared)
                self._outbox = outbox
        slot = outbox.pool.take_free(item.size) if item.size < _SLOW_TO_COPY else None
        if slot is None:
            return outbox, item, None
        item.write(slot.view, slot.address)
        return None if outbox.send(slot, item) else (outbox, item, slot)

    async def wait_to_put(
        self, waiter: Waiter, unsent: Unsent, block: bool, timeout: float | None
    ) -> None:
        """The rest of a put. Raises `queue.Full` if there is no room in time."""
        deadline = _deadline(block, timeout)
        outbox, item, slot = unsent
        if slot is None:
            slot = await waiter.aside(partial(outbox.copy, item))
        shared = self.shared()
        has_waited = False
        while not outbox.send(slot, item):
            left = deadline - time.monotonic()
            if left <= 0:
                raise Full
            shared.ask_for_ring()
            has_waited = True
            if outbox.send(slot, item):  # a consumer may have made room before it saw our request
                break
            await waiter.until_readable(shared.bell.fd, min(left, _RECHECK))
        if has_waited:
            shared.pass_ring_on()

    # Consuming

    def try_take(self) -> "Buffer | None":
        """The next item's bytes, or None if the queue is empty."""
        shared = self.shared()
        inbox = self._inbox
        if inbox is None:
            with forks.lock:  # two threads must not each make one
                inbox = self._inbox or Inbox(shared)
                self._inbox = inbox
        return inbox.take()

    async def wait_to_take(self, waiter: Waiter, block: bool, timeout: float | None) -> Buffer:
        """It never suspends while it has an item, which is why a cancelled task loses none."""
        deadline = _deadline(block, timeout)
        shared = self.shared()
        while True:
            left = deadline - time.monotonic()
            if not left > 0:  # also if the timeout is NaN
                raise Empty
            await waiter.until_readable(shared.notes.fd, left)
            buffer = self.try_take()
            if buffer is not None:
                return buffer


def _claim(ticket: Ticket, is_named: bool, coder: Coder | None) -> OpenQueue:
    return OpenQueue(ticket.claim(), is_named, coder)


def _deadline(block: bool, timeout: float | None) -> float:
    if not block:
        return 0
    return math.inf if timeout is None else time.monotonic() + timeout


_queues: WeakRegistry[OpenQueue] = WeakRegistry()


@forks.in_child
def _start_afresh() -> None:
    """The parent's slots and locks stay the parent's."""
    for queue in _queues:
        queue.drop_ends()
